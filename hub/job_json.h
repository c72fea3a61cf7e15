// A job's status as `thresher status --json` and the hub's page have it.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "proto/wire.pb.h"

namespace thresher {

nlohmann::ordered_json ToJson(const wire::ShardStatus::Job& job);
// A number that is not finite becomes null.
nlohmann::ordered_json ToJson(const google::protobuf::RepeatedPtrField<wire::Logged>& logged);

// "waiting", "running", "stopped" or "finished".
const char* StateOf(const wire::ShardStatus::Job& job);
// By their causes' names.
std::map<std::string, uint64_t> DropsOf(const wire::MembershipStatus& membership);

}  // namespace thresher
