add_library(thresher_cli STATIC
  bench.cc bench_run.cc cost_model.cc doctor.cc flags.cc forecast.cc forget.cc inquiry.cc
  job_list.cc keygen.cc serve.cc status.cc watch.cc)
target_link_libraries(thresher_cli
  PUBLIC thresher_internal
  PRIVATE thresher::kernels thresher::server thresher::worker CLI11::CLI11
          nlohmann_json::nlohmann_json)

add_executable(thresher main.cc)
target_link_libraries(thresher PRIVATE thresher_cli)
install(TARGETS thresher COMPONENT runtime)
