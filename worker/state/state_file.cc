// ClientState as a file. docs/internals/files.md gives the layout.
#include "common/status.h"
#include "thresher/state.h"
#include "worker/state/array_file.h"

namespace thresher {
namespace {

constexpr FileKind kKind = {{'T', 'H', 'R', 'S', 'T', 'A', 'T', 'E'}, 1, "thresher state"};

}  // namespace

absl::StatusOr<ClientState> ClientState::ReadFile(const std::string& path) {
  wire::StateHeader header;
  const auto sizes = [&] {
    std::vector<uint64_t> all;
    for (const wire::Tensor& tensor : header.tensors()) all.push_back(tensor.size());
    return all;
  };
  THRESHER_ASSIGN_OR_RETURN(auto arrays, ReadArrayFile(path, kKind, header, sizes));
  ClientState state = ProgressIn(header);
  for (size_t i = 0; const wire::Tensor& tensor : header.tensors()) {
    state.residuals.push_back({tensor.name(), std::move(arrays[i++])});
  }
  return state;
}

absl::Status ClientState::WriteFile(const std::string& path) const {
  wire::StateHeader header = HeaderOfProgress(*this);
  std::vector<std::span<const float>> arrays;
  for (const Residual& residual : residuals) {
    wire::Tensor& tensor = *header.add_tensors();
    tensor.set_name(residual.name);
    tensor.set_size(arrays.emplace_back(residual.values).size());
  }
  return WriteArrayFile(path, kKind, header, arrays);
}

}  // namespace thresher
