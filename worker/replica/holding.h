// The values of a replica that one process holds: all of them, or its part of a site's.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "thresher/replica_state.h"
#include "worker/layout.h"

namespace thresher {

// In the order of a file.
inline constexpr std::array<std::pair<const char*, ReplicaState::Array>, 6> kReplicaArrays = {
    {{"shared", &ReplicaState::Arrays::shared},
     {"momentum", &ReplicaState::Arrays::momentum},
     {"residuals", &ReplicaState::Arrays::residual},
     {"weights", &ReplicaState::Arrays::weights},
     {"base", &ReplicaState::Arrays::base},
     {"advance", &ReplicaState::Arrays::advance}}};

// Bit i is set if the state has array i. Fails unless all of a tensor's are equally long.
absl::StatusOr<uint32_t> ArraysIn(const ReplicaState& state);
uint64_t SizeOf(const ReplicaState::Arrays& tensor);

// Copies them to and from a ReplicaState, and keeps the own weights while others are shown. None of
// this needs another process. A `sharing` has addresses in the back end that was given.
class Holding {
 public:
  enum class Extent : uint8_t { kExact, kPortable, kNames };

  // `runs` says for each tensor where its values are in the back end's vector. Without them, they
  // are where `layout` has them. `backend` outlives this.
  Holding(Backend& backend, Layout layout, std::vector<std::vector<Range>> runs = {});

  // After the first call, the weights keep their sizes, types and device.
  absl::Status Bind(std::span<const Buffer> weights);
  // Fails unless they are one for each tensor, and like the weights.
  absl::Status CheckBuffers(std::span<const Buffer> buffers) const;

  absl::Status SetAside(const Sharing& sharing);
  absl::Status PutBack();

  // `detached` is as in SharedWeights.
  absl::Status Save(const Sharing& sharing, bool detached, Extent extent, ReplicaState& state);
  absl::StatusOr<std::vector<float>> SaveArray(const Sharing& sharing, bool detached, size_t tensor,
                                               ReplicaState::Array array);
  absl::Status Check(const ReplicaState& state) const;
  // For a state that has passed Check.
  absl::Status Load(const Sharing& sharing, const ReplicaState& state);

 private:
  struct Place;

  Backend& backend_;
  const Layout layout_;
  std::vector<std::vector<Range>> runs_;
  std::vector<Buffer> weights_;
  std::optional<std::vector<std::vector<std::byte>>> aside_;  // Empty without shared weights.
};

}  // namespace thresher
