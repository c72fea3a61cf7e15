add_library(thresher_cli STATIC
  bench.cc bench_run.cc cost_model.cc doctor.cc flags.cc forecast.cc forget.cc
  job_list.cc keygen.cc pull.cc safetensors.cc serve.cc status.cc up.cc watch.cc)
target_link_libraries(thresher_cli
  PUBLIC thresher_internal
  PRIVATE thresher_hub CLI11::CLI11)

add_executable(thresher main.cc)
target_link_libraries(thresher PRIVATE thresher_cli)
install(TARGETS thresher COMPONENT runtime)
