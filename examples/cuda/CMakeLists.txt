# Builds as part of thresher, or alone against an installed thresher.
cmake_minimum_required(VERSION 3.25)
project(train_cuda LANGUAGES CXX CUDA)

if(NOT TARGET thresher::worker)
  find_package(thresher REQUIRED)
endif()

# Debian 12's CMake does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)

add_executable(train_cuda train.cu)
target_link_libraries(train_cuda PRIVATE thresher::worker)
