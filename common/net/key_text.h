// Reading keys. No error repeats anything that could be a secret.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace thresher {

inline constexpr size_t kKeyBytes = 32;

// In both, `source` is keys as text or the path of a file of them, and `field` names it in errors.
// They return keys of kKeyBytes raw bytes.
absl::StatusOr<std::vector<std::string>> ReadPublicKeys(absl::string_view field,
                                                        const std::string& source);
absl::StatusOr<std::string> ReadSecretKey(absl::string_view field, const std::string& source);

std::string PublicKeyOf(const std::string& secret_key);
std::string FormatPublicKey(const std::string& public_key);
std::string FormatSecretKey(const std::string& secret_key);
// `digits` are hexadecimal. Abseil has no function for this that all its releases allow.
std::string KeyFromHex(absl::string_view digits);

// The first digits of a public key, for logs and labels.
std::string Fingerprint(const std::string& public_key);

}  // namespace thresher
