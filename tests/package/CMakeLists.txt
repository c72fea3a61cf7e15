# A user's project. package_test.sh builds it outside the checkout.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

find_package(thresher 0.1 REQUIRED)
add_executable(user main.cc)
target_link_libraries(user PRIVATE thresher::worker thresher::server)
