// A training program around one ReplicaMachine, on the simulated network.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tests/support/network.h"
#include "worker/replica/holding.h"
#include "worker/replica/machine.h"

namespace thresher::test {

inline constexpr float kFlipped = 1e30F;

// All that a worker needs to resume.
struct ProgramCheckpoint {
  ReplicaState replica;
  std::vector<float> weights;
  uint64_t schedule = 0;
};

struct Script {
  ReplicaOptions options;
  uint64_t incarnation = 0;
  // Its first weight, which no step changes. It shows whose weights a job has begun with.
  float origin = 0;
  uint64_t data_seed = 0;
  uint64_t steps = 0;
  uint64_t sync_at = 0;  // 0 for never.
  uint64_t edit_at = 0;  // Likewise: the step in which it adds to some weights.
  uint64_t flip_at = 0;  // And the one in which a weight becomes kFlipped.
  bool draws_rows = false;
  MergeRule merge = MergeRule::kMean;
  std::optional<ProgramCheckpoint> checkpoint = std::nullopt;
};

// It enters the job, loads its checkpoint, trains, finishes and closes. It does for the machine
// what worker/io does, but only when it is told to go on.
class ReplicaProgram {
 public:
  enum class Stage : uint8_t {
    kEntering,
    kLoading,
    kSettling,
    kComputing,
    kBeforeStep,
    kAfterStep,
    kBeginSync,
    kAveraging,
    kEndSync,
    kClosing,
    kOver,
  };

  ReplicaProgram(Network& network, Script script);

  size_t number() const { return number_; }  // In the network.
  const Script& script() const { return script_; }
  Stage stage() const { return stage_; }
  ReplicaMachine& machine() { return *machine_; }
  Worker& worker() { return network_.worker(number_); }
  const std::vector<float>& weights() const { return weights_; }
  std::span<const float> shared_weights();
  // Stands for a model's buffers, which the program averages within a sync.
  float buffer() const { return buffer_; }
  // Stands for a scheduler, which counts the steps.
  uint64_t schedule() const { return schedule_; }
  uint64_t num_syncs() const { return num_syncs_; }
  // The job's rows that its steps have had, if the script draws any.
  const std::vector<Range>& rows() const { return rows_; }
  const absl::Status& failure() const { return failure_; }
  bool finished() const { return machine_->state() == ReplicaMachine::State::kFinished; }

  // Whether GoOn would do anything.
  bool CanGoOn();
  void GoOn();
  // What the background does at the worker's own pace, also while the program is busy.
  bool CanKeepPace();
  void KeepPace();
  // After a message or a tick.
  void Wake() { blocked_ = pacer_blocked_ = false; }

  ProgramCheckpoint Save();
  void Close();
  void Kill();

 private:
  void BeginNextCall();
  void Load(const ProgramCheckpoint& checkpoint);
  void BeginStepOrSync();
  void BeginSync();
  std::vector<float> Change() const;

  Network& network_;
  Script script_;
  std::vector<float> weights_;
  std::vector<float> gradient_;
  Buffer gradient_buffer_;
  GradientNotes notes_;
  float buffer_ = 0;
  uint64_t schedule_ = 0;
  uint64_t num_syncs_ = 0;
  std::vector<Range> rows_;
  size_t number_ = 0;
  std::unique_ptr<ReplicaMachine> machine_;
  std::optional<Holding> holding_;
  Stage stage_ = Stage::kEntering;
  bool synced_ = false;
  bool syncs_an_edit_ = false;
  bool blocked_ = false;
  bool pacer_blocked_ = false;
  absl::Status failure_;
};

}  // namespace thresher::test
