find_package(CLI11 CONFIG REQUIRED)

add_executable(thresher bench.cc bench_run.cc main.cc serve.cc)
target_link_libraries(thresher PRIVATE
  thresher_internal thresher::server thresher::worker CLI11::CLI11 spdlog::spdlog)
install(TARGETS thresher COMPONENT runtime)
