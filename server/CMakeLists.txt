thresher_library(server
  applicant.cc budget.cc gate.cc job.cc load_monitor.cc lobby.cc metrics.cc round.cc selection.cc
  server.cc shard.cc shard_loop.cc sums.cc
  controllers/controller.cc controllers/exdyna.cc controllers/importance.cc
  controllers/micro.cc controllers/trim.cc)
target_link_libraries(thresher_server
  PUBLIC thresher::common
  PRIVATE thresher::kernels prometheus-cpp::pull Threads::Threads)
