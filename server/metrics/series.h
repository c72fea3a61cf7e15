// Series that share some labels and a lifetime.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "server/metrics/families.h"

namespace thresher {

// They are made on first use, and removed with this object.
class Series {
 public:
  explicit Series(prometheus::Labels labels) : labels_(std::move(labels)) {}
  ~Series() {
    for (const auto& [key, entry] : entries_) entry.remove();
  }
  Series(const Series&) = delete;
  Series& operator=(const Series&) = delete;

  prometheus::Labels With(const std::string& name, const std::string& value) const {
    prometheus::Labels labels = labels_;
    labels[name] = value;
    return labels;
  }
  prometheus::Labels With(const std::string& name, uint64_t value) const {
    return With(name, std::to_string(value));
  }

  // This object's series in `family`. If the family has one more label, give its `value` as a
  // string literal: it is looked up by its address.
  template <typename Metric>
  Metric& In(prometheus::Family<Metric>& family, const char* value = nullptr,
             const char* label = "phase") {
    Entry& entry = entries_[{&family, value}];
    if (entry.metric == nullptr) {
      prometheus::Labels labels = labels_;
      if (value != nullptr) labels[label] = value;
      Metric* metric = nullptr;
      if constexpr (std::is_same_v<Metric, prometheus::Histogram>) {
        metric = &family.Add(labels, RoundBuckets());
      } else {
        metric = &family.Add(labels);
      }
      entry = {metric, [&family, metric] { family.Remove(metric); }};
    }
    return *static_cast<Metric*>(entry.metric);
  }

 private:
  struct Entry {
    void* metric = nullptr;
    std::function<void()> remove;
  };

  const prometheus::Labels labels_;
  std::map<std::pair<const void*, const void*>, Entry> entries_;
};

}  // namespace thresher
