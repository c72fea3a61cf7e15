// A client's options and tensors, checked and in the form that the rest of the worker uses.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_spec.h"
#include "common/job/limits.h"
#include "common/net/endpoint.h"
#include "thresher/options.h"
#include "worker/layout.h"

namespace thresher {

struct Config {
  // `replication` is null unless this is a replica's.
  static absl::StatusOr<Config> Create(ClientOptions options, std::vector<Tensor> tensors,
                                       const wire::Replication* replication = nullptr);

  bool elastic() const { return spec.has_elasticity(); }
  // The config for the rounds of one roster. An elastic job's own describes a roster of one.
  Config ForRoster(uint32_t own_rank, uint32_t size) const;

  std::string job;
  std::string run = {};
  uint32_t rank = 0;
  uint32_t slice = 0;
  double max_grad_norm = 0;
  absl::Duration timeout = {};
  absl::Duration close_timeout = {};
  std::function<bool()> interrupted = nullptr;
  int threads = 1;
  std::vector<Endpoint> servers = {};
  std::string server_keys = {};  // As in the options.
  std::vector<int> server_ranks = {};
  wire::JobSpec spec;
  JobShape shape;
  Layout layout;
  uint64_t most_pieces = 0;            // That the back end is given at a time.
  uint64_t chunk_bytes = kChunkBytes;  // The same on every rank, and a multiple of 4.
  bool meets_compression = true;       // See MeetCompression.
  bool offload = false;
  // For the first rank of a site: fails once another has gone. Any thread may call it.
  std::function<absl::Status()> site_health = nullptr;
  std::string host = {};    // This machine's name.
  uint32_t founders = 0;    // An elastic job's option `world_size`.
  uint64_t precedence = 0;  // As in MemberStatus. The option `rank` is in its highest 12 bits.
};

}  // namespace thresher
