cmake_minimum_required(VERSION 3.20...4.0)
project(kernel_test LANGUAGES CXX)

include(../../csrc/cpu/kernel.cmake)
add_executable(kernel_test kernel_test.cpp)
target_link_libraries(kernel_test PRIVATE cpu_kernel)
