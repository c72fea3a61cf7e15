#include "worker/state/array_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "common/faults.h"
#include "common/status.h"
#include "worker/state/replace_file.h"

namespace thresher {
namespace {

struct Preamble {
  std::array<char, 8> magic = {};
  uint32_t version = 0;
  uint32_t header_bytes = 0;
};

absl::Status Write(const FileKind& kind, const std::string& header,
                   std::span<const std::span<const float>> arrays, CheckedFile file) {
  const Preamble preamble = {kind.magic, kind.version, static_cast<uint32_t>(header.size())};
  THRESHER_RETURN_IF_ERROR(file.Write(&preamble, sizeof(preamble)));
  THRESHER_RETURN_IF_ERROR(file.Write(header.data(), header.size()));
  for (const std::span<const float> array : arrays) {
    THRESHER_RETURN_IF_ERROR(file.Write(array.data(), array.size_bytes()));
  }
  return file.WriteChecksum();
}

// Checks every size against that of the file before anything is allocated for it.
absl::Status ReadHeader(CheckedFile& file, const FileKind& kind,
                        google::protobuf::MessageLite& header,
                        absl::FunctionRef<std::vector<uint64_t>()> sizes) {
  struct stat info {};
  if (fstat(file.descriptor(), &info) != 0) return LastSystemError();
  Preamble preamble;
  THRESHER_RETURN_IF_ERROR(file.Read(&preamble, sizeof(preamble)));
  THRESHER_RETURN_IF_ERROR(kind.Check(preamble.magic, preamble.version));
  auto remaining = static_cast<uint64_t>(info.st_size);
  const auto take = [&](uint64_t count, uint64_t unit) {
    if (count > remaining / unit) return absl::DataLossError("it is cut short or damaged");
    remaining -= count * unit;
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(take(sizeof(preamble) + preamble.header_bytes + sizeof(uint32_t), 1));
  std::string bytes(preamble.header_bytes, '\0');
  THRESHER_RETURN_IF_ERROR(file.Read(bytes.data(), bytes.size()));
  if (!header.ParseFromString(bytes)) return absl::DataLossError("its header is damaged");
  for (const uint64_t size : sizes()) THRESHER_RETURN_IF_ERROR(take(size, sizeof(float)));
  if (remaining > 0) return absl::DataLossError("it is damaged: it is longer than its header says");
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::vector<float>>> Read(
    const std::string& path, const FileKind& kind, google::protobuf::MessageLite& header,
    absl::FunctionRef<std::vector<uint64_t>()> sizes) {
  const File opened = OpenFile(path, "rbe");
  if (!opened) return LastSystemError();
  CheckedFile file(opened.get());
  THRESHER_RETURN_IF_ERROR(ReadHeader(file, kind, header, sizes));
  std::vector<std::vector<float>> arrays;
  for (const uint64_t size : sizes()) {
    THRESHER_RETURN_IF_ERROR(file.Read(arrays.emplace_back(size).data(), size * sizeof(float)));
  }
  THRESHER_RETURN_IF_ERROR(file.ReadChecksum());
  return arrays;
}

}  // namespace

absl::Status WriteArrayFile(const std::string& path, const FileKind& kind,
                            const google::protobuf::MessageLite& header,
                            std::span<const std::span<const float>> arrays) {
  const absl::Status status = ReplaceFile(path, [&](FILE* file) {
    return Write(kind, header.SerializeAsString(), arrays, CheckedFile(file));
  });
  return WithContext(status, "cannot write " + path);
}

absl::StatusOr<std::vector<std::vector<float>>> ReadArrayFile(
    const std::string& path, const FileKind& kind, google::protobuf::MessageLite& header,
    absl::FunctionRef<std::vector<uint64_t>()> sizes) {
  auto arrays = Read(path, kind, header, sizes);
  if (arrays.ok()) return arrays;
  return Blame(WithContext(arrays.status(), "cannot read " + path),
               AttachedFault(arrays.status()).value_or(Fault{Cause::kBadState}));
}

wire::StateHeader HeaderOfProgress(const ClientState& state) {
  wire::StateHeader header;
  header.set_rank(static_cast<uint32_t>(state.rank));
  header.set_world_size(static_cast<uint32_t>(state.world_size));
  header.set_slice(static_cast<uint32_t>(state.slice));
  if (state.num_slices != 1) header.set_num_slices(static_cast<uint32_t>(state.num_slices));
  if (state.grain != 1) header.set_grain(static_cast<uint32_t>(state.grain));
  header.set_method(state.method);
  header.set_step(state.step);
  header.mutable_assignment()->set_threshold(state.threshold);
  header.mutable_assignment()->set_begin(state.partition_begin);
  header.mutable_assignment()->set_end(state.partition_end);
  header.mutable_method_state()->Add(state.method_state.begin(), state.method_state.end());
  return header;
}

ClientState ProgressIn(const wire::StateHeader& header) {
  return {.rank = static_cast<int>(header.rank()),
          .world_size = static_cast<int>(header.world_size()),
          .method = header.method(),
          .step = header.step(),
          .threshold = header.assignment().threshold(),
          .partition_begin = header.assignment().begin(),
          .partition_end = header.assignment().end(),
          .residuals = {},
          .method_state = {header.method_state().begin(), header.method_state().end()},
          .slice = static_cast<int>(header.slice()),
          .num_slices = static_cast<int>(std::max(1U, header.num_slices())),
          .grain = static_cast<int>(std::max(1U, header.grain()))};
}

}  // namespace thresher
