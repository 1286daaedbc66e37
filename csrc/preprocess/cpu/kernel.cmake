# The CPU kernel of `preprocess` as a library, for the Python module and for tests/cpp.
set(here ${CMAKE_CURRENT_LIST_DIR})
add_library(cpu_kernel STATIC ${here}/preprocess.cpp ${here}/portable.cpp)
target_link_libraries(cpu_kernel PUBLIC cpu_common)
set_target_properties(cpu_kernel PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

# Only these files get instruction-set flags, so the build runs on any CPU of its architecture.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  target_sources(cpu_kernel PRIVATE ${here}/avx2.cpp ${here}/avx512.cpp)
  target_compile_definitions(cpu_kernel PRIVATE PYLATENT_X86)
  set_source_files_properties(${here}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(${here}/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(cpu_kernel PRIVATE ${here}/neon.cpp)
  target_compile_definitions(cpu_kernel PRIVATE PYLATENT_NEON)
endif()
