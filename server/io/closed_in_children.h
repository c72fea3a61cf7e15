// Keeps forked children, such as a DataLoader's workers, from holding a server's port.
#pragma once

namespace thresher {

// While this lives, each new child closes its copy of the descriptor.
class ClosedInChildren {
 public:
  explicit ClosedInChildren(int descriptor);
  ~ClosedInChildren();
  ClosedInChildren(const ClosedInChildren&) = delete;
  ClosedInChildren& operator=(const ClosedInChildren&) = delete;

 private:
  const int descriptor_;
};

}  // namespace thresher
