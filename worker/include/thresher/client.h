// The worker's side of thresher: averages this rank's gradient with those of the other ranks.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "thresher/buffer.h"
#include "thresher/errors.h"
#include "thresher/options.h"
#include "thresher/state.h"
#include "thresher/stats.h"

namespace thresher {

// In each step, push every tensor once, in any order, and then call Wait. The client borrows a
// buffer from its Push until Wait or CancelStep returns; leave it alone meanwhile.
//
// A step's buffers are all in host memory or all on one CUDA device, and the residual follows them
// there. On a device, the client reads a buffer after the work queued on its stream before Push,
// and work queued there after Wait sees the result. Other streams must wait for that stream.
//
// A call that is refused for its arguments or its timing changes nothing. If Wait fails in the
// exchange, the client is ended and later steps return the same error, since other ranks may
// already have committed the step. Its state can still be read. CauseOf says what failed and who.
//
// Not thread-safe, and of no use in a forked child.
class Client {
 public:
  // `tensors` are in vector order. Does not wait for the shards or for other ranks.
  static absl::StatusOr<Client> Create(const ClientOptions& options, std::vector<Tensor> tensors);

  Client(Client&& other) noexcept;
  Client& operator=(Client&& other) noexcept;
  // Leaves the job, once the other ranks have finished the last step too: until then a shard that
  // restarts needs this rank's part again. See ClientOptions::close_timeout.
  ~Client();

  // Hands over one tensor's gradient, by its name or its place in `tensors`, and scans it.
  absl::Status Push(const std::string& tensor, const Buffer& buffer);
  absl::Status Push(size_t tensor, const Buffer& buffer);
  // Hands over several tensors that lie end to end in `buffer`, in the order given.
  absl::Status Push(std::span<const size_t> tensors, const Buffer& buffer);

  // Hands over the whole gradient: a buffer for each tensor in order, or one for them all. It is
  // scanned later and in one go, which suits many small tensors and Start.
  absl::Status PushAll(std::span<const Buffer> buffers);

  // Whether the method reads the weights. If not, weights that are handed over are ignored.
  bool needs_weights() const;
  // Hands over weights as Push does gradients, at any time in each step. They are only read.
  absl::Status PushWeights(const std::string& tensor, const Buffer& buffer);
  absl::Status PushWeights(std::span<const size_t> tensors, const Buffer& buffer);

  // Says, before its Push, that this rank has no gradient for a tensor in this step. The rank then
  // sends none of it, and keeps its residual for it. If no rank has one, the result there is zero.
  absl::Status MarkUnused(size_t tensor);

  // Gives the L2 norm of this worker's whole gradient, as it is pushed, at any time in a step.
  // Clipping uses it in place of the client's own. If it is Inf or NaN, the step is skipped. With
  // several slices every step needs it, so that all of them clip alike and skip together.
  absl::Status SetGradientNorm(double norm);

  // Optional, after the pushes: begins the exchange, and returns at once. It goes on in a thread of
  // the client's own, also if shards restart, until Wait. The buffers stay borrowed, and keep the
  // gradient until Wait writes the result. Errors show in Wait, and `timeout` counts from there.
  //
  // Meanwhile Residual and SaveState count the started gradient as not yet sent, so a checkpoint
  // loses none of it. Closing sees the exchange through for the other ranks, and writes nothing.
  absl::Status Start();
  // PushAll and Start for a buffer that holds the whole vector.
  absl::Status Start(const Buffer& buffer);

  // Finishes the step. Each buffer then holds the mean over the ranks at the selected indices and
  // zero elsewhere; what was not sent is kept for later steps. If the exchange fails, the buffers
  // are as they were pushed.
  absl::StatusOr<StepStats> Wait();

  // Push and Wait for a buffer that holds the whole vector.
  absl::StatusOr<StepStats> AllReduce(const Buffer& buffer);
  // AllReduce that also pushes the whole vector's weights, and so works with every method.
  absl::StatusOr<StepStats> AllReduceWithWeights(const Buffer& buffer, const Buffer& weights);

  // Forgets what has been pushed since the last Wait. After Start, other ranks may be counting on
  // it, so this then ends the client.
  void CancelStep();

  // Says that this rank's program has failed. Ranks that still need it when it closes are given
  // this reason. A client that is destroyed by an exception says so by itself.
  void NoteFailure(const std::string& reason);

  // The calls below are for use between steps.

  // Says that gradients are `scale` times their true size from now on, as under a loss scaler.
  // Results keep that scale. The residual does not, so it stays right when the scale changes.
  absl::Status SetLossScale(double scale);

  // A copy of what this rank has not yet sent of `tensor`.
  absl::StatusOr<std::vector<float>> Residual(const std::string& tensor);

  // A copy of the state. LoadState takes one of the same rank, world size, method and tensors, or a
  // portable one of the same tensors.
  absl::StatusOr<ClientState> SaveState();
  absl::Status LoadState(const ClientState& state);
  // The state without its residuals, which Residual gives one at a time.
  absl::StatusOr<ClientState> SaveProgress();

  // Leaves the job, as destruction does. The state can still be saved.
  void Close();

  const std::vector<Tensor>& tensors() const;
  // As given, or as `compression` has picked them.
  double density() const;
  int grain() const;
  WireType wire() const;

 private:
  class Impl;
  // Leaves alone, in a forked child, what belongs to the parent.
  struct Deleter {
    void operator()(Impl* impl) const;
  };
  explicit Client(std::unique_ptr<Impl, Deleter> impl);

  std::unique_ptr<Impl, Deleter> impl_;
};

}  // namespace thresher
