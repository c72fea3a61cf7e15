// One rank's share of a site's vector, on a back end of its own.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "worker/site/passes.h"
#include "worker/site/segments.h"

namespace thresher {

// It answers SiteBackend's requests, by turning the job's indices and addresses into its own.
class SitePart {
 public:
  // For a back end that holds those segments. It has at least one grain.
  static uint64_t CountGrains(std::span<const Segment> segments, uint32_t grain);

  // `segments` are this rank's.
  SitePart(std::unique_ptr<Backend> backend, std::vector<Segment> segments);

  Backend& backend() { return *backend_; }
  // A buffer for each of this rank's tensors, valid for as long as passes use that region.
  void Bind(SiteAddress::Region region, std::span<const Buffer> buffers);
  // `sharing`, with the addresses of this rank's arrays.
  Sharing Localize(Sharing sharing) const;
  // Whether Backend::Scale has yet to be undone, so that the unsent change must not be saved.
  bool is_scaled() const { return exponent_ != 0; }

  absl::StatusOr<Packet> Answer(Packet& request);

 private:
  // This rank's parts of a gradient's pieces.
  struct LocalGradient {
    Gradient view() const { return {pieces, scaling, bare}; }

    std::vector<Piece> pieces;
    std::vector<size_t> sources;  // For each: which of the job's pieces it is from.
    size_t num_sources = 0;
    Scaling scaling;
    bool bare = false;
  };

  absl::StatusOr<Packet> Run(Pass pass, Packet& request);
  absl::StatusOr<Packet> Scan(Packet& request);
  absl::StatusOr<Packet> SumScores(Packet& request);
  absl::StatusOr<Packet> Gather(Packet& request);
  absl::Status Apply(Pass pass, Packet& request);
  absl::Status Scale(Packet& request);
  absl::StatusOr<Packet> SweepWeights(Packet& request);
  absl::StatusOr<Packet> Copy(Pass pass, Packet& request);

  absl::StatusOr<LocalGradient> TakeGradient(Packet& request);
  // This rank's selected grains. Calls visit(values, position) as ForEachSelected does.
  template <typename Visitor>
  absl::StatusOr<Selection> Localize(const Selection& selection, Visitor visit) const;
  // The address of a segment's first value in that region, or null for none.
  std::byte* AddressOf(uint8_t region, const Segment& segment);
  // This rank's first grain that is not before that one of the job's.
  uint64_t LocalGrain(uint64_t index) const;

  const std::unique_ptr<Backend> backend_;
  const std::vector<Segment> segments_;
  std::array<std::vector<Buffer>, SiteAddress::kResidual> buffers_;  // By region.
  std::vector<VectorArray> arrays_;                                  // The residual is the first.
  // A pass borrows a region's buffers when it first takes an address there.
  std::array<bool, SiteAddress::kResidual> borrowed_ = {};
  absl::Status borrowing_;
  int exponent_ = 0;
};

}  // namespace thresher
