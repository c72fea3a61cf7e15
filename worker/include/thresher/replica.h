// One worker's copy of a model, kept close to the others' while its own optimizer trains it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "thresher/buffer.h"
#include "thresher/errors.h"
#include "thresher/replica_options.h"
#include "thresher/replica_state.h"
#include "thresher/stats.h"

namespace thresher {

// A tensor of trained weights.
struct Weights {
  std::string name;
  Buffer buffer;
  // In a site: which values the buffer has. Without that, the tensor is this rank's own, and is
  // shared only with the same rank of the other sites.
  std::optional<TensorPart> part = std::nullopt;
};

// What goes with a step's gradients.
struct GradientNotes {
  double loss_scale = 1;       // See Client::SetLossScale.
  std::optional<double> norm;  // See Client::SetGradientNorm.
  // Empty, or whether this worker lacks each tensor's gradient. Becomes whether all workers do.
  std::vector<bool> unused;
  // Up to 32 KiB, such as the learning rate. Becomes the first training rank's.
  std::string settings;
};

// What the workers' weights become in a sync. If they ask for different ones, the last here wins.
enum class MergeRule : uint8_t {
  kSparse,  // The shared weights after a few more exchanges. What is still unsent is dropped.
  kFirst,   // The first worker's own.
  kMean,    // The exact mean of their own.
};

struct SyncOptions {
  MergeRule merge = MergeRule::kMean;
  bool last = false;  // Whether this worker's training ends with it.
  // Makes stop_requested() true on the workers that are still training. After the sync, step() is
  // the most of any.
  bool asks_to_stop = false;
};

// Call AfterStep after each step of the optimizer, and Finish at the end.
// docs/internals/arithmetic.md gives the arithmetic.
//
// The weights are all in host memory or all on one CUDA device, and stay valid until Close. They
// are read and written only within calls, in the order of their buffers' streams.
//
// A call that is refused for its arguments or its timing changes nothing. After any other error the
// replica is ended, but can still show its shared weights and save its state.
//
// In a site, every rank makes each call that is not const. Only SetSamples, Log, Rebind and
// saving need no other rank. Gradients come in a buffer for each tensor, and a state has the rank's
// parts.
//
// Not thread-safe, and of no use in a forked child.
class Replica {
 public:
  // Waits for the other workers. If their weights differ, all get rank 0's.
  static absl::StatusOr<Replica> Create(const ReplicaOptions& options,
                                        const std::vector<Weights>& weights);

  Replica(Replica&& other) noexcept;
  Replica& operator=(Replica&& other) noexcept;
  ~Replica();

  enum class Outcome : uint8_t {
    kNothing,
    kStarted,  // An exchange has begun, and the weights are as they were.
    kMoved,    // The weights have moved, as they usually do when an exchange begins or ends.
    // They were broken, as by Inf or NaN, and are now the shared weights. The optimizer's state may
    // need mending too.
    kReverted,
    // Only without `syncs_edits`: all workers have edited their weights. Sync now.
    kEdited,
  };
  // Counts the step, applies the result that is due, and starts the next exchange.
  absl::StatusOr<Outcome> AfterStep();

  // At this worker's own pace: how many of the job's steps the last AfterStep has passed over,
  // beside the one that it has counted. Advance a schedule by as many.
  uint64_t skipped_steps() const;
  // Takes the learning rates of the next step, each as a share of its initial value. At its own
  // pace, it lowers them to those of the worker that has taken the most steps itself.
  void LimitRates(std::span<float> rates);
  // A number for `thresher status`, the hub's page and the metrics, which show the mean over the
  // workers and the last second. A job has up to 16 names. In a site, only the first rank's count.
  absl::Status Log(const std::string& name, double value);
  // See ReplicaOptions::samples.
  absl::Status SetSamples(double samples);

  // The job's rows, as numbers that count on through all epochs.
  struct Rows {
    uint64_t first = 0;
    uint64_t count = 0;
  };
  // Gives 1 to `count` rows that no worker has had, also before a checkpoint that was loaded. It
  // asks the lead shard for up to `most_ahead` more in advance, so that it seldom has to wait.
  absl::StatusOr<Rows> DrawRows(uint64_t count, uint64_t most_ahead);

  // Only with Send::kGradients, and then before every step: does what Client::AllReduce does, for a
  // buffer for each tensor or one for them all. If the step is skipped, leave the optimizer alone.
  absl::StatusOr<StepStats> BeforeStep(std::span<const Buffer> gradients,
                                       GradientNotes* notes = nullptr);

  // Every worker calls it, and all then hold the exact mean of their own weights. One that comes
  // early serves the others meanwhile, and is left out of the mean if they train on for long.
  absl::Status Sync();
  // Sync, and the end of training. Unless `exact`, it does MergeRule::kSparse.
  absl::Status Finish(bool exact = true);

  // Sync in two parts, between which Broadcast and Average serve for the rest of a model. Repeat
  // both until EndSync gives true: a worker may have died in between.
  absl::Status BeginSync(const SyncOptions& options);
  absl::StatusOr<bool> EndSync();
  // Whether this worker's weights were too old to count in the present or last sync.
  bool left_out() const;
  bool stop_requested() const;

  // Leaves the job, as destruction does. The state can still be saved.
  void Close();
  // See Client::NoteFailure.
  void NoteFailure(const std::string& reason);

  // Puts the shared weights in the buffers, to evaluate or save them, until the second call.
  // Meanwhile, the worker's own weights are kept in host memory. Needs no other worker.
  absl::Status ShowSharedWeights();
  absl::Status ShowOwnWeights();

  // For weights that have moved in memory, or to another stream: a buffer for each tensor.
  absl::Status Rebind(std::span<const Buffer> buffers);

  // ---- Before the first step, within a sync or after Finish, and on every worker alike.

  // Starts again from the weights as they are now, as Create does. Only before the first step.
  absl::Status Restart();
  // For the rest of a model, in host memory. Every worker gets the mean, or the bytes of the first
  // that was not left out.
  absl::Status Broadcast(std::span<std::byte> bytes);
  absl::Status Average(std::span<float> values);

  // ---- State. None of these waits for an exchange, unless LoadState finds one under way.

  // From this a worker of the same rank resumes bit for bit. All save at the same step().
  absl::StatusOr<ReplicaState> SaveState();
  // The shared weights and the step, from which any number of workers can resume. It lacks the
  // changes that have not been sent; ReplicaState::Portable keeps those.
  absl::StatusOr<ReplicaState> SavePortableState();
  // SaveState in parts, for a model that is too large to copy: the state with no values in its
  // arrays, and then each of those by its tensor's place. An array that the state lacks is empty.
  absl::StatusOr<ReplicaState> SaveProgress();
  absl::StatusOr<std::vector<float>> SaveArray(size_t tensor, ReplicaState::Array array);
  // With Send::kUpdates this also sets the weights. In a job that is not elastic, every rank loads
  // a state. The next step waits for the others, and those with an older one go on from the
  // furthest.
  absl::Status LoadState(const ReplicaState& state);

  // The optimizer's steps so far, across checkpoints. After Finish, the most of any worker.
  uint64_t step() const;
  // After Finish, and for a worker that has come after its job's end and has got the final weights.
  // It can take no more steps.
  bool finished() const;
  int workers() const;
  // A small number that no other worker has, to choose data by.
  int member() const;
  // Of the last exchange that has finished, if any has.
  const std::optional<StepStats>& stats() const;
  // Since Create, weights at the start included.
  uint64_t sent_bytes() const;
  uint64_t received_bytes() const;
  Pace pace() const;
  // Of an exchange: as given, or as `compression` has picked them. With kAutoCompression, the
  // density is the highest, and stats() has the present one.
  double density() const;
  int grain() const;
  WireType wire() const;

 private:
  class Impl;
  // Leaves alone, in a forked child, what belongs to the parent.
  struct Deleter {
    void operator()(Impl* impl) const;
  };
  explicit Replica(std::unique_ptr<Impl, Deleter> impl);
  absl::Status Sync(const SyncOptions& options);
  absl::Status BeforeStepOfSite(std::span<const Buffer> gradients, GradientNotes& notes);
  absl::StatusOr<ReplicaState> Save(bool portable, bool with_values);

  std::unique_ptr<Impl, Deleter> impl_;
};

}  // namespace thresher
