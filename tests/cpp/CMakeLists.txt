cmake_minimum_required(VERSION 3.20...4.0)
project(kernel_tests LANGUAGES CXX)

include(../../csrc/common/common.cmake)
include(../../csrc/preprocess/cpu/kernel.cmake)
add_executable(cpu_test cpu_test.cpp)
target_link_libraries(cpu_test PRIVATE cpu_kernel)

add_executable(cuda_body_test cuda_body_test.cpp)
target_include_directories(cuda_body_test PRIVATE ../../csrc)
target_compile_features(cuda_body_test PRIVATE cxx_std_17)
target_compile_options(cuda_body_test PRIVATE -fno-strict-aliasing)

include(../../csrc/vae/encoder.cmake)
add_executable(encoder_test encoder_test.cpp)
target_link_libraries(encoder_test PRIVATE cpu_encoder)
# On the unrolled kernels, these checks would take a minute to compile. ASan's others cover them.
target_compile_options(cpu_encoder PUBLIC -fno-sanitize-address-use-after-scope
                       -fno-sanitize=null,alignment,pointer-overflow,object-size)
if(NOT CMAKE_CROSSCOMPILING)
  target_sources(encoder_test PRIVATE wide_kernel.cpp)
  target_compile_options(encoder_test PRIVATE -DWITH_WIDE -Wno-psabi)
endif()

include(../../csrc/image/image.cmake)
add_executable(resize_test resize_test.cpp)
target_link_libraries(resize_test PRIVATE cpu_image)
find_path(SIMDE simde/x86/avx512.h)
if(SIMDE AND NOT CMAKE_CROSSCOMPILING)
  target_sources(resize_test PRIVATE emulated_avx512.cpp)
  target_compile_options(resize_test PRIVATE -DWITH_EMULATED_AVX512 -Wno-psabi)
  # SIMDe adds signed numbers where the instructions wrap around.
  set_source_files_properties(emulated_avx512.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=undefined)
endif()
if(TARGET cpu_jpeg)
  add_executable(jpeg_test jpeg_test.cpp)
  target_link_libraries(jpeg_test PRIVATE cpu_jpeg)
endif()
