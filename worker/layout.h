// Where each tensor lies in the flat vector.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/range.h"
#include "common/status.h"
#include "thresher/options.h"

namespace thresher {

class Layout {
 public:
  // The names are all different.
  explicit Layout(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {
    for (const Tensor& tensor : tensors_) {
      places_.emplace(tensor.name, places_.size());
      offsets_.push_back(offsets_.back() + tensor.size);
    }
  }

  const std::vector<Tensor>& tensors() const { return tensors_; }
  Range RangeOf(size_t tensor) const { return {offsets_[tensor], offsets_[tensor + 1]}; }

  absl::StatusOr<size_t> Find(const std::string& name) const {
    const auto found = places_.find(name);
    if (found == places_.end()) return Invalid("the client has no tensor named %s", Quote(name));
    return found->second;
  }

 private:
  std::vector<Tensor> tensors_;
  std::vector<uint64_t> offsets_ = {0};
  absl::flat_hash_map<std::string, size_t> places_;
};

}  // namespace thresher
