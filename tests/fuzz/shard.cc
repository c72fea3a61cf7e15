// Real workers and shards, whose messages are altered on the way in both directions. Neither side
// may crash or pass on Inf or NaN, and the shards must let go of everything in the end.
#include "tests/fuzz/input.h"
#include "tests/support/methods.h"
#include "tests/support/network.h"

namespace thresher::test {
namespace {

void Edit(Input& input, std::vector<uint8_t>& bytes) {
  const size_t at = input.Below(bytes.size() + 1);
  const uint32_t kind = input.Below(3);
  const std::span<const uint8_t> added = input.Bytes(input.Below(12));
  // A field at the end of a protobuf message overrides the same field before it.
  const size_t from = kind == 0 ? bytes.size() : at;
  bytes.resize(std::max(kind == 1 ? from : bytes.size(), from + added.size()));
  std::ranges::copy(added, bytes.data() + from);
}

void Alter(Input& input, Message& message) {
  const bool in_header = input.Below(2) == 0;
  const Payload old = in_header ? Serialise(message.header) : message.payload;
  std::vector<uint8_t> bytes(old.bytes().begin(), old.bytes().end());
  Edit(input, bytes);
  if (!in_header) return message.SetPayload(Payload(std::move(bytes)));
  if (wire::Header header; Parse(Payload(std::move(bytes)), header)) message.header = header;
}

// Finishes what steps can be finished, and starts the next.
void KeepStepping(Network& network, Vectors& gradients) {
  for (size_t rank = 0; rank < network.num_workers(); ++rank) {
    Worker& worker = network.worker(rank);
    if (worker.waiting() || worker.ended()) continue;
    if (!gradients[rank].empty()) {
      const absl::StatusOr<StepStats> stats = worker.Finish();
      if (!stats.ok()) continue;
      Require(stats->skipped || std::ranges::all_of(gradients[rank], IsFinite));
    }
    gradients[rank] = Noise(worker.config().shape.vector_size(), rank + worker.round());
    Require(network.Push(rank, gradients[rank]).ok());
    worker.Start(network.now()).IgnoreError();
  }
}

void Fuzz(Input input) {
  static const std::vector<Variant> kVariants = AllVariants();
  ClientOptions options;
  options.world_size = 1 + static_cast<int>(input.Below(4));
  options.density = 0.25;
  options.heartbeat_timeout = absl::Seconds(1);
  kVariants[input.Below(kVariants.size())].Configure(options);
  Vectors gradients(static_cast<size_t>(options.world_size));
  const uint32_t shards = 1 + input.Below(2);
  Network network(options, shards, {{"v", 1 + input.Below(40)}}, 1, /*chunk_bytes=*/12);
  // Most altered messages end the job, so it first runs undisturbed for a while.
  for (uint32_t calm = input.Below(64), events = 0; events < 150 && (calm > 0 || !input.empty());
       ++events) {
    KeepStepping(network, gradients);
    const std::vector<Path> paths = network.Pending();
    const uint32_t action = calm > 0 ? (--calm, 0) : input.Below(8);
    if (paths.empty() || action == 7) {
      network.Tick();
      continue;
    }
    const Path path = paths[action == 0 ? 0 : input.Below(paths.size())];
    if (action == 2 || action == 3) Alter(input, network.Next(path));
    network.Deliver(path, /*repeat=*/action == 4);
    if (action == 5) network.Disconnect(path.shard, path.rank);
    if (action == 6) {
      network.StopShard(path.shard);
      network.StartShard(path.shard);
    }
  }
  for (size_t rank = 0; rank < gradients.size(); ++rank) {
    network.KillWorker(rank, /*frozen=*/true);
    for (uint32_t shard = 0; shard < shards; ++shard) network.Disconnect(shard, rank, true);
  }
  for (uint32_t shard = 0; shard < shards; ++shard) {
    for (int tick = 0; network.shard(shard)->buffered_bytes() > 0; ++tick) {
      Require(tick < 42);
      network.Tick();
    }
  }
}

}  // namespace
}  // namespace thresher::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  thresher::test::Fuzz({data, size});
  return 0;
}
