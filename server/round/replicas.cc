#include "server/round/replicas.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <optional>
#include <vector>

#include "common/faults.h"
#include "common/job/limits.h"
#include "common/job/outliers.h"
#include "common/status.h"
#include "common/values.h"
#include "server/round/senders.h"

namespace thresher {
namespace {

std::string Describe(const wire::Collective& collective) {
  switch (collective.purpose()) {
    case wire::Collective::PURPOSE_COMPARE: return "comparing weights";
    case wire::Collective::PURPOSE_COPY:
      return absl::StrFormat("copying %d bytes from rank %d", collective.size_bytes(),
                             collective.source());
    case wire::Collective::PURPOSE_MEAN:
      return absl::StrFormat("averaging %d bytes of type %d", collective.size_bytes(),
                             collective.dtype());
    default: return "";
  }
}

const wire::ReplicaStatus* StatusOf(const Message& part) {
  const wire::Header& header = part.header;
  if (header.collective().has_replica_status()) return &header.collective().replica_status();
  return header.values().has_replica_status() ? &header.values().replica_status() : nullptr;
}

void KeepCommonBits(const std::string& others, std::string& bits) {
  bits.resize(std::min(bits.size(), others.size()));
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = static_cast<char>(bits[i] & others[i]);
}

// `camps` has the ranks with each fingerprint, ascending.
void NameStrays(const std::map<uint64_t, std::vector<uint32_t>>& camps, wire::ReplicaStatus& all) {
  if (camps.size() == 1 && all.has_suspicion()) all.set_fingerprint(camps.begin()->first);
  if (camps.size() < 2) return;
  const auto largest = std::ranges::max_element(camps, {}, [](const auto& camp) {
    return std::pair(camp.second.size(), -int64_t{camp.second[0]});
  });
  std::vector<uint32_t> strays;
  for (const auto& [fingerprint, ranks] : camps) {
    if (fingerprint != largest->first) strays.insert(strays.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(strays);
  all.set_typical(largest->second[0]);
  all.set_num_strays(static_cast<uint32_t>(strays.size()));
  strays.resize(std::min<size_t>(strays.size(), kMaxListedRanks));
  all.mutable_strays()->Add(strays.begin(), strays.end());
}

// It sums in double, so values that are equal keep their bits, and a bound that all keep holds for
// the mean too.
template <typename Value>
Message ExactMean(std::span<const Payload> payloads, std::span<const double> weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  constexpr size_t kBatch = 2048;
  const size_t count = payloads[0].size() / sizeof(Value);
  std::vector<uint8_t> bytes(payloads[0].size());
  auto* const means = reinterpret_cast<Value*>(bytes.data());
  for (size_t begin = 0; begin < count; begin += kBatch) {
    const size_t size = std::min(kBatch, count - begin);
    std::array<double, kBatch> sums;
    sums.fill(-0.0);
    for (size_t rank = 0; const Payload& payload : payloads) {
      const double weight = weights[rank++];
      const Value* const values = reinterpret_cast<const Value*>(payload.bytes().data()) + begin;
      for (size_t i = 0; i < size; ++i) sums[i] += weight * ToFloat(values[i]);
    }
    for (size_t i = 0; i < size; ++i) {
      means[begin + i] = RoundTo<Value>(static_cast<float>(sums[i] / total));
    }
  }
  Message result;
  result.SetPayload(Payload(std::move(bytes)));
  return result;
}

// The first note, with the mean of the values of all that are on its topic.
void JoinNotes(std::span<const Message> parts, wire::ReplicaStatus& all) {
  std::vector<double> sums;
  int count = 0;
  for (const Message& part : parts) {
    const wire::ReplicaStatus& own = *StatusOf(part);
    const wire::Note& note = own.note();
    if (!own.has_note() || part.header.idle() || note.ByteSizeLong() > kMaxNoteBytes + 64) continue;
    if (IsOutlier(own, all)) continue;
    if (count == 0) {
      *all.mutable_note() = note;
      sums.resize(static_cast<size_t>(note.values_size()));
    }
    if (note.topic() != all.note().topic() || note.values_size() != std::ssize(sums)) continue;
    std::ranges::transform(sums, note.values(), sums.begin(), std::plus<>());
    ++count;
  }
  for (int i = 0; const double sum : sums) {
    all.mutable_note()->set_values(i++, static_cast<float>(sum / count));
  }
}

void NameTwins(std::span<const Message> parts, wire::ReplicaStatus& all) {
  std::map<uint64_t, uint32_t> first_with;
  for (uint32_t rank = 0; rank < parts.size(); ++rank) {
    const wire::ReplicaStatus& own = *StatusOf(parts[rank]);
    for (const uint64_t hash : {own.change_hash(), own.batch_hash()}) {
      const uint32_t first = hash == 0 ? rank : first_with.emplace(hash, rank).first->second;
      if (first == rank) continue;
      all.add_twins(first);
      return all.add_twins(rank);
    }
  }
}

void JoinSyncs(std::span<const Message> parts, wire::ReplicaStatus& all) {
  for (const Message& part : parts) {
    all.set_exchanges(std::max(all.exchanges(), StatusOf(part)->exchanges()));
  }
  all.set_stale(true);
  for (uint32_t rank = 0; rank < parts.size(); ++rank) {
    const wire::ReplicaStatus& own = *StatusOf(parts[rank]);
    all.set_merge(std::max(all.merge(), own.merge()));
    all.set_sparse_rounds(std::max(all.sparse_rounds(), own.sparse_rounds()));
    all.set_trains_on(all.trains_on() || own.trains_on());
    all.set_asks_to_stop(all.asks_to_stop() || own.asks_to_stop());
    const bool stale = own.stale() || own.exchanges() < all.exchanges();
    all.set_num_stale(all.num_stale() + (stale ? 1 : 0));
    if (stale || !all.stale()) continue;
    all.set_stale(false);
    all.set_first(rank);
  }
}

// Workers that have never moved, or hold Inf or NaN, do not show how large a healthy change is.
void JoinChanges(std::span<const Message> parts, wire::ReplicaStatus& all) {
  std::vector<float> usual;
  std::optional<bool> all_jumped;
  for (const Message& part : parts) {
    const wire::ReplicaStatus& own = *StatusOf(part);
    const float most = std::max(own.usual_change(), own.change());
    // At their own pace, some may have taken their last step early in a warm-up.
    const bool is_recent = !own.has_suspicion() || 2 * own.suspicion().until() >= all.steps();
    if (most > 0 && IsFinite(most) && is_recent) usual.push_back(most);
    if (own.has_suspicion() && own.steps() == all.steps() && IsFinite(own.usual_change())) {
      wire::Suspicion& joint = *all.mutable_suspicion();
      joint.set_latest_usual(std::max(joint.latest_usual(), own.usual_change()));
    }
    if (!own.waiting() && !part.header.idle())
      all_jumped = all_jumped.value_or(true) && own.jumped();
  }
  // A sync that a worker is already waiting for will take the edit in.
  all.set_jumped(all_jumped.value_or(false) && !all.trains_on());
  if (usual.empty()) return;
  const auto median = usual.begin() + (std::ssize(usual) - 1) / 2;
  std::ranges::nth_element(usual, median);
  all.set_usual_change(*median);
}

}  // namespace

absl::StatusOr<Message> AnswerCollectives(std::span<const Message> collectives) {
  const wire::Collective& first = collectives[0].header.collective();
  const std::string purpose = Describe(first);
  const bool mean = first.purpose() == wire::Collective::PURPOSE_MEAN;
  const bool copy = first.purpose() == wire::Collective::PURPOSE_COPY;
  const auto dtype = static_cast<DType>(first.dtype());
  if (purpose.empty() || first.source() >= collectives.size() ||
      (mean && (first.dtype() > 2 || first.size_bytes() % SizeOf(dtype) != 0))) {
    return BlameSender(Invalid("rank 0 sent a collective that makes no sense"), 0);
  }
  std::vector<Payload> payloads;
  std::vector<double> samples;
  std::vector<double> speeds;
  for (uint32_t rank = 0; rank < collectives.size(); ++rank) {
    if (const std::string other = Describe(collectives[rank].header.collective());
        other != purpose) {
      return BlameRank(Precondition("rank 0 is %s while rank %d is %s", purpose, rank, other),
                       Cause::kMismatch, rank);
    }
    const bool gives =
        mean ? !collectives[rank].header.collective().abstains() : copy && rank == first.source();
    const uint64_t due = gives ? first.size_bytes() : 0;
    if (const size_t size = collectives[rank].payload.size(); size != due) {
      return BlameSender(Invalid("rank %d sent %d bytes, where %d are due", rank, size, due), rank);
    }
    if (!gives) continue;
    payloads.push_back(collectives[rank].payload);
    const wire::Collective& own = collectives[rank].header.collective();
    samples.push_back(own.samples());
    speeds.push_back(own.skipped() > 0 && own.skipped() < 1 ? 1 - own.skipped() : 1);
  }
  if (mean && payloads.empty()) return BlameSender(Invalid("no rank sent values to average"), 0);
  if (mean) {
    std::vector<double> weights = RelativeSamples(std::move(samples));
    std::ranges::transform(weights, speeds, weights.begin(), std::multiplies<>());
    return Dispatch(dtype, [&]<typename T>(T) { return ExactMean<T>(payloads, weights); });
  }
  Message result;
  if (copy) result.SetPayload(payloads[0]);
  return result;
}

std::optional<wire::ReplicaStatus> JoinStatuses(std::span<const Message> parts) {
  if (!std::ranges::all_of(parts, StatusOf)) return std::nullopt;
  wire::ReplicaStatus all;
  all.set_waiting(true);
  bool has_settings = false;
  std::map<uint64_t, std::vector<uint32_t>> camps;
  for (uint32_t rank = 0; rank < parts.size(); ++rank) {
    const wire::ReplicaStatus& own = *StatusOf(parts[rank]);
    if (own.fingerprint_if_any_case() == wire::ReplicaStatus::kFingerprint) {
      camps[own.fingerprint()].push_back(rank);
    }
    all.set_steps(std::max(all.steps(), own.steps()));
    all.set_rows_dealt(std::max(all.rows_dealt(), own.rows_dealt()));
    if (own.has_suspicion()) all.mutable_suspicion();
    if (own.waiting()) continue;
    const bool idle = parts[rank].header.idle();
    // An idle rank's settings may be from long ago.
    if (all.waiting() || (!idle && !has_settings)) {
      all.set_waiting(false);
      all.set_settings(own.settings().substr(0, kMaxSettingsBytes));
      all.set_unused(own.unused().substr(0, kMaxTensors / 8));
      has_settings = !idle;
    }
    if (idle) continue;
    KeepCommonBits(own.unused(), *all.mutable_unused());
  }
  NameStrays(camps, all);
  NameTwins(parts, all);
  JoinSyncs(parts, all);
  JoinChanges(parts, all);
  JoinNotes(parts, all);
  return all;
}

Judgement JudgeChanges(std::span<const Message> parts, const wire::ReplicaStatus& all) {
  // At their own pace, workers hold back a change that has jumped.
  const bool held_back = all.has_suspicion();
  Judgement judgement = {all.jumped() && !held_back, {}};
  for (uint32_t rank = 0; rank < parts.size(); ++rank) {
    const wire::ReplicaStatus& own = parts[rank].header.values().replica_status();
    const bool finite = IsFinite(own.change());
    if (finite && !IsOutlier(own, all)) continue;
    if (held_back && own.jumped() && !all.suspicion().refuted()) continue;
    judgement.skips |= finite && !parts[rank].header.idle();
    // One that has come early to a sync may have made an edit that the others have yet to make.
    if (!own.waiting() || all.waiting()) judgement.broken.push_back(rank);
  }
  return judgement;
}

}  // namespace thresher
