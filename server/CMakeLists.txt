thresher_library(server
  budget.cc fixed_job.cc job.cc job_status.cc shard.cc shard_inquiries.cc
  controllers/controller.cc controllers/exdyna.cc controllers/importance.cc
  controllers/load_monitor.cc controllers/micro.cc controllers/trim.cc
  elastic/elastic_job.cc elastic/coordinator.cc elastic/coordinator_keeper.cc elastic/roster_rounds.cc
  follow/followers.cc follow/result_feed.cc
  io/bundles.cc io/closed_in_children.cc io/gate.cc io/http.cc io/io_threads.cc io/reporter.cc
  io/server.cc io/shard_loop.cc
  membership/applicant.cc membership/departures.cc membership/lobby.cc membership/membership.cc
  metrics/job_metrics.cc metrics/metrics.cc metrics/phase_tracker.cc
  round/chunks.cc round/pacing.cc round/replicas.cc round/round.cc round/round_table.cc
  round/selection.cc round/senders.cc round/sums.cc)
target_link_libraries(thresher_server
  PUBLIC thresher::common
  PRIVATE thresher::kernels thresher::prometheus Threads::Threads)
# Not as a target, which users of the library would then have to find.
target_include_directories(thresher_server SYSTEM PRIVATE ${Boost_INCLUDE_DIRS})
