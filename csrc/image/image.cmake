# Reading, decoding and fitting images as libraries, for the Python modules and for tests/cpp.
set(here ${CMAKE_CURRENT_LIST_DIR})
add_library(cpu_image STATIC ${here}/batch.cpp ${here}/rule.cpp ${here}/resize/resize.cpp
            ${here}/resize/windows.cpp ${here}/resize/portable.cpp ${here}/../io/file.cpp
            ${here}/../io/xxh3.cpp)
target_link_libraries(cpu_image PUBLIC cpu_common)
set_target_properties(cpu_image PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
# The weights must round as Pillow's do.
target_compile_options(cpu_image PRIVATE -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  target_sources(cpu_image PRIVATE ${here}/resize/avx2.cpp ${here}/resize/avx512.cpp)
  target_compile_definitions(cpu_image PRIVATE PYLATENT_X86)
  set_source_files_properties(${here}/resize/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2")
  set_source_files_properties(${here}/resize/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(cpu_image PRIVATE ${here}/resize/neon.cpp)
  target_compile_definitions(cpu_image PRIVATE PYLATENT_NEON)
endif()

# Other libjpegs give other pixels than Pillow's, and older releases have faults in partial decoding.
include(CheckCXXSourceCompiles)
find_package(JPEG)
if(JPEG_FOUND)
  set(CMAKE_REQUIRED_LIBRARIES JPEG::JPEG)
  check_cxx_source_compiles("#include <cstdio>
    #include <jpeglib.h>
    static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2001000 && LIBJPEG_TURBO_VERSION_NUMBER < 4000000, \"\");
    int main() { return jpeg_skip_scanlines(nullptr, 0); }" HAS_LIBJPEG_TURBO)
  unset(CMAKE_REQUIRED_LIBRARIES)
endif()
if(HAS_LIBJPEG_TURBO)
  add_library(cpu_jpeg STATIC ${here}/jpeg/decode.cpp ${here}/jpeg/jpeg.cpp ${here}/jpeg/huffman.cpp
              ${here}/jpeg/exif.cpp)
  target_link_libraries(cpu_jpeg PUBLIC cpu_image JPEG::JPEG)
  set_target_properties(cpu_jpeg PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
else()
  message(WARNING "libjpeg-turbo 2.1 or 3 was not found, so Pillow will decode JPEGs, more slowly.")
endif()
