# The small VAEs' encoder as a library, for the Python module and for tests/cpp.
set(here ${CMAKE_CURRENT_LIST_DIR})
add_float_kernel(cpu_encoder ${here} ${here}/encoder.cpp ${here}/network.cpp)
