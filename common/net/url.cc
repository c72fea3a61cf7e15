#include "common/net/url.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/hash.h"
#include "common/net/endpoint.h"
#include "common/net/key_text.h"
#include "common/status.h"
#include "common/text.h"

namespace thresher {
namespace {

// KEYS is Base64 for URLs. Its bytes are this version, the client's secret key, the shards' public
// key or one for each, and a checksum of all those.
constexpr char kVersion = 1;
constexpr size_t kChecksumBytes = 4;

std::string ChecksumOf(const std::string& bytes) {
  std::string checksum;
  for (uint64_t hash = HashText(bytes); checksum.size() < kChecksumBytes; hash >>= 8) {
    checksum += static_cast<char>(hash & 0xff);
  }
  return checksum;
}

// No part of a URL has any of these, so they can only have come with the pasting.
std::string WithoutWrapping(absl::string_view pasted) {
  const std::string visible = ReplaceInvisible(pasted, [](absl::string_view) { return ""; });
  std::string text = absl::StrReplaceAll(visible, {{"“", ""}, {"”", ""}, {"‘", ""}, {"’", ""}});
  std::erase_if(text, [](char c) { return absl::StrContains(" \"'`<>\\", c); });
  return text;
}

}  // namespace

absl::StatusOr<Access> Access::FromUrl(absl::string_view url) {
  const std::string text = WithoutWrapping(url);
  absl::string_view rest = absl::StripPrefix(absl::StripPrefix(text, "export"), "THRESHER_URL=");
  if (!absl::StartsWithIgnoreCase(rest, kUrlScheme)) {
    return Invalid("url does not begin with %s; expected the one that `thresher up` prints",
                   kUrlScheme);
  }
  rest.remove_prefix(kUrlScheme.size());
  const size_t at = rest.find('@');
  std::string bytes;
  if (at == absl::string_view::npos || !absl::WebSafeBase64Unescape(rest.substr(0, at), &bytes) ||
      bytes.size() < 2 * kKeyBytes || bytes.size() % kKeyBytes != 1 + kChecksumBytes ||
      !absl::EndsWith(bytes, ChecksumOf(bytes.substr(0, bytes.size() - kChecksumBytes)))) {
    return Invalid("url is cut short or mistyped; copy it again, whole");
  }
  if (bytes[0] != kVersion) return Invalid("url is from a newer release of thresher");
  Access access = {.servers = std::string(absl::StripSuffix(rest.substr(at + 1), "/")),
                   .key = FormatSecretKey(bytes.substr(1, kKeyBytes)),
                   .server_keys = {}};
  for (size_t place = 1 + kKeyBytes; place + kKeyBytes < bytes.size(); place += kKeyBytes) {
    absl::StrAppend(&access.server_keys, FormatPublicKey(bytes.substr(place, kKeyBytes)), "\n");
  }
  if (access.servers.empty() || absl::StrContains(access.servers, '@')) {
    return Invalid("url must end in one @ and host:port; copy it again, whole and once");
  }
  return access;
}

absl::StatusOr<std::string> Access::ToUrl() const {
  THRESHER_ASSIGN_OR_RETURN(const std::vector<Endpoint> shards,
                            Endpoint::FromOptions({servers}, key, server_keys));
  if (shards.empty() || key.empty()) return Invalid("a URL needs servers, key and server_keys");
  THRESHER_ASSIGN_OR_RETURN(const auto keys, ReadPublicKeys("server_keys", server_keys));
  const std::string bytes = kVersion + shards[0].secret_key + absl::StrJoin(keys, "");
  const auto name = [](std::string* out, const Endpoint& shard) {
    *out += shard.address.ToString();
  };
  return absl::StrCat(kUrlScheme, absl::WebSafeBase64Escape(bytes + ChecksumOf(bytes)), "@",
                      absl::StrJoin(shards, ",", name));
}

absl::StatusOr<Access> ResolveAccess(const std::string& url, Access parts) {
  if (url.empty()) return parts;
  const char* given = nullptr;
  if (!parts.server_keys.empty()) given = "server_keys";
  if (!parts.key.empty()) given = "key";
  if (!parts.servers.empty()) given = "servers";
  if (given == nullptr) return Access::FromUrl(url);
  return Invalid(
      "url holds the servers and the keys, so give only one of url and %s, or of "
      "THRESHER_URL and THRESHER_%s",
      given, absl::AsciiStrToUpper(given));
}

}  // namespace thresher
