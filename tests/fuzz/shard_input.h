// The shard fuzzer's input: a job in four bytes, and then moves of two bytes each. Any bytes will
// do.
#pragma once

#include <array>
#include <vector>

#include "tests/fuzz/input.h"
#include "tests/support/methods.h"
#include "tests/support/moves.h"

namespace thresher::test {

// The scenarios' times are divided by this, which leaves a heartbeat timeout of four ticks.
inline constexpr int kHaste = 30;
inline constexpr uint64_t kFuzzChunkBytes = 12;
inline constexpr uint32_t kMaxFuzzWorkers = 4;
inline constexpr uint32_t kMaxFuzzValues = 40;

struct FuzzJob {
  static constexpr uint32_t kFirstElastic = 192;

  static FuzzJob Read(Input& input) {
    const uint32_t sizes = input.Below(256);
    return {.workers = 1 + sizes % kMaxFuzzWorkers,
            .shards = 1 + sizes / kMaxFuzzWorkers % 2,
            .elastic = sizes >= kFirstElastic,
            .variant = input.Below(Variants().size()),
            .values = 1 + input.Below(kMaxFuzzValues),
            .narrow = input.Below(2) == 1};
  }
  void Write(std::vector<uint8_t>& bytes) const {
    for (const uint32_t byte :
         {workers - 1 + kMaxFuzzWorkers * (shards - 1) + (elastic ? kFirstElastic : 0), variant,
          values - 1, narrow ? 1U : 0U}) {
      bytes.push_back(static_cast<uint8_t>(byte));
    }
  }

  static const std::vector<Variant>& Variants() {
    static const std::vector<Variant> kVariants = AllVariants();
    return kVariants;
  }

  ClientOptions Options() const {
    ClientOptions options;
    options.world_size = static_cast<int>(workers);
    options.density = narrow ? 0.25 : 0.5;
    options.wire = narrow ? WireType::kBFloat16 : WireType::kFloat32;
    options.heartbeat_timeout = *options.heartbeat_timeout / kHaste;
    options.close_timeout /= kHaste;
    options.elastic = elastic;
    if (elastic) options.job = "fuzz";
    if (!elastic) Variants()[variant].Configure(options);
    return options;
  }

  uint32_t workers = 1;
  uint32_t shards = 1;
  bool elastic = false;
  uint32_t variant = 0;
  uint32_t values = 1;
  bool narrow = false;  // Otherwise the density and the wire type are those of the scenarios.
};

struct FuzzMove {
  // Numbers beyond the verbs deliver a message too, and the last few alter it first.
  static constexpr uint32_t kNumCodes = 24;
  static constexpr uint32_t kFirstAltering = 16;

  static FuzzMove Read(Input& input, const FuzzJob& job) {
    const uint32_t code = input.Below(kNumCodes);
    const uint32_t where = input.Below(256);
    return {{code <= Move::kStartShard ? static_cast<Move::Verb>(code) : Move::kDeliver,
             {.shard = where / 2 % 2 % job.shards,
              .rank = where / 4 % job.workers,
              .up = where % 2 == 0}},
            code >= kFirstAltering};
  }
  static void Write(Move move, std::vector<uint8_t>& bytes) {
    const auto [shard, rank, up] = move.path;
    bytes.push_back(move.verb);
    bytes.push_back(static_cast<uint8_t>(4 * rank + 2 * size_t{shard} + (up ? 0 : 1)));
  }

  Move move;
  bool altered = false;  // The bytes that follow say how.
};

}  // namespace thresher::test
