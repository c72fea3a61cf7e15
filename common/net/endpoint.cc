#include "common/net/endpoint.h"

#include <algorithm>

#include "common/net/key_text.h"
#include "common/status.h"
#include "common/text.h"

namespace thresher {

absl::StatusOr<std::vector<std::string>> ReadServerKeys(const std::string& source,
                                                        size_t num_shards) {
  THRESHER_ASSIGN_OR_RETURN(std::vector<std::string> keys, ReadPublicKeys("server_keys", source));
  if (keys.size() == 1) return std::vector(num_shards, keys[0]);
  if (keys.size() == num_shards) return keys;
  return Invalid("server_keys holds %d keys; expected one, or one for each of the %d shards",
                 keys.size(), num_shards);
}

absl::StatusOr<std::vector<Endpoint>> Endpoint::FromOptions(const std::vector<std::string>& servers,
                                                            const std::string& key,
                                                            const std::string& server_keys) {
  if (std::ranges::any_of(servers, [](const auto& text) { return WithoutUrlKeys(text) != text; })) {
    return Invalid("servers is a URL; give that as url, or as THRESHER_URL");
  }
  if (key.empty() != server_keys.empty()) {
    return Invalid("encryption needs both key and server_keys, and only one of them is set");
  }
  const absl::StatusOr<std::vector<std::string>> names = ExpandRanges(servers);
  THRESHER_RETURN_IF_ERROR(WithContext(names.status(), "servers"));
  Endpoint common;
  std::vector<std::string> shard_keys(names->size());
  if (!key.empty()) {
    THRESHER_ASSIGN_OR_RETURN(common.secret_key, ReadSecretKey("key", key));
    THRESHER_ASSIGN_OR_RETURN(shard_keys, ReadServerKeys(server_keys, names->size()));
    common.public_key = PublicKeyOf(common.secret_key);
  }
  std::vector<Endpoint> endpoints;
  for (const std::string& text : *names) {
    const absl::StatusOr<Address> address = Address::Parse(text);
    if (!address.ok()) return WithContext(address.status(), "servers");
    if (address->port == 0) {
      return Invalid("servers: %s has port 0; expected the port that the shard chose", Quote(text));
    }
    common.address = *address;
    common.server_key = shard_keys[endpoints.size()];
    endpoints.push_back(common);
  }
  return endpoints;
}

std::string Endpoint::Diagnose(LinkStage stage) const {
  switch (stage) {
    case LinkStage::kUnreachable:
      return "no connection can be made; check that the name resolves and that `thresher serve` is "
             "listening there";
    case LinkStage::kGreeting:
      return "it takes connections and gives no handshake; it is frozen or out of file "
             "descriptors, or not a thresher shard";
    case LinkStage::kHandshakeFailed:
      return encrypted() ? "the handshake fails; server_keys is not its key, or it has none, or it "
                           "is not a thresher shard"
                         : "the handshake fails; it needs key and server_keys to be set, or it is "
                           "not a thresher shard";
    case LinkStage::kKeyRefused:
      return absl::StrCat("it refuses this client's key; add the public key that starts with ",
                          Fingerprint(public_key), " to its allowed keys");
    case LinkStage::kUp: break;
  }
  return "it is connected and silent; it is frozen or cut off, or not a thresher shard";
}

}  // namespace thresher
