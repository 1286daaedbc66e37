cmake_minimum_required(VERSION 3.20...4.0)
project(pylatent LANGUAGES CXX)

include(csrc/common/common.cmake)
include(csrc/conv/operators.cmake)
include(csrc/image/image.cmake)
include(csrc/preprocess/cpu/kernel.cmake)
include(csrc/vae/encoder.cmake)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
# NO_EXTRAS: link-time optimisation would mix code built for different instruction sets.
pybind11_add_module(_cpu NO_EXTRAS csrc/module.cpp csrc/common/digest.cpp csrc/conv/module.cpp
                    csrc/image/module.cpp csrc/io/folder.cpp csrc/io/module.cpp csrc/io/tar.cpp
                    csrc/preprocess/draws.cpp)
target_link_libraries(_cpu PRIVATE cpu_conv cpu_image cpu_kernel cpu_encoder)
install(TARGETS _cpu DESTINATION pylatent)

if(TARGET cpu_jpeg)
  pybind11_add_module(_jpeg NO_EXTRAS csrc/image/jpeg/module.cpp)
  target_link_libraries(_jpeg PRIVATE cpu_jpeg)
  # So that it finds a libjpeg outside the system's folders, such as conda's or Homebrew's.
  set_target_properties(_jpeg PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _jpeg DESTINATION pylatent)
endif()

include(csrc/preprocess/cuda/library.cmake)
