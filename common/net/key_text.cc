#include "common/net/key_text.h"

#include <zmq.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/job/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "thresher/keys.h"

namespace thresher {
namespace {

// A key is written thresher-KIND-1:HEX, where 1 is the version of this format.
constexpr absl::string_view kPublic = "public";
constexpr absl::string_view kSecret = "secret";

using Z85 = std::array<char, 41>;

std::string FromZ85(const Z85& text) {
  std::string key(kKeyBytes, '\0');
  zmq_z85_decode(reinterpret_cast<uint8_t*>(key.data()), text.data());
  return key;
}

std::string Format(absl::string_view kind, const std::string& key) {
  return absl::StrCat("thresher-", kind, "-1:", absl::BytesToHexString(key));
}

bool IsHex(absl::string_view text) {
  return std::all_of(text.begin(), text.end(), absl::ascii_isxdigit);
}

bool HasKeyDigits(absl::string_view text) {
  constexpr size_t kTelling = 24;
  for (size_t at = 0; at + kTelling <= text.size(); ++at) {
    if (IsHex(text.substr(at, kTelling))) return true;
  }
  return false;
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string text;
  std::array<char, 4096> block{};
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (text.size() > kMaxKeyFileBytes) return Invalid("it is too large for a file of keys");
  }
  if (!file || std::ferror(file.get()) != 0) {
    return Invalid("%s", absl::ErrnoToStatus(errno, "cannot read it").message());
  }
  return DecodeFile(text);
}

absl::StatusOr<std::string> ParseKey(absl::string_view word, absl::string_view kind) {
  const std::string lower = absl::AsciiStrToLower(word);
  absl::string_view rest = lower;
  if (!absl::ConsumePrefix(&rest, absl::StrCat("thresher-", kind, "-"))) {
    const absl::string_view other = kind == kPublic ? kSecret : kPublic;
    return absl::StartsWith(rest, absl::StrCat("thresher-", other))
               ? Invalid("it is a %s key, where a %s one belongs", other, kind)
               : Invalid("it is not a key from `thresher keygen`");
  }
  if (!absl::ConsumePrefix(&rest, "1:")) return Invalid("its format is not version 1");
  if (rest.size() != 2 * kKeyBytes || !IsHex(rest)) {
    return Invalid("it does not end in %d hexadecimal digits", 2 * kKeyBytes);
  }
  return KeyFromHex(rest);
}

// After a line's first key, words that do not look like keys are a description, and are skipped.
absl::Status ParseLine(absl::string_view line, absl::string_view kind,
                       std::vector<std::string>& keys) {
  line = WithoutByteOrderMark(line.substr(0, line.find('#')));  // Files get joined end to end.
  bool first = true;
  for (const absl::string_view word :
       absl::StrSplit(line, absl::ByAnyChar(" \t,;\"'"), absl::SkipEmpty())) {
    if (!std::exchange(first, false) && !HasKeyDigits(word)) continue;
    THRESHER_ASSIGN_OR_RETURN(keys.emplace_back(), ParseKey(word, kind));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ReadKeys(absl::string_view field,
                                                  const std::string& source,
                                                  absl::string_view kind) {
  const bool has_digits = HasKeyDigits(source);
  const std::string lower = absl::AsciiStrToLower(source);
  const bool is_text = has_digits && absl::StrContains(source, ':') &&
                       (absl::StrContains(lower, "thresher-public-") ||
                        absl::StrContains(lower, "thresher-secret-"));
  const std::string where =
      has_digits ? std::string(field) : absl::StrCat(field, " ", Quote(source));
  const absl::StatusOr<std::string> text = is_text ? source : ReadFile(source);
  THRESHER_RETURN_IF_ERROR(WithContext(text.status(), where));
  std::vector<std::string> keys;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(*text, '\n')) {
    const std::string context = absl::StrCat(where, ", line ", ++number);
    for (const absl::string_view part : absl::StrSplit(line, '\r')) {
      THRESHER_RETURN_IF_ERROR(WithContext(ParseLine(part, kind, keys), context));
    }
  }
  return keys;
}

}  // namespace

absl::StatusOr<KeyPair> KeyPair::Generate() {
  Z85 public_key{};
  Z85 secret_key{};
  if (zmq_curve_keypair(public_key.data(), secret_key.data()) != 0) {
    return absl::UnimplementedError("this libzmq was built without CURVE");
  }
  return KeyPair{Format(kPublic, FromZ85(public_key)), Format(kSecret, FromZ85(secret_key))};
}

absl::StatusOr<std::vector<std::string>> ReadPublicKeys(absl::string_view field,
                                                        const std::string& source) {
  return ReadKeys(field, source, kPublic);
}

absl::StatusOr<std::string> ReadSecretKey(absl::string_view field, const std::string& source) {
  THRESHER_ASSIGN_OR_RETURN(std::vector<std::string> keys, ReadKeys(field, source, kSecret));
  if (keys.size() != 1) return Invalid("%s holds %d keys; expected one", field, keys.size());
  return keys[0];
}

std::string PublicKeyOf(const std::string& secret_key) {
  Z85 secret{};
  Z85 derived{};
  zmq_z85_encode(secret.data(), reinterpret_cast<const uint8_t*>(secret_key.data()), kKeyBytes);
  zmq_curve_public(derived.data(), secret.data());
  return FromZ85(derived);
}

std::string FormatPublicKey(const std::string& public_key) { return Format(kPublic, public_key); }

std::string FormatSecretKey(const std::string& secret_key) { return Format(kSecret, secret_key); }

std::string KeyFromHex(absl::string_view digits) {
  std::string key;
  for (; digits.size() >= 2; digits.remove_prefix(2)) {
    uint8_t byte = 0;
    std::from_chars(digits.data(), digits.data() + 2, byte, 16);
    key += static_cast<char>(byte);
  }
  return key;
}

std::string Fingerprint(const std::string& public_key) {
  return absl::BytesToHexString(public_key.substr(0, 6));
}

}  // namespace thresher
