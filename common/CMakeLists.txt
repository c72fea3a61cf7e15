thresher_library(common
  faults.cc log.cc status.cc text.cc
  job/job_spec.cc job/plan.cc job/stripes.cc
  net/address.cc net/bundle.cc net/congestion.cc net/endpoint.cc net/framing.cc net/key_text.cc
  net/link.cc net/local_shards.cc net/sockets.cc net/url.cc
  wire/coded_list.cc wire/elias_fano.cc wire/index_messages.cc wire/message.cc wire/payload.cc
  wire/recorder.cc)
target_link_libraries(thresher_common
  PUBLIC thresher::proto cppzmq absl::flat_hash_map absl::flat_hash_set absl::status absl::statusor
         absl::str_format absl::strings absl::time
  PRIVATE absl::cord ICU::uc spdlog::spdlog)

configure_file(include/thresher/version.h.in include/thresher/version.h)
target_include_directories(thresher_common PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/include>)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include/ TYPE INCLUDE COMPONENT development)
