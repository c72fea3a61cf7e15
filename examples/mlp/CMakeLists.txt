# Builds as part of thresher, or alone against an installed thresher.
cmake_minimum_required(VERSION 3.25)
project(train_mlp LANGUAGES CXX)

if(NOT TARGET thresher::worker)
  find_package(thresher REQUIRED)
endif()
find_package(CLI11 CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

add_library(mlp STATIC fashion_mnist.cc mlp.cc)
target_include_directories(mlp PUBLIC .)
target_link_libraries(mlp PUBLIC thresher::worker PRIVATE Eigen3::Eigen ZLIB::ZLIB)

# Eigen chooses its instructions at compile time, and is several times slower without this.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native HAVE_MARCH_NATIVE)
if(HAVE_MARCH_NATIVE)
  target_compile_options(mlp PRIVATE -march=native)
endif()
# GCC 12 warns falsely about its own AVX-512 headers.
target_compile_options(mlp PRIVATE
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")

add_library(mlp_training OBJECT train.cc)
target_link_libraries(mlp_training PUBLIC mlp PRIVATE CLI11::CLI11 ZLIB::ZLIB)

add_executable(train_mlp exchange.cc)
target_link_libraries(train_mlp PRIVATE mlp_training)

add_executable(train_replica replica.cc)
target_link_libraries(train_replica PRIVATE mlp CLI11::CLI11 nlohmann_json::nlohmann_json)
