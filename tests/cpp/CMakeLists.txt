cmake_minimum_required(VERSION 3.20...4.0)
project(kernel_tests LANGUAGES CXX)

include(../../csrc/cpu/kernel.cmake)
add_executable(cpu_test cpu_test.cpp)
target_link_libraries(cpu_test PRIVATE cpu_kernel)

add_executable(cuda_body_test cuda_body_test.cpp)
target_include_directories(cuda_body_test PRIVATE ../../csrc)
target_compile_features(cuda_body_test PRIVATE cxx_std_17)
target_compile_options(cuda_body_test PRIVATE -fno-strict-aliasing)
