#include "kernels/cpu_sum.h"

#include <algorithm>
#include <array>
#include <vector>

#include "common/wire/codec.h"
#include "kernels/coding.h"
#include "kernels/cpu_share.h"

namespace thresher {
namespace {

// A commit applies the means block by block, while the block is still in the cache.
constexpr uint64_t kCommitBlock = 4096;

template <typename G>
RunsInPiece<G> RunsIn(const CpuSum& sum, const Piece& piece, std::span<const uint64_t> starts,
                      size_t length) {
  float* const e = sum.residual != nullptr ? sum.residual + piece.range.begin : nullptr;
  return {static_cast<G*>(piece.data), e, piece.range.begin, starts, length};
}

// How many of the first runs lie wholly within `range`.
size_t CountWithin(std::span<const uint64_t> starts, uint64_t length, Range range) {
  if (starts[0] < range.begin) return 0;
  if (starts.back() + length <= range.end) return starts.size();
  size_t count = 0;
  while (starts[count] + length <= range.end) ++count;
  return count;
}

void Contribute(const CpuSum& sum, const Piece& piece, std::span<const uint64_t> starts,
                size_t length, float* out) {
  if (piece.idle) return std::fill(out, out + starts.size() * length, 0);
  Dispatch(piece.dtype, [&]<typename G>(G) {
    const Scaling scaling = sum.gradient.scaling;
    const float limit = Dispatch(
        sum.wire, [&]<typename Codec>(Codec) { return ContributionLimit<G, Codec>(scaling); });
    sum.passes.For<G>().contribute(RunsIn<G>(sum, piece, starts, length), scaling.in, limit, out);
  });
}

// `pieces` loses those that end before the runs.
void ContributeAll(const CpuSum& sum, std::span<const Piece>& pieces,
                   std::span<const uint64_t> starts, size_t length, float* out) {
  while (!starts.empty()) {
    while (!pieces.empty() && pieces[0].range.end <= starts[0]) pieces = pieces.subspan(1);
    size_t count = pieces.empty() ? 0 : CountWithin(starts, length, pieces[0].range);
    if (count > 0) {
      Contribute(sum, pieces[0], starts.first(count), length, out);
    } else {
      count = 1;
      std::fill_n(out, length, 0);
      Gradient{pieces, {}}.ForEachPart({starts[0], starts[0] + length}, [&](const Piece& part) {
        Contribute(sum, part, {&part.range.begin, 1}, part.range.size(),
                   out + (part.range.begin - starts[0]));
      });
    }
    starts = starts.subspan(count);
    out += count * length;
  }
}

// Walks through an update from the left, and decodes a batch of it at a time.
class Settler {
 public:
  // The means go to `sharing`, or to the gradient if that is null.
  Settler(const CpuSum& sum, const Update& update, uint64_t begin, const Sharing* sharing)
      : sum_(sum), update_(update), sharing_(sharing), reader_(*update.selection, sum.grain) {
    const uint64_t batch_runs = kBatch / reader_.length();
    reader_.SkipTo(reader_.CountWellBefore(begin) / batch_runs * batch_runs);
  }

  // For each block in turn. A gradient's has been absorbed.
  template <typename G>
  void Settle(const Piece& block) {
    const size_t length = reader_.length();
    while (next_ < num_runs_ || Refill()) {
      const std::span<const uint64_t> starts(starts_.data() + next_, num_runs_ - next_);
      if (starts[0] >= block.range.end) return;
      const bool plain = sharing_ != nullptr || (!block.idle && update_.refunds == nullptr);
      if (const size_t count = plain ? CountWithin(starts, length, block.range) : 0; count > 0) {
        SettleRuns<G>(block, starts.first(count), length, next_ * length);
        next_ += count;
        continue;
      }
      const Range part = Intersect({starts[0], starts[0] + length}, block.range);
      const size_t first = next_ * length + (part.begin - starts[0]);
      if (plain && !part.empty()) SettleRuns<G>(block, {&part.begin, 1}, part.size(), first);
      if (!plain) SettleValues<G>(block, part, first);
      if (starts[0] + length > block.range.end) return;
      ++next_;
    }
  }

 private:
  static constexpr size_t kBatch = kMostStripeValues;

  bool Refill() {
    first_value_ = reader_.position() * reader_.length();
    num_runs_ = reader_.Read(std::span(starts_).first(kBatch / reader_.length())).size();
    next_ = 0;
    if (num_runs_ == 0) return false;
    const size_t count = std::min<uint64_t>(kBatch, reader_.num_values() - first_value_);
    const uint64_t offset = SizeOf(sum_.wire, first_value_);
    if (update_.sent != nullptr) {
      DecodeValues(sum_.wire, static_cast<const uint8_t*>(update_.sent) + offset, count,
                   sent_.data());
    }
    DecodeValues(sum_.wire, static_cast<const uint8_t*>(update_.means) + offset, count,
                 means_.data());
    if (sharing_ != nullptr && update_.refunds != nullptr) {
      for (size_t i = 0; i < count; ++i) sent_[i] -= update_.refunds[first_value_ + i];
    }
    return true;
  }

  // These take the batch's values from number `first`.
  template <typename G>
  void SettleRuns(const Piece& block, std::span<const uint64_t> starts, size_t length,
                  size_t first) {
    if (sharing_ != nullptr) {
      return ShareRuns(*sharing_, block, starts, length, &sent_[first], &means_[first]);
    }
    sum_.passes.For<G>().settle(RunsIn<G>(sum_, block, starts, length), &sent_[first],
                                &means_[first], sum_.gradient.scaling.out);
  }

  template <typename G>
  void SettleValues(const Piece& block, Range range, size_t first) {
    for (uint64_t index = range.begin; index < range.end; ++index, ++first) {
      float& e = sum_.residual[index];
      e = AddFinite(e, -sent_[first]);
      if (update_.refunds != nullptr) e = AddFinite(e, update_.refunds[first_value_ + first]);
      *block.At<G>(index) = Applied<G>(means_[first], sum_.gradient.scaling);
    }
  }

  const CpuSum& sum_;
  const Update& update_;
  const Sharing* sharing_;
  RunReader reader_;
  uint64_t first_value_ = 0;  // Of the batch, in the selection.
  size_t num_runs_ = 0;
  size_t next_ = 0;  // The first run that is not wholly settled.
  std::array<uint64_t, kBatch> starts_ = {};
  std::array<float, kBatch> sent_ = {};
  std::array<float, kBatch> means_ = {};
};

// The settlers of all updates.
class Settlers {
 public:
  Settlers(const CpuSum& sum, std::span<const Update> updates, Range share,
           const Sharing* sharing) {
    all_.reserve(updates.size());
    for (const Update& update : updates) all_.emplace_back(sum, update, share.begin, sharing);
  }

  void Settle(const Piece& block) {
    for (Settler& settler : all_) {
      Dispatch(block.dtype, [&]<typename G>(G) { settler.Settle<G>(block); });
    }
  }

 private:
  std::vector<Settler> all_;
};

}  // namespace

absl::Status CpuSum::Gather(const Selection& selection, Range share, void* out) const {
  RunReader reader(selection, grain);
  const size_t length = reader.length();
  reader.SkipTo(share.begin / length);
  std::span<const Piece> pieces = gradient.pieces;
  std::array<uint64_t, kRunBatch> starts;
  std::array<float, kRunBatch> values;
  for (uint64_t first = share.begin; first < share.end; first += kRunBatch) {
    const std::span<const uint64_t> runs = reader.Read(std::span(starts).first(kRunBatch / length));
    if (runs.empty()) break;
    ContributeAll(*this, pieces, runs, length, values.data());
    EncodeValues(wire, values.data(), std::min<uint64_t>(kRunBatch, share.end - first),
                 static_cast<uint8_t*>(out) + SizeOf(wire, first));
  }
  return reader.status();
}

void CpuSum::Commit(std::span<const Update> updates, Range share) const {
  Settlers settlers(*this, updates, share, nullptr);
  const auto commit = [&](const Piece& block) {
    Dispatch(block.dtype, [&]<typename G>(G) {
      G* const g = static_cast<G*>(block.data);
      if (block.idle) {
        std::fill_n(g, block.range.size(), G{});
      } else {
        passes.For<G>().absorb(g, residual + block.range.begin, block.range.size(),
                               gradient.scaling.in);
      }
    });
    settlers.Settle(block);
  };
  // Blocks end at multiples of their size, where no run is cut.
  gradient.ForEachPart(share, [&](const Piece& part) { ForEachBlock(part, kCommitBlock, commit); });
}

void CpuSum::Share(const Sharing& sharing, std::span<const Update> updates, Range share) const {
  Settlers settlers(*this, updates, share, &sharing);
  gradient.ForEachPart(share, [&](const Piece& part) { settlers.Settle(part); });
}

void CpuSum::Scale(const Selection& selection, float factor) const {
  std::span<const Piece> pieces = gradient.pieces;
  if (pieces.empty()) return;
  RunReader reader(selection, grain);
  reader.SkipTo(reader.CountWellBefore(pieces[0].range.begin));
  std::array<uint64_t, kRunBatch> starts;
  for (auto runs = reader.Read(starts); !runs.empty(); runs = reader.Read(starts)) {
    for (const uint64_t start : runs) {
      while (!pieces.empty() && pieces[0].range.end <= start) pieces = pieces.subspan(1);
      if (pieces.empty()) return;
      // A selected grain lies in one piece at most.
      const Range run = Intersect({start, start + reader.length()}, pieces[0].range);
      VisitUnsentType(pieces[0].dtype, [&]<typename E>(E) {
        for (uint64_t i = run.begin; i < run.end; ++i) ScaleValue(*pieces[0].At<E>(i), factor);
      });
    }
  }
}

}  // namespace thresher
