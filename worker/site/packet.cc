#include "worker/site/packet.h"

namespace thresher {

absl::Status Packet::Mismatch() {
  return Blame(absl::InvalidArgumentError("the ranks of this site have given unlike arguments"),
               {Cause::kMisuse});
}

void Packet::AppendBytes(const void* data, size_t size) {
  const auto* const first = static_cast<const uint8_t*>(data);
  bytes_.insert(bytes_.end(), first, first + size);
  bytes_.resize(bytes_.size() + -bytes_.size() % kAlignment);
}

bool Packet::TakeOne(absl::Status& status) {
  absl::StatusCode code = absl::StatusCode::kOk;
  std::optional<Fault> fault;
  std::string message;
  if (!Take(code, fault, message).ok()) return false;
  status = absl::Status(code, message);
  if (fault) status = Blame(status, *fault);
  return true;
}

}  // namespace thresher
