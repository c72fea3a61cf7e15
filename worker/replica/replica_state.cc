// ReplicaState as a file, and merged with others. docs/internals/files.md gives the layout.
#include "thresher/replica_state.h"

#include "common/faults.h"
#include "common/status.h"
#include "worker/replica/checkpoint.h"
#include "worker/replica/holding.h"
#include "worker/state/array_file.h"

namespace thresher {
namespace {

using Arrays = ReplicaState::Arrays;

constexpr FileKind kKind = {{'T', 'H', 'R', 'R', 'E', 'P', 'L', 'I'}, 2, "replica's state"};

// Calls visit(array) for each of the tensor's that `present` has a bit for.
template <typename Tensor, typename Visitor>
void ForEachPresent(uint32_t present, Tensor& tensor, Visitor visit) {
  for (size_t i = 0; i < kReplicaArrays.size(); ++i) {
    if ((present >> i & 1) != 0) visit(tensor.*kReplicaArrays[i].second);
  }
}

// A client's state whose residual is all that the replica has not sent.
ClientState UnsentOf(const ReplicaState& state, const ReplicaState& furthest) {
  ClientState unsent = state.exchange;
  // A worker that lags by a step can lack the last result, and nothing says what that has taken.
  const bool behind = state.send == Send::kUpdates && unsent.step + 1 == furthest.exchange.step;
  if (behind) ++unsent.step;
  bool usable = !behind;
  for (const Arrays& tensor : state.tensors) {
    std::vector<float> values = tensor.residual;
    for (size_t i = 0; i < std::min({values.size(), tensor.weights.size(), tensor.base.size()});
         ++i) {
      usable &= IsFinite(tensor.weights[i] - tensor.base[i]);
      values[i] = AddFinite(values[i], tensor.weights[i] - tensor.base[i]);
    }
    unsent.residuals.push_back({tensor.name, std::move(values)});
  }
  // With Inf or NaN, the worker would have gone back to the shared weights.
  for (ClientState::Residual& residual : unsent.residuals) {
    if (!usable) std::ranges::fill(residual.values, 0);
  }
  return unsent;
}

}  // namespace

wire::ReplicaHeader HeaderOfProgress(const ReplicaState& state) {
  wire::ReplicaHeader header;
  *header.mutable_exchange() = HeaderOfProgress(state.exchange);
  header.set_sends_gradients(state.send == Send::kGradients);
  header.set_step(state.step);
  header.set_due(state.due);
  header.set_job(state.job);
  header.set_job_id(state.job_id);
  header.set_usual_change(state.changes.usual);
  header.set_unjudged_change(state.changes.unjudged);
  header.set_broken(state.changes.broken);
  header.set_edits(state.changes.edits);
  header.set_advance_rate(state.advance_rate);
  header.set_selection(state.selection);
  header.set_rows_dealt(state.rows_dealt);
  header.set_share(state.share);
  header.set_site_rank(static_cast<uint32_t>(state.site_rank));
  if (state.site_size != 1) header.set_site_size(static_cast<uint32_t>(state.site_size));
  return header;
}

ReplicaState ProgressIn(const wire::ReplicaHeader& header) {
  return {header.sends_gradients() ? Send::kGradients : Send::kUpdates,
          header.step(),
          header.due(),
          ProgressIn(header.exchange()),
          {},
          header.job(),
          header.job_id(),
          {header.usual_change(), header.unjudged_change(), header.broken(), header.edits()},
          header.advance_rate(),
          header.selection(),
          header.rows_dealt(),
          header.share(),
          static_cast<int>(header.site_rank()),
          static_cast<int>(std::max(1U, header.site_size()))};
}

absl::StatusOr<ReplicaState> ReplicaState::ReadFile(const std::string& path) {
  wire::ReplicaHeader header;
  const auto sizes = [&] {
    std::vector<uint64_t> all;
    const Arrays any;
    for (const wire::Tensor& tensor : header.exchange().tensors()) {
      ForEachPresent(header.arrays(), any, [&](auto&) { all.push_back(tensor.size()); });
    }
    return all;
  };
  THRESHER_ASSIGN_OR_RETURN(auto arrays, ReadArrayFile(path, kKind, header, sizes));
  ReplicaState state = ProgressIn(header);
  auto next = arrays.begin();
  for (const wire::Tensor& tensor : header.exchange().tensors()) {
    ForEachPresent(header.arrays(), state.tensors.emplace_back(Arrays{tensor.name()}),
                   [&](std::vector<float>& array) { array = std::move(*next++); });
  }
  return state;
}

absl::Status ReplicaState::WriteFile(const std::string& path) const {
  const absl::StatusOr<uint32_t> present = ArraysIn(*this);
  THRESHER_RETURN_IF_ERROR(WithContext(present.status(), "cannot write " + path));
  wire::ReplicaHeader header = HeaderOfProgress(*this);
  header.set_arrays(*present);
  std::vector<std::span<const float>> arrays;
  for (const Arrays& tensor : tensors) {
    wire::Tensor& entry = *header.mutable_exchange()->add_tensors();
    entry.set_name(tensor.name);
    entry.set_size(SizeOf(tensor));
    ForEachPresent(*present, tensor, [&](const auto& array) { arrays.emplace_back(array); });
  }
  return WriteArrayFile(path, kKind, header, arrays);
}

absl::StatusOr<ReplicaState> ReplicaState::Portable(std::span<const ReplicaState> states) {
  if (states.empty()) return ClientState::Portable({}).status();
  const ReplicaState& furthest =
      *std::ranges::max_element(states, {}, [](const ReplicaState& s) { return s.exchange.step; });
  std::vector<ClientState> unsent;
  for (const ReplicaState& state : states) unsent.push_back(UnsentOf(state, furthest));
  THRESHER_ASSIGN_OR_RETURN(ClientState mean, ClientState::Portable(unsent));
  ReplicaState merged = {furthest.send, 0, 0, {}, {}, furthest.job, furthest.job_id};
  merged.site_rank = furthest.site_rank;
  merged.site_size = furthest.site_size;
  for (const ReplicaState& state : states) {
    if (state.site_rank != merged.site_rank || state.site_size != merged.site_size) {
      return Invalid("cannot merge the states: they are of different ranks within their sites");
    }
    if (state.send != merged.send || (state.exchange.step == furthest.exchange.step &&
                                      !std::ranges::equal(state.tensors, furthest.tensors, {},
                                                          &Arrays::shared, &Arrays::shared))) {
      return Invalid("cannot merge the states: ranks %d and %d differ in their shared weights",
                     furthest.exchange.rank, state.exchange.rank);
    }
    merged.step = std::max(merged.step, state.step);
    merged.rows_dealt = std::max(merged.rows_dealt, state.rows_dealt);
  }
  for (size_t i = 0; const Arrays& tensor : furthest.tensors) {
    merged.tensors.push_back(
        {tensor.name, tensor.shared, tensor.momentum, std::move(mean.residuals[i++].values)});
  }
  mean.residuals.clear();
  merged.exchange = std::move(mean);
  return merged;
}

}  // namespace thresher
