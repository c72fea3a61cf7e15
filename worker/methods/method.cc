#include "worker/methods/method.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace thresher {
namespace {

struct Entry {
  const Method* method;
  // The values that each option may take. The first is the default.
  std::map<std::string, std::vector<std::string>> options;
};

std::map<std::string, Entry> Methods() {
  return {
      {"trim", {&TrimMethod(), {}}},
      {"exdyna", {&ExDynaMethod(), {{"balance", {"neighbour", "prefix"}}}}},
      {"micro", {&MicroMethod(), {}}},
      {"dense", {nullptr, {}}},
  };
}

template <typename Map>
std::string Keys(const Map& map) {
  if (map.empty()) return "none";
  return absl::StrJoin(map, ", ", [](std::string* out, const auto& item) { *out += item.first; });
}

}  // namespace

absl::StatusOr<const Method*> ChooseMethod(const std::string& name,
                                           const std::map<std::string, std::string>& options,
                                           wire::JobSpec& spec) {
  const std::map<std::string, Entry> methods = Methods();
  const auto found = methods.find(name);
  if (found == methods.end()) {
    return Invalid("method is %s; expected one of %s", Quote(name), Keys(methods));
  }
  const Entry& entry = found->second;
  auto& recorded = *spec.mutable_method_options();
  for (const auto& [option, choices] : entry.options) recorded[option] = choices[0];
  for (const auto& [option, value] : options) {
    const auto choices = entry.options.find(option);
    if (choices == entry.options.end()) {
      return Invalid("method_options has %s, but the options of %s are: %s", Quote(option), name,
                     Keys(entry.options));
    }
    if (std::ranges::count(choices->second, value) == 0) {
      return Invalid("method_options: %s is %s; expected %s", option, Quote(value),
                     absl::StrJoin(choices->second, " or "));
    }
    recorded[option] = value;
  }
  spec.set_method(name);
  if (entry.method == nullptr) spec.set_density(1);
  if (spec.density() == 1) return nullptr;
  spec.set_shuffle_owners(entry.method->shuffles_owners());
  return entry.method;
}

}  // namespace thresher
