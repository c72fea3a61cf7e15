// Keeps a long link fast after the pause between two steps.
//
// With Linux's defaults a connection that has idled starts slowly again, which costs a step several
// round trips. The sysctl against that is closed to restricted pods. BBR is exempt from it, and any
// process may choose BBR for a socket once the kernel has it loaded.
#pragma once

#include <cstdint>

#include <zmq.hpp>

#include "absl/time/time.h"

namespace thresher {

// Has the TCP connection that brought `frame` send with BBR, if its round trip is long and it would
// start slowly. One end of the connection is `shard_port`. Does nothing if it cannot.
void SuitToLongLink(zmq::message_t& frame, uint16_t shard_port);

// Sees whether a connection comes close to the most that TCP can have under way.
class WindowGauge {
 public:
  // `frame` and `shard_port` are as above. It looks at most once in a round trip.
  bool IsHalfFull(zmq::message_t& frame, uint16_t shard_port, absl::Time now);

 private:
  absl::Time looked_at_ = absl::InfinitePast();
  absl::Time next_look_ = absl::InfinitePast();
  uint64_t sent_bytes_ = 0;
  uint64_t received_bytes_ = 0;
};

// Whether this host's connections start slowly after a pause, in spite of SuitToLongLink.
bool StartsSlowlyAfterPauses();

}  // namespace thresher
