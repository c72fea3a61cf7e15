#include "kernels/cpu_backend.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/cpu_scan.h"
#include "kernels/cpu_sum.h"
#include "kernels/cpu_sweep.h"
#include "kernels/host_array.h"
#include "kernels/host_picker.h"
#include "kernels/scores.h"
#include "kernels/simd_passes.h"
#include "kernels/thread_pool.h"

namespace thresher {
namespace {

// Waking a thread costs about as much as a pass over this many values.
constexpr uint64_t kValuesPerThread = uint64_t{1} << 17;
// A scattered read costs about as much as a pass over this many values.
constexpr uint64_t kScatteredCost = 16;

class CpuBackend final : public HostPicker {
 public:
  CpuBackend(const std::shared_ptr<void>& residual, uint64_t num_grains, uint32_t grain,
             int threads)
      : HostPicker(num_grains, grain),
        size_(num_grains * grain),
        residual_(static_cast<float*>(residual.get())),
        arrays_{residual},
        pool_(static_cast<size_t>(threads)),
        scans_(pool_.size(), CpuScan(passes_, grain)) {}

  absl::Status BeginScan(const ScanRule& rule) override {
    found() = {};
    for (CpuScan& scan : scans_) scan.Reset(rule, residual_);
    return absl::OkStatus();
  }

  absl::Status Scan(const Gradient& part) override {
    uint64_t total = 0;
    for (const Piece& piece : part.pieces) total += GrainsOf(piece).size();
    // Shares are counted in grains given, since the pieces may lie anywhere in the vector.
    InParallel(total, grain(), [&](size_t thread, Range share) {
      uint64_t before = 0;
      for (const Piece& piece : part.pieces) {
        const Range grains = GrainsOf(piece);
        const Range mine = Intersect({before, before + grains.size()}, share);
        const uint64_t begin = grains.begin + (mine.begin - before);
        scans_[thread].Add(piece.Clip(ValuesOf({begin, begin + mine.size()})), part.scaling.in);
        before += grains.size();
      }
    });
    return absl::OkStatus();
  }

  absl::StatusOr<ScanResult> FinishScan() override { return CpuScan::Merge(scans_, found()); }

  absl::Status SumScores(const Gradient& gradient, std::span<Moments> out) override {
    struct Chunk {
      size_t piece;
      Range range;
      Moments moments;
    };
    std::vector<Chunk> chunks;
    for (size_t p = 0; p < gradient.pieces.size(); ++p) {
      out[p] = {};
      const Range range = gradient.pieces[p].idle ? Range{} : gradient.pieces[p].range;
      for (uint64_t begin = range.begin; begin < range.end; begin += kMomentChunk) {
        chunks.push_back({p, {begin, begin + kMomentChunk}, {}});
      }
    }
    InParallel(chunks.size(), kMomentChunk, [&](size_t, Range share) {
      for (Chunk& chunk : std::span(chunks).subspan(share.begin, share.size())) {
        chunk.moments = SumChunk(gradient.pieces[chunk.piece].Clip(chunk.range),
                                 gradient.bare ? nullptr : residual_, gradient.scaling.in);
      }
    });
    for (const Chunk& chunk : chunks) out[chunk.piece].Join(chunk.moments);
    return absl::OkStatus();
  }

  absl::Status Gather(const Gradient& gradient, const Selection& selection, WireType wire,
                      void* out) override {
    const RunReader runs(selection, grain());
    const uint64_t cost = kRunBatch * std::max<uint64_t>(1, kScatteredCost / runs.length());
    std::vector<absl::Status> outcomes(pool_.size());
    InParallel((runs.num_values() + kRunBatch - 1) / kRunBatch, cost, [&](size_t i, Range share) {
      const Range values = {share.begin * kRunBatch,
                            std::min(share.end * kRunBatch, runs.num_values())};
      outcomes[i] = SumOf(gradient, wire).Gather(selection, values, out);
    });
    for (const absl::Status& outcome : outcomes) THRESHER_RETURN_IF_ERROR(outcome);
    return absl::OkStatus();
  }

  absl::Status Commit(const Gradient& gradient, std::span<const Update> updates,
                      WireType wire) override {
    InParallel(size_, 1,
               [&](size_t, Range share) { SumOf(gradient, wire).Commit(updates, share); });
    return absl::OkStatus();
  }

  float* TakeResidual() override { return std::exchange(residual_, nullptr); }

  absl::StatusOr<void*> AddArray(ArrayType type) override {
    THRESHER_ASSIGN_OR_RETURN(auto array, MapZeros(size_ * SizeOf(type), "a replica"));
    return arrays_.emplace_back(std::move(array)).get();
  }

  absl::StatusOr<Survey> SweepWeights(Sweep sweep, std::span<const Piece> weights,
                                      const Sharing& sharing) override {
    std::vector<std::optional<Survey>> parts(pool_.size());
    InParallel((size_ + kSweepBlock - 1) / kSweepBlock, kSweepBlock, [&](size_t i, Range blocks) {
      parts[i] = SweepRange(sweep, sharing, weights,
                            {blocks.begin * kSweepBlock, blocks.end * kSweepBlock});
    });
    Survey whole(weights.size());
    for (const std::optional<Survey>& part : parts) {
      if (part) whole.Join(*part);
    }
    return whole;
  }

  absl::Status Share(std::span<const Piece> weights, const Sharing& sharing,
                     std::span<const Update> updates, WireType wire) override {
    InParallel(size_, 1, [&](size_t, Range share) {
      SumOf({weights, {}}, wire).Share(sharing, updates, share);
    });
    return absl::OkStatus();
  }

  absl::Status Scale(const Gradient& unsent, const Selection& selection, float factor) override {
    SumOf(unsent, {}).Scale(selection, factor);
    return absl::OkStatus();
  }

  absl::Status FillWithNan(const Gradient& gradient) override {
    InParallel(size_, 1, [&](size_t, Range share) {
      gradient.ForEachPart(share, [](const Piece& part) {
        Dispatch(part.dtype, [&]<typename G>(G) {
          std::fill_n(static_cast<G*>(part.data), part.range.size(), NotANumber<G>());
        });
      });
    });
    return absl::OkStatus();
  }

  float* residual() override { return residual_; }

  absl::Status Download(const void* from, std::span<std::byte> out) override {
    std::copy_n(static_cast<const std::byte*>(from), out.size(), out.begin());
    return absl::OkStatus();
  }

  absl::Status Upload(std::span<const std::byte> bytes, void* to) override {
    std::ranges::copy(bytes, static_cast<std::byte*>(to));
    return absl::OkStatus();
  }

 private:
  // Splits [0, count) among as many threads as the work is worth, at `cost` values an item.
  void InParallel(uint64_t count, uint64_t cost, absl::FunctionRef<void(size_t, Range)> task) {
    const size_t threads = std::clamp<size_t>(count * cost / kValuesPerThread, 1, pool_.size());
    pool_.Run(threads, [&](size_t thread) { task(thread, EvenPart(count, threads, thread)); });
  }

  CpuSum SumOf(const Gradient& gradient, WireType wire) const {
    return {passes_, gradient, residual_, grain(), wire};
  }

  const SimdPasses passes_ = SimdPasses::Best();
  const uint64_t size_;
  float* residual_;
  std::vector<std::shared_ptr<void>> arrays_;  // The residual is the first.
  ThreadPool pool_;
  std::vector<CpuScan> scans_;  // One for each thread.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(uint64_t num_grains, uint32_t grain,
                                                        int threads) {
  THRESHER_ASSIGN_OR_RETURN(const auto residual,
                            MapZeros(num_grains * grain * sizeof(float), "the residual"));
  return std::make_unique<CpuBackend>(residual, num_grains, grain, threads);
}

}  // namespace thresher
