// The options that are given as text.
#include "thresher/options.h"

#include "common/job/job_spec.h"
#include "common/net/address.h"
#include "common/status.h"

namespace thresher {

std::vector<std::string> SplitServers(const std::string& list) { return SplitAddresses(list); }

absl::StatusOr<WireType> ParseWireType(const std::string& name) {
  using enum WireType;
  for (const WireType wire : {kBFloat16, kFloat32, kInt8, kInt4, kInt2}) {
    if (name == NameOf(wire)) return wire;
  }
  return Invalid("wire is %s; expected bf16 or fp32, or the narrow int8, int4 or int2",
                 Quote(name));
}

absl::StatusOr<Topology> ParseTopology(const std::string& name) {
  if (name == "servers") return Topology::kServers;
  if (name == "mesh") return Topology::kMesh;
  return Invalid("topology is %s; expected servers or mesh", Quote(name));
}

}  // namespace thresher
