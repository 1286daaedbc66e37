# What every CPU kernel shares, for the Python module and for tests/cpp. Include this first.
set(here ${CMAKE_CURRENT_LIST_DIR})
add_library(cpu_common STATIC ${here}/threads.cpp)
target_include_directories(cpu_common PUBLIC ${here}/..)
target_compile_features(cpu_common PUBLIC cxx_std_17)
set_target_properties(cpu_common PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
target_link_libraries(cpu_common PUBLIC Threads::Threads)
# GCC's OpenMP runtime is the one torch loads, so both share a pool. Another would fight it.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP)
  target_link_libraries(cpu_common PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
endif()

# A library of these sources, and of the folder's file for each instruction set.
function(add_float_kernel name folder)
  add_library(${name} STATIC ${ARGN})
  target_link_libraries(${name} PUBLIC cpu_common)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  # Only the fused multiply-adds that are written out, so that every compiler gives the same bits.
  target_compile_options(${name} PUBLIC -ffp-contract=off)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
    target_sources(${name} PRIVATE ${folder}/avx2.cpp ${folder}/avx512.cpp)
    target_compile_definitions(${name} PRIVATE PYLATENT_X86)
    set_source_files_properties(${folder}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
    set_source_files_properties(${folder}/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f")
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    target_sources(${name} PRIVATE ${folder}/neon.cpp)
    target_compile_definitions(${name} PRIVATE PYLATENT_NEON)
  endif()
endfunction()
