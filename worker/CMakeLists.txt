thresher_library(worker
  worker.cc worker_rosters.cc
  elastic/donor.cc elastic/download.cc elastic/fetcher.cc elastic/record_feed.cc
  elastic/roster_client.cc
  follow/mirror.cc follow/subscription.cc
  io/follower.cc io/follower_link.cc io/inquirer.cc
  io/background.cc io/client.cc io/connection.cc io/driver.cc io/heartbeat_sender.cc io/replica.cc
  io/replica_calls.cc io/site.cc io/site_links.cc io/transport.cc
  mesh/ring_sum.cc mesh/route.cc
  methods/deft.cc methods/deft_plan.cc methods/importance.cc methods/method.cc methods/options.cc
  methods/spardl.cc methods/spardl_mesh.cc methods/spardl_server.cc methods/threshold.cc
  methods/topk.cc methods/trim.cc methods/working_copy.cc
  options/compression.cc options/config.cc options/defaults.cc options/environment.cc
  options/parse.cc
  replica/backlog.cc replica/checkpoint.cc replica/collective.cc replica/holding.cc
  replica/host_weights.cc replica/machine.cc replica/machine_joining.cc replica/machine_merging.cc
  replica/machine_pace.cc replica/machine_serving.cc replica/machine_steps.cc
  replica/machine_sync.cc replica/meter.cc replica/model_tensors.cc replica/note_carrier.cc
  replica/options.cc replica/pacer.cc replica/program_state.cc replica/replica_state.cc
  replica/shared_weights.cc replica/snapshot.cc replica/snapshot_fetch.cc replica/staging.cc
  replica/state_transfer.cc
  round/exchange.cc round/pushed_buffers.cc round/record.cc round/round_engine.cc
  session/link_monitor.cc session/mailbox.cc session/row_lease.cc session/session.cc
  site/packet.cc site/segments.cc site/site_backend.cc site/site_part.cc
  state/array_file.cc state/carried_state.cc state/portable_state.cc state/replace_file.cc state/saved_selection.cc
  state/state_file.cc
  step/shard_sum.cc step/shared_selection.cc)
set(cuda thresher::cuda)
if(THRESHER_HAS_CUDA)
  # Decided where the program is linked, so that one for the CPU needs no toolkit.
  set(cuda $<IF:$<TARGET_EXISTS:CUDA::cudart_static>,thresher::cuda,thresher::no_cuda>)
endif()
target_link_libraries(thresher_worker
  PUBLIC thresher::common
  PRIVATE ${cuda} thresher::kernels absl::btree Threads::Threads ZLIB::ZLIB)
