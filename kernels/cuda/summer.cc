#include "kernels/cuda/summer.h"

#include <algorithm>
#include <bit>

#include "common/status.h"
#include "common/wire/codec.h"

namespace thresher::gpu {
namespace {

using Account = Stream::Account;

std::span<const uint8_t> CodeOf(const Selection& selection) {
  return selection.list ? selection.list->bytes().bytes() : std::span<const uint8_t>();
}

std::span<const uint8_t> BlocksOf(const void* values, WireType wire, uint64_t first,
                                  uint64_t count) {
  return {static_cast<const uint8_t*>(values) + SizeOf(wire, first), SizeOf(wire, count)};
}

}  // namespace

absl::Status Summer::Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                            void* out) {
  kept_.erase(out);
  const RunReader reader(selection, 1U << device_.grain_bits());
  if (reader.num_values() == 0) return absl::OkStatus();
  const size_t size_bytes = DecodingBytes(selection, reader) +
                            Workspace::Bytes<uint8_t>(SizeOf(wire, reader.num_values()));
  if (kept_bytes_ + size_bytes > device_.room().size_bytes) Forget();
  if (size_bytes <= device_.room().size_bytes && reader.num_values() <= INT32_MAX) {
    return GatherWhole(gradient, selection, wire, out);
  }
  return ForEachSlice(selection, Account::kWork, [&](Slice slice) {
    const Mirror<Counter> disorder = device_.workspace().Output<Counter>(1);
    const Mirror<uint8_t> sent =
        device_.workspace().Output<uint8_t>(SizeOf(wire, slice.runs.count));
    slice.runs.sent = sent.device;
    slice.runs.starts = StageStarts(slice.starts);
    THRESHER_RETURN_IF_ERROR(device_.stream().Zero(disorder.device, sizeof(Counter)));
    return Encode(gradient, selection, slice.runs, wire, disorder, sent,
                  static_cast<uint8_t*>(out) + SizeOf(wire, slice.first));
  });
}

absl::Status Summer::Commit(const Gradient& gradient, std::span<const Update> updates,
                            WireType wire) {
  THRESHER_RETURN_IF_ERROR(device_.Begin(Account::kCommit, kept_bytes_));
  THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, device_.DescribeWhole(gradient));
  std::vector<const Update*> later;
  const std::vector<DeviceRuns> at_once = StageKept(updates, wire, later);
  const DeviceRuns* const staged = device_.workspace().Stage<DeviceRuns>(at_once);
  THRESHER_RETURN_IF_ERROR(device_.Launch("launching the commit", [&](cudaStream_t stream) {
    return LaunchCommit(stream, table, staged, static_cast<uint32_t>(at_once.size()), wire);
  }));
  const auto settle = [&](cudaStream_t stream, const DeviceRuns& runs) {
    return LaunchSettle(stream, table, runs, wire);
  };
  for (const Update* update : later)
    THRESHER_RETURN_IF_ERROR(SettleBySlices(*update, wire, settle));
  return absl::OkStatus();
}

absl::Status Summer::Share(std::span<const Piece> weights, const Sharing& sharing,
                           std::span<const Update> updates, WireType wire) {
  THRESHER_RETURN_IF_ERROR(device_.Begin(Account::kCommit, kept_bytes_));
  THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, device_.DescribeWeights(weights));
  const auto settle = [&](cudaStream_t stream, const DeviceRuns& runs) {
    return LaunchShare(stream, table, sharing, runs, wire);
  };
  std::vector<const Update*> later;
  for (const DeviceRuns& runs : StageKept(updates, wire, later)) {
    THRESHER_RETURN_IF_ERROR(device_.Launch(
        "launching the commit", [&](cudaStream_t stream) { return settle(stream, runs); }));
  }
  for (const Update* update : later)
    THRESHER_RETURN_IF_ERROR(SettleBySlices(*update, wire, settle));
  return absl::OkStatus();
}

absl::Status Summer::Scale(const Gradient& unsent, const Selection& selection, float factor) {
  const RunReader reader(selection, 1U << device_.grain_bits());
  if (reader.num_values() == 0 || unsent.pieces.empty()) return absl::OkStatus();
  const auto scale = [&](const DeviceRuns& runs) {
    THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, device_.DescribeWhole(unsent));
    return device_.Launch("launching the scaling", [&](cudaStream_t stream) {
      return LaunchScale(stream, table, runs, factor);
    });
  };
  if (DecodingBytes(selection, reader) > device_.room().size_bytes ||
      reader.num_values() > INT32_MAX) {
    return ForEachSlice(selection, Account::kWork, [&](Slice slice) {
      slice.runs.starts = StageStarts(slice.starts);
      return scale(slice.runs);
    });
  }
  THRESHER_RETURN_IF_ERROR(device_.Begin(Account::kWork));
  DeviceRuns runs = ShapeOf(reader, reader.num_runs(), reader.num_values());
  runs.starts = device_.workspace().Output<uint8_t>(StartsBytes(runs.num_starts)).device;
  THRESHER_RETURN_IF_ERROR(Decode(selection, runs, device_.workspace().Output<Counter>(1)));
  return scale(runs);
}

std::vector<DeviceRuns> Summer::StageKept(std::span<const Update> updates, WireType wire,
                                          std::vector<const Update*>& later) {
  std::vector<DeviceRuns> staged;
  for (const Update& update : updates) {
    if (update.selection->size() == 0) continue;
    const auto kept = update.copied ? kept_.end() : kept_.find(update.sent);
    const uint64_t count = kept == kept_.end() ? 0 : kept->second.count;
    if (count > 0 &&
        device_.workspace().Fits(Workspace::Bytes<DeviceRuns>(updates.size()) +
                                 Workspace::Bytes<uint8_t>(SizeOf(wire, count)) +
                                 Workspace::Bytes<float>(update.refunds != nullptr ? count : 0))) {
      StageResults(update, wire, 0, staged.emplace_back(kept->second));
    } else {
      later.push_back(&update);
    }
  }
  Forget();
  return staged;
}

void Summer::Forget() {
  kept_.clear();
  kept_bytes_ = 0;
}

DeviceRuns Summer::ShapeOf(const RunReader& reader, uint64_t num_runs, uint64_t count) const {
  return {.starts = nullptr,
          .wide = device_.wide(),
          .num_starts = static_cast<uint32_t>(num_runs),
          .length_bits = static_cast<uint32_t>(std::countr_zero(reader.length())),
          .count = static_cast<uint32_t>(count),
          .sent = nullptr,
          .means = nullptr,
          .refunds = nullptr};
}

size_t Summer::StartsBytes(uint64_t num_runs) const {
  return Workspace::Bytes<uint32_t>(num_runs * (device_.wide() ? 2 : 1));
}

size_t Summer::DecodingBytes(const Selection& selection, const RunReader& reader) const {
  return Workspace::Bytes<Counter>(1) + StartsBytes(reader.num_runs()) +
         Workspace::Bytes<uint8_t>(CodeOf(selection).size());
}

void* Summer::StageStarts(std::span<const uint64_t> starts) {
  if (device_.wide()) return device_.workspace().Stage<uint64_t>(starts);
  const Mirror<uint32_t> staged = device_.workspace().Input<uint32_t>(starts.size());
  std::ranges::transform(starts, staged.host.begin(),
                         [](uint64_t start) { return static_cast<uint32_t>(start); });
  return staged.device;
}

void Summer::StageResults(const Update& update, WireType wire, uint64_t first, DeviceRuns& runs) {
  runs.means = device_.workspace().Stage<uint8_t>(BlocksOf(update.means, wire, first, runs.count));
  if (update.refunds == nullptr) return;
  runs.refunds = device_.workspace().Stage<float>({update.refunds + first, runs.count});
}

absl::Status Summer::GatherWhole(const Gradient& gradient, const Selection& selection,
                                 WireType wire, void* out) {
  THRESHER_RETURN_IF_ERROR(device_.Begin(Account::kWork, kept_bytes_));
  Workspace& workspace = device_.workspace();
  const RunReader reader(selection, 1U << device_.grain_bits());
  DeviceRuns runs = ShapeOf(reader, reader.num_runs(), reader.num_values());
  runs.starts = workspace.Output<uint8_t>(StartsBytes(runs.num_starts)).device;
  const Mirror<uint8_t> sent = workspace.Output<uint8_t>(SizeOf(wire, runs.count));
  runs.sent = sent.device;
  const size_t kept_bytes = workspace.used_bytes();

  const Mirror<Counter> disorder = workspace.Output<Counter>(1);
  THRESHER_RETURN_IF_ERROR(Decode(selection, runs, disorder));
  THRESHER_RETURN_IF_ERROR(Encode(gradient, selection, runs, wire, disorder, sent, out));
  kept_.emplace(out, runs);
  kept_bytes_ = kept_bytes;
  return absl::OkStatus();
}

absl::Status Summer::Decode(const Selection& selection, const DeviceRuns& runs,
                            Mirror<Counter> disorder) {
  const ListShape shape = selection.list ? selection.list->shape() : ListShape();
  const EliasFanoLayout layout(shape.count, shape.range);
  const DeviceSelection coded = {
      .stripes = selection.stripes,
      .shard = selection.shard,
      .grain_bits = device_.grain_bits(),
      .code = selection.list ? device_.workspace().Stage<uint8_t>(CodeOf(selection)) : nullptr,
      .low_bytes = layout.low_bytes,
      .high_bytes = layout.high_bytes,
      .low_bits = layout.low_bits,
      .begin = shape.range.begin,
      .end = shape.range.end};
  THRESHER_RETURN_IF_ERROR(device_.stream().Zero(disorder.device, sizeof(Counter)));
  return device_.Launch("decoding the selection", [&](cudaStream_t stream) {
    return LaunchDecode(stream, coded, runs, device_.prefix_space(), disorder.device);
  });
}

absl::Status Summer::Encode(const Gradient& gradient, const Selection& selection,
                            const DeviceRuns& runs, WireType wire, Mirror<Counter> disorder,
                            Mirror<uint8_t> sent, void* out) {
  THRESHER_ASSIGN_OR_RETURN(const DeviceGradient table, device_.DescribeWhole(gradient));
  THRESHER_RETURN_IF_ERROR(device_.Launch("launching the gather", [&](cudaStream_t stream) {
    return LaunchGather(stream, table, runs, wire, disorder.device);
  }));
  THRESHER_RETURN_IF_ERROR(Workspace::Download(device_.stream(), disorder, 1));
  THRESHER_RETURN_IF_ERROR(device_.Fetch(sent, sent.host.size()));
  if (disorder.host[0] != 0) return selection.list->Disorder();
  std::ranges::copy(sent.host, static_cast<uint8_t*>(out));
  return absl::OkStatus();
}

absl::Status Summer::ForEachSlice(const Selection& selection, Account account,
                                  absl::FunctionRef<absl::Status(Slice)> visit) {
  Forget();
  RunReader reader(selection, 1U << device_.grain_bits());
  // Room for a start, a mean, a refund and what was sent, for each value, and some for alignment.
  constexpr uint64_t kBytesPerValue = 8 + 4 + 4 + 4 + 1;
  const uint64_t most_values = std::min<uint64_t>(
      device_.room().size_bytes / kBytesPerValue / kMostStripeValues * kMostStripeValues, 1 << 22);
  std::vector<uint64_t> room(std::min(most_values / reader.length(), reader.num_runs()));
  for (uint64_t first = 0; first < reader.num_values(); first += most_values) {
    const std::span<const uint64_t> starts = reader.Read(room);
    THRESHER_RETURN_IF_ERROR(reader.status());
    THRESHER_RETURN_IF_ERROR(device_.Begin(account));
    const uint64_t count = std::min(most_values, reader.num_values() - first);
    THRESHER_RETURN_IF_ERROR(visit({starts, first, ShapeOf(reader, starts.size(), count)}));
  }
  return absl::OkStatus();
}

absl::Status Summer::SettleBySlices(const Update& update, WireType wire, Settle settle) {
  return ForEachSlice(*update.selection, Account::kCommit, [&](Slice slice) {
    DeviceRuns& runs = slice.runs;
    runs.starts = StageStarts(slice.starts);
    if (IsNarrow(wire) || device_.residual() == nullptr) {
      runs.sent =
          device_.workspace().Stage<uint8_t>(BlocksOf(update.sent, wire, slice.first, runs.count));
    }
    StageResults(update, wire, slice.first, runs);
    return device_.Launch("launching the commit",
                          [&](cudaStream_t stream) { return settle(stream, runs); });
  });
}

}  // namespace thresher::gpu
