# Builds libpylatent_cuda.so with one nvcc command, while configuring. A build rule could only fail
# the whole installation; this way a failure is written to cuda_build.txt for `pylatent info`.
set(library ${CMAKE_CURRENT_BINARY_DIR}/libpylatent_cuda.so)
set(report ${CMAKE_CURRENT_BINARY_DIR}/cuda_build.txt)
file(REMOVE ${library} ${report})

if(DEFINED ENV{CUDACXX})
  set(PYLATENT_NVCC "$ENV{CUDACXX}")
else()
  find_program(PYLATENT_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()

if(PYLATENT_NVCC)
  execute_process(COMMAND ${PYLATENT_NVCC} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+" numbers "${known}")
  list(SORT numbers COMPARE NATURAL)
  foreach(number IN LISTS numbers)
    if(number GREATER_EQUAL 75)
      list(APPEND targets -gencode=arch=compute_${number},code=sm_${number})
      set(newest ${number})
    endif()
  endforeach()
  message(STATUS "Building the CUDA kernel with ${PYLATENT_NVCC}")
  # One file needs no device link. With --threads, that step's processes race to write one file.
  execute_process(
    COMMAND ${PYLATENT_NVCC} -std=c++17 -O3 --shared --threads=0 --no-device-link
            -Xfatbin=-compress-all -Xcompiler=-fPIC,-fvisibility=hidden
            -I${CMAKE_CURRENT_LIST_DIR}/../.. ${targets}
            -gencode=arch=compute_${newest},code=compute_${newest}
            ${CMAKE_CURRENT_LIST_DIR}/library.cu -o ${library}
    RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
  set(problem "${PYLATENT_NVCC} failed (${status}): ${log}")
else()
  set(problem "no nvcc was found")
endif()

if(status STREQUAL "0")
  install(PROGRAMS ${library} DESTINATION pylatent)
else()
  message(WARNING "pylatent is built without its CUDA kernel, because ${problem}")
  file(WRITE ${report} "${problem}")
  install(FILES ${report} DESTINATION pylatent)
endif()
