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
