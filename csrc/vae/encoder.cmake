# The small VAEs' encoder as a library, for the Python module and for tests/cpp.
set(here ${CMAKE_CURRENT_LIST_DIR})
add_library(cpu_encoder STATIC ${here}/encoder.cpp ${here}/network.cpp)
target_link_libraries(cpu_encoder PUBLIC cpu_common)
set_target_properties(cpu_encoder PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# Only the fused multiply-adds that are written out, so that every compiler gives the same bits.
target_compile_options(cpu_encoder PUBLIC -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  target_sources(cpu_encoder PRIVATE ${here}/avx2.cpp ${here}/avx512.cpp)
  target_compile_definitions(cpu_encoder PRIVATE PYLATENT_X86)
  set_source_files_properties(${here}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(${here}/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(cpu_encoder PRIVATE ${here}/neon.cpp)
  target_compile_definitions(cpu_encoder PRIVATE PYLATENT_NEON)
endif()
