# The large networks' operators as a library, for the Python module and for tests/cpp.
set(here ${CMAKE_CURRENT_LIST_DIR})
add_float_kernel(cpu_conv ${here} ${here}/attention.cpp ${here}/blocks.cpp ${here}/direct.cpp
                 ${here}/operators.cpp ${here}/winograd.cpp)
