// Fetches what takes more than one request.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "worker/elastic/fetcher.h"

namespace thresher {

// One item. Whoever gives the first part is asked for the rest.
class Download {
 public:
  explicit Download(wire::Fetch question, Payload note = {})
      : question_(std::move(question)), note_(std::move(note)) {}

  void Advance(Fetcher& fetcher);

  bool failed() const { return failed_; }
  // Whether the first part has come.
  bool started() const { return size_bytes_.has_value(); }
  bool whole() const { return size_bytes_ == bytes_.size(); }
  uint64_t size_bytes() const { return size_bytes_.value_or(0); }
  // As far as they have come.
  std::span<const uint8_t> bytes() const { return bytes_; }
  Payload Finish() && { return Payload(std::move(bytes_)); }

 private:
  void Take(const Request& part);

  wire::Fetch question_;
  Payload note_;
  std::deque<std::shared_ptr<const Request>> parts_;
  std::optional<uint64_t> size_bytes_;
  uint64_t asked_bytes_ = 0;
  std::vector<uint8_t> bytes_;
  bool failed_ = false;
};

}  // namespace thresher
