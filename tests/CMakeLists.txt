find_package(CURL REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Test code is quick to run and slow to optimise.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)
# So that libraries and programs have the same flags, and can share precompiled headers.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
link_libraries(GTest::gmock)
thresher_precompiled_headers(test_headers <gmock/gmock.h>)

add_library(simulation STATIC
  support/churn.cc support/data.cc support/followers.cc support/network.cc
  support/replica_churn.cc support/replica_program.cc support/scenario.cc support/simulation.cc
  support/storm.cc)
target_compile_definitions(simulation PRIVATE
  THRESHER_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(simulation
  PUBLIC thresher_hub
  PRIVATE spdlog::spdlog)

add_library(test_support STATIC support/cluster.cc support/scrape.cc)
target_link_libraries(test_support PUBLIC simulation GTest::gmock_main PRIVATE CURL::libcurl)

add_executable(simulate faults/simulate.cc)
target_link_libraries(simulate PRIVATE simulation)
thresher_precompile(test_headers simulation test_support simulate)
add_subdirectory(fuzz)

# The label `threads` marks the tests that are worth running under ThreadSanitizer.
function(thresher_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "LABEL" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${test_SOURCES})
  target_link_libraries(${name}_test PRIVATE test_support ${test_LIBRARIES})
  thresher_precompile(test_headers ${name}_test)
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST
    DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES PROPERTIES TIMEOUT 600 LABELS "${test_LABEL}")
endfunction()

add_library(backend_suite OBJECT kernels/backend_test.cc)
target_link_libraries(backend_suite PUBLIC test_support thresher_reference)
thresher_precompile(test_headers backend_suite)

thresher_test(common LABEL logic LIBRARIES Eigen3::Eigen
  SOURCES common/address_test.cc common/bundle_test.cc common/chunk_bytes_test.cc
    common/codec_test.cc common/faults_test.cc common/narrow_test.cc common/stripes_test.cc
    common/values_test.cc)
thresher_test(kernels LABEL threads LIBRARIES backend_suite hwy::hwy
  SOURCES kernels/cpu_subjects.cc kernels/float8_test.cc kernels/mean_test.cc)
thresher_test(logic LABEL logic
  SOURCES faults/churn_test.cc faults/scenario_test.cc hub/journal_test.cc server/lobby_test.cc
          server/replicas_test.cc server/coordinator_test.cc server/pacing_test.cc
          server/shard_test.cc server/trim_controller_test.cc
          worker/format_test.cc worker/link_test.cc worker/property_test.cc worker/stopwatch_test.cc
          worker/trim_test.cc)
thresher_test(sockets LABEL threads LIBRARIES nlohmann_json::nlohmann_json
  SOURCES faults/access_test.cc faults/bundle_test.cc faults/peer_test.cc server/busy_test.cc
          server/server_test.cc worker/background_test.cc worker/client_test.cc
          worker/failure_test.cc worker/golden_test.cc worker/methods_test.cc worker/options_test.cc
          worker/replica_test.cc worker/site_test.cc worker/state_test.cc)

add_subdirectory(cuda)

if(TARGET train_mlp)
  thresher_test(mlp LABEL logic LIBRARIES mlp SOURCES examples/mlp_test.cc)
  add_test(NAME cli COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cli/cli_test.sh $<TARGET_FILE_DIR:thresher>)
  set_tests_properties(cli PROPERTIES TIMEOUT 600)
endif()
if(NOT THRESHER_SANITIZE)
  add_test(NAME package
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/package_test.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(package PROPERTIES TIMEOUT 600)
endif()
