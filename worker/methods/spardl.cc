#include "worker/methods/spardl.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/status.h"

namespace thresher {
namespace spardl {

Offer::Offer(uint64_t block_size, double density, uint32_t teams, std::span<const int64_t> saved)
    : block_size_(static_cast<int64_t>(block_size)) {
  const double exact = static_cast<double>(block_size) * density;
  kappa_ = std::max<int64_t>(1, static_cast<int64_t>(exact));
  least_ = std::max<int64_t>(1, kappa_ / teams);
  size_ = std::max<int64_t>(1, static_cast<int64_t>(exact / teams));
  stride_ = std::max<int64_t>(1, static_cast<int64_t>((exact - static_cast<double>(size_)) / 100));
  if (saved.size() == 4 && saved[3] == kappa_ && saved[1] != 0) {
    size_ = saved[0];
    stride_ = saved[1];
    on_course_ = saved[2] != 0;
  }
  Limit();
}

void Offer::Adapt(uint64_t distinct) {
  const bool right = (static_cast<int64_t>(distinct) > kappa_) == (stride_ < 0);
  if (!right) {
    stride_ = std::abs(stride_) == 1 ? -stride_ : -(stride_ / 2);
  } else if (on_course_) {
    stride_ *= 2;
  }
  on_course_ = right && !on_course_;
  size_ += stride_;
  Limit();
}

void Offer::Limit() {
  size_ = std::clamp(size_, least_, block_size_);
  stride_ = std::clamp(stride_, -block_size_, block_size_);
}

}  // namespace spardl

MethodOr MakeSparDl(MethodOptions& options, wire::JobSpec& spec) {
  std::vector<std::string> variants = {"server", "bsag", "rsag"};
  if (spec.mesh()) std::swap(variants[0], variants[1]);
  const std::string variant = options.Choice("variant", variants);
  const auto teams = static_cast<uint32_t>(options.Integer("teams", 1, 1, spec.world_size()));
  if (spec.mesh() == (variant == "server") || (!spec.mesh() && teams > 1)) {
    return Invalid(
        "spardl cannot run with topology=%s, variant=%s and teams=%d; use topology=mesh with "
        "variant bsag or rsag, or topology=servers with variant server and no teams",
        spec.mesh() ? "mesh" : "servers", variant, teams);
  }
  if (spec.world_size() % teams != 0) {
    return Invalid("method_options: teams is %d; expected a divisor of world_size, which is %d",
                   teams, spec.world_size());
  }
  if (variant == "rsag" && !std::has_single_bit(teams)) {
    return Invalid("method_options: teams is %d; rsag needs a power of two, and bsag takes any",
                   teams);
  }
  spec.mutable_scheme()->set_summing(spec.mesh() ? wire::Scheme::SUMMING_NONE
                                                 : wire::Scheme::SUMMING_PAIRS);
  return spec.mesh() ? spardl::MakeMeshForm(teams, variant == "rsag") : spardl::MakeServerForm();
}

}  // namespace thresher
