thresher_library(worker
  compression.cc config.cc options.cc worker.cc worker_rosters.cc
  elastic/attendance.cc elastic/donor.cc elastic/download.cc elastic/errands.cc elastic/record.cc
  elastic/staging.cc
  io/asides.cc io/background.cc io/catch_up.cc io/client.cc io/driver.cc io/heartbeat.cc
  io/joiner.cc io/replica.cc io/replica_loop.cc io/replica_sync.cc io/transport.cc
  mesh/ring_sum.cc mesh/route.cc
  methods/deft.cc methods/deft_plan.cc methods/importance.cc methods/method.cc methods/options.cc
  methods/spardl.cc methods/spardl_mesh.cc methods/spardl_server.cc methods/threshold.cc
  methods/topk.cc methods/trim.cc methods/working_copy.cc
  replica/checkpoint.cc replica/options.cc replica/replica_state.cc replica/shared_weights.cc
  session/link_monitor.cc session/mailbox.cc session/session.cc
  state/array_file.cc state/carried_state.cc state/portable_state.cc state/replace_file.cc
  state/state_file.cc
  step/exchange.cc step/pushed_buffers.cc step/seat.cc step/shard_sum.cc
  step/shared_selection.cc)
set(cuda thresher::cuda)
if(THRESHER_HAS_CUDA)
  # Decided where the program is linked, so that one for the CPU needs no toolkit.
  set(cuda $<IF:$<TARGET_EXISTS:CUDA::cudart_static>,thresher::cuda,thresher::no_cuda>)
endif()
target_link_libraries(thresher_worker
  PUBLIC thresher::common
  PRIVATE ${cuda} thresher::kernels absl::btree Threads::Threads ZLIB::ZLIB)
