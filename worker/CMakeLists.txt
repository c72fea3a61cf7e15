thresher_library(worker
  client.cc config.cc exchange.cc ledger.cc options.cc pushes.cc session.cc state_file.cc
  transport.cc worker.cc
  methods/method.cc methods/micro.cc methods/trim.cc)
target_link_libraries(thresher_worker
  PUBLIC thresher::common
  PRIVATE thresher::cuda thresher::kernels absl::btree ZLIB::ZLIB)
