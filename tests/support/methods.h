// Every method in every topology, for tests of what must hold for them all.
#pragma once

#include <numeric>
#include <ostream>
#include <string>
#include <vector>

#include "thresher/options.h"

namespace thresher::test {

struct Variant {
  // Once the world size is set.
  void Configure(ClientOptions& options) const {
    options.method = method;
    options.topology = topology;
    if (between_teams.empty()) return;
    const int teams = std::gcd(options.world_size, between_teams == "rsag" ? 8 : 6);
    options.method_options = {{"variant", between_teams}, {"teams", std::to_string(teams)}};
  }

  std::string method;
  Topology topology = Topology::kServers;
  std::string between_teams = {};
};

inline void PrintTo(const Variant& variant, std::ostream* out) {
  *out << variant.method << (variant.topology == Topology::kMesh ? "_mesh" : "")
       << (variant.between_teams.empty() ? "" : "_") << variant.between_teams;
}

inline std::vector<Variant> AllVariants() {
  std::vector<Variant> variants = {{"spardl", Topology::kMesh, "bsag"},
                                   {"spardl", Topology::kMesh, "rsag"}};
  for (const char* method :
       {"trim", "exdyna", "micro", "deft", "importance", "spardl", "topk", "threshold", "dense"}) {
    variants.push_back({method, Topology::kServers});
    variants.push_back({method, Topology::kMesh});
  }
  return variants;
}

}  // namespace thresher::test
