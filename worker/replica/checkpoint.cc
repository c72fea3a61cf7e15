#include "worker/replica/checkpoint.h"

#include "common/status.h"
#include "worker/replica/options.h"
#include "worker/state/saved_selection.h"

namespace thresher {
namespace {

Send SendOf(const Config& config) {
  return config.spec.replication().sends_gradients() ? Send::kGradients : Send::kUpdates;
}

}  // namespace

ReplicaState PortableProgress(const ReplicaState& state) {
  return {.send = state.send,
          .step = state.step,
          .exchange = WithoutOwner(state.exchange),
          .tensors = {},
          .job = state.job,
          .job_id = state.job_id,
          .rows_dealt = state.rows_dealt};
}

ReplicaState Checkpoint::Save() const {
  ReplicaState state;
  state.send = SendOf(config);
  state.exchange = carried.SaveProgress();
  // At the workers' own pace, the plan may be from a later round than the arrays.
  if (config.shape.own_pace()) {
    state.exchange = WithoutOwner(std::move(state.exchange));
    state.exchange.method.clear();
  }
  state.advance_rate = weights.sharing().advance_rate;
  if (!state.portable()) {
    state.selection = SaveSelection(carried.progress().selection, config.shape);
    state.share = carried.progress().share;
  }
  return state;
}

absl::Status Checkpoint::Check(const ReplicaState& state, const absl::Status& values) const {
  if (state.send != SendOf(config)) {
    return Invalid("it sends %s and this replica sends %s", NameOf(state.send),
                   NameOf(SendOf(config)));
  }
  if (state.due != 0 && state.due < state.step) {
    return Invalid("its exchange was due at step %d, and it is at %d", state.due, state.step);
  }
  for (const float change : {state.changes.usual, state.changes.unjudged}) {
    if (!(change >= 0 && IsFinite(change))) return Invalid("it has a change of %g", change);
  }
  if (!(state.advance_rate >= 0 && state.advance_rate <= kMostAdvanceRate)) {
    return Invalid("it has an advance_rate of %g", state.advance_rate);
  }
  if (!(state.share >= 0 && state.share <= 1)) return Invalid("it has a share of %g", state.share);
  THRESHER_RETURN_IF_ERROR(LoadSelection(state.selection, config.shape).status());
  return carried.Check(state.exchange, [&] { return values; });
}

absl::Status Checkpoint::Load(const ReplicaState& state) const {
  weights.NoteLoaded();
  weights.SetAdvanceRate(state.advance_rate);
  carried.LoadProgress(state.exchange);
  carried.progress().share = state.share;
  THRESHER_ASSIGN_OR_RETURN(carried.progress().selection,
                            LoadSelection(state.selection, config.shape));
  return absl::OkStatus();
}

}  // namespace thresher
