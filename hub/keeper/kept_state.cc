#include "hub/keeper/kept_state.h"

#include <algorithm>
#include <cstring>

namespace thresher {
namespace {

// Newcomers get these, for the time in which they fetch the weights.
uint64_t KeptRecordBytes(const Config& config) {
  return std::max(uint64_t{16} << 20, config.shape.num_values() / 4);
}

}  // namespace

KeptState::KeptState(Config own) : config(std::move(own)) {
  if (MovesByResults(config)) staging.emplace(config, KeptRecordBytes(config));
}

std::unique_ptr<KeptState> KeptState::ForOptions(Config other) const {
  auto made = std::make_unique<KeptState>(std::move(other));
  made->weights = weights;
  made->header = header;
  made->header.clear_due();
  made->header.clear_density();
  made->tensors = tensors;
  made->program = program;
  made->bulk = bulk;
  if (!staging || !made->staging) return made;
  const std::span<const VectorArray> from = staging->weights().arrays();
  const std::span<const VectorArray> to = made->staging->weights().arrays();
  for (size_t i = 0; i < std::min(from.size(), to.size()) && from[i].type == to[i].type; ++i) {
    // Each tensor begins at a grain, and the grain is one of the options.
    for (size_t tensor = 0; tensor < config.layout.tensors().size(); ++tensor) {
      const Range values = config.layout.RangeOf(tensor);
      std::memcpy(to[i].At(made->config.layout.RangeOf(tensor).begin), from[i].At(values.begin),
                  values.size() * SizeOf(from[i].type));
    }
  }
  made->staging->StartFrom(position());
  made->header.set_fingerprint(made->staging->weights().Fingerprint());
  return made;
}

}  // namespace thresher
