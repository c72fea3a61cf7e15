#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "common/net/address.h"
#include "common/net/key_text.h"
#include "common/status.h"
#include "thresher/keys.h"
#include "worker/state/replace_file.h"

namespace thresher::cli {
namespace {

constexpr uint16_t kUsualPort = 7470;
constexpr const char* kUsualPage = "127.0.0.1:7471";

// A kill leaves either all of the line or no file. Only the owner can read it.
absl::Status WriteLine(const std::string& path, const std::string& line) {
  const auto write = [&](FILE* file) {
    const bool written = fchmod(fileno(file), S_IRUSR | S_IWUSR) == 0 &&
                         std::fputs((line + "\n").c_str(), file) >= 0;
    return written ? absl::OkStatus() : LastSystemError();
  };
  return WithContext(ReplaceFile(path, write), "cannot write " + Quote(path));
}

// A key file in the hub's directory, which is made if there is none.
struct Key {
  static absl::StatusOr<Key> In(const std::string& directory, const char* name) {
    const std::string path = absl::StrCat(directory, "/", name);
    if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) {
      THRESHER_ASSIGN_OR_RETURN(const KeyPair pair, KeyPair::Generate());
      THRESHER_RETURN_IF_ERROR(WriteLine(path, pair.secret_key));
    }
    THRESHER_ASSIGN_OR_RETURN(const std::string secret, ReadSecretKey("key", path));
    return Key{FormatSecretKey(secret), FormatPublicKey(PublicKeyOf(secret))};
  }

  std::string secret_key;
  std::string public_key;
};

// This machine's IPv4 address on the interface of its default route, or else on any that is up.
std::string OwnHost() {
  std::string usual;
  std::ifstream routes("/proc/net/route");
  for (std::string name, destination, rest;
       usual.empty() && routes >> name >> destination && std::getline(routes, rest);) {
    if (destination == "00000000") usual = name;
  }
  std::string host = "127.0.0.1";
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return host;
  int best = 0;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != AF_INET ||
        (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
      continue;
    const int merit = each->ifa_name == usual ? 2 : 1;
    if (merit <= best) continue;
    std::array<char, INET_ADDRSTRLEN> text = {};
    inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr, text.data(),
              text.size());
    host = text.data();
    best = merit;
  }
  freeifaddrs(all);
  return host;
}

// Where the hub has listened, and what its URL has said. It is a line with the version of its
// format, and the two addresses.
struct Place {
  static constexpr const char* kTag = "thresher-hub-1";

  static std::optional<Place> Read(const std::string& path) {
    std::string tag;
    std::string listen;
    std::string advertised;
    std::ifstream(path) >> tag >> listen >> advertised;
    const absl::StatusOr<Address> first = Address::Parse(listen);
    const absl::StatusOr<Address> second = Address::Parse(advertised);
    return tag == kTag && first.ok() && second.ok() ? std::optional(Place{*first, *second})
                                                    : std::nullopt;
  }
  std::string ToString() const {
    return absl::StrCat(kTag, " ", listen.ToString(), " ", advertised.ToString());
  }

  Address listen;
  Address advertised;
};

// A host alone gets port 0.
absl::StatusOr<Address> ParseHost(const std::string& text) {
  absl::StatusOr<Address> address = Address::Parse(text);
  for (const std::string& other : {text + ":0", "[" + text + "]:0"}) {
    if (!address.ok() && Address::Parse(other).ok()) address = Address::Parse(other);
  }
  return address;
}

bool IsWildcard(const Address& address) {
  return address.host == "0.0.0.0" || address.host == "::";
}

// The port of what it returns is 0 if that is to be the one that the hub listens on.
absl::StatusOr<Place> ChoosePlace(const UpSettings& settings, const std::optional<Place>& last) {
  Place place = last.value_or(Place{{"0.0.0.0", kUsualPort}, {}});
  if (!settings.listen.empty()) {
    const absl::StatusOr<Address> given = Address::Parse(settings.listen);
    THRESHER_RETURN_IF_ERROR(WithContext(given.status(), "listen"));
    place.listen = *given;
    if (last && given->port == 0) place.listen.port = last->listen.port;
  }
  if (!settings.advertise.empty()) {
    const absl::StatusOr<Address> given = ParseHost(settings.advertise);
    THRESHER_RETURN_IF_ERROR(WithContext(given.status(), "advertise"));
    if (IsWildcard(*given))
      return Invalid("advertise is %s; expected an address that workers can reach", given->host);
    place.advertised = *given;
  } else if (!last || last->listen.host != place.listen.host) {
    place.advertised = {IsWildcard(place.listen) ? OwnHost() : place.listen.host, 0};
  } else if (last->listen.port != place.listen.port) {
    place.advertised.port = 0;
  }
  return place;
}

}  // namespace

absl::Status Up(const UpSettings& settings) {
  HoldStopSignals();
  const std::string& directory = settings.keep.directory;
  if (directory.empty())
    return Invalid("dir is empty; expected a directory for the hub's keys and jobs");
  THRESHER_ASSIGN_OR_RETURN(const std::unique_ptr<Hub> hub,
                            Hub::Open(settings.keep, /*has_page=*/true));
  const std::optional<Place> last = Place::Read(directory + "/address");
  THRESHER_ASSIGN_OR_RETURN(Place place, ChoosePlace(settings, last));
  THRESHER_ASSIGN_OR_RETURN(const Key own, Key::In(directory, "hub.key"));
  THRESHER_ASSIGN_OR_RETURN(const Key workers, Key::In(directory, "workers.key"));
  THRESHER_ASSIGN_OR_RETURN(const Key followers, Key::In(directory, "followers.key"));
  THRESHER_RETURN_IF_ERROR(hub->Start({.listen = place.listen.ToString(),
                                       .metrics_listen = settings.metrics_listen,
                                       .key = own.secret_key,
                                       .allowed_keys = workers.public_key,
                                       .keys_share_jobs = true,
                                       .drain_timeout = kDrainTimeout,
                                       .follower_keys = followers.public_key}));
  THRESHER_ASSIGN_OR_RETURN(const Address bound, Address::Parse(hub->server().address()));
  place.listen.port = bound.port;
  if (place.advertised.port == 0) place.advertised.port = bound.port;
  // A hub must also start on a full disk.
  if (!last || last->ToString() != place.ToString())
    THRESHER_RETURN_IF_ERROR(WriteLine(directory + "/address", place.ToString()));

  absl::StatusOr<std::string> page =
      hub->ServePage(settings.page_listen.empty() ? kUsualPage : settings.page_listen);
  if (!page.ok() && settings.page_listen.empty()) page = hub->ServePage("127.0.0.1:0");
  THRESHER_RETURN_IF_ERROR(page.status());
  const auto url_for = [&](const Key& key) {
    return Access{place.advertised.ToString(), key.secret_key, own.public_key}.ToUrl();
  };
  THRESHER_ASSIGN_OR_RETURN(const std::string url, url_for(workers));
  THRESHER_ASSIGN_OR_RETURN(const std::string follow_url, url_for(followers));
  const std::string& metrics = hub->server().metrics_address();
  if (settings.json) {
    const nlohmann::ordered_json line = {
        {"url", url},
        {"follow_url", follow_url},
        {"page", absl::StrCat("http://", *page, "/")},
        {"address", bound.ToString()},
        {"metrics_address", metrics.empty() ? nlohmann::json() : nlohmann::json(metrics)}};
    absl::PrintF("%s\n", line.dump());
  } else {
    absl::PrintF(
        "# Run this line wherever a worker runs. It holds a secret.\nexport THRESHER_URL=%s\n"
        "# This URL can only follow and pull: %s\n# The page is at http://%s/\n",
        url, follow_url, *page);
    if (!metrics.empty()) absl::PrintF("# The metrics are at http://%s/metrics\n", metrics);
  }
  RunUntilStopped(*hub);
  return absl::OkStatus();
}

absl::Status PrintUrl(const UrlSettings& settings) {
  THRESHER_ASSIGN_OR_RETURN(const std::string url, settings.access.ToUrl());
  absl::PrintF("export THRESHER_URL=%s\n", url);
  return absl::OkStatus();
}

}  // namespace thresher::cli
