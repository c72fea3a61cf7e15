#include "kernels/norms.h"

#include <cmath>

#include "common/status.h"

namespace thresher {
namespace {

absl::StatusOr<double> NormOfScores(Backend& backend, const Gradient& gradient) {
  std::vector<Moments> moments(gradient.pieces.size());
  THRESHER_RETURN_IF_ERROR(backend.SumScores(gradient, moments));
  Moments total;
  for (const Moments piece : moments) total.Join(piece);
  return std::sqrt(total.squares);
}

}  // namespace

absl::StatusOr<double> GradientNorm(Backend& backend, const Gradient& gradient) {
  return NormOfScores(backend, {gradient.pieces, gradient.scaling, /*bare=*/true});
}

absl::StatusOr<double> ResidualNorm(Backend& backend, const Gradient& gradient) {
  std::vector<Piece> pieces(gradient.pieces.begin(), gradient.pieces.end());
  for (Piece& piece : pieces) piece.idle = false;
  // A replica that has taken the residual gives its unsent change as the gradient.
  return NormOfScores(backend, {pieces, {.in = backend.residual() != nullptr ? 0.0F : 1.0F}});
}

}  // namespace thresher
