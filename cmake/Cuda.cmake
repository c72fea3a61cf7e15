# Sets THRESHER_HAS_CUDA, and enables the language if it is true.
set(THRESHER_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set_property(CACHE THRESHER_CUDA PROPERTY STRINGS AUTO ON OFF)

set(THRESHER_HAS_CUDA OFF)
if(THRESHER_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
    set(THRESHER_HAS_CUDA ON)
  endif()
elseif(THRESHER_CUDA)
  set(THRESHER_HAS_CUDA ON)
endif()
message(STATUS "CUDA back end: ${THRESHER_HAS_CUDA}")

if(THRESHER_HAS_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The last also gives PTX, which later devices compile for themselves.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 89-real 90 CACHE STRING "")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  # Debian 12's CMake does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  # With the default, -isystem=, ccache cannot share an object between build directories.
  set(CMAKE_INCLUDE_SYSTEM_FLAG_CUDA "-isystem ")
endif()
