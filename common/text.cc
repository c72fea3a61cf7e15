#include "common/text.h"

#include <unicode/uchar.h>
#include <unicode/ucnv.h>
#include <unicode/unistr.h>
#include <unicode/utf8.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace thresher {

static_assert(U_CHARSET_IS_UTF8, "ICU must take text without a byte-order mark for UTF-8");

std::string DecodeFile(absl::string_view bytes) {
  const auto size = static_cast<int32_t>(bytes.size());
  UErrorCode unused = U_ZERO_ERROR;  // Only bad arguments set it.
  std::string text;
  return icu::UnicodeString(bytes.data(), size,
                            ucnv_detectUnicodeSignature(bytes.data(), size, nullptr, &unused))
      .toUTF8String(text);
}

std::string ReplaceInvisible(absl::string_view text,
                             absl::FunctionRef<std::string(absl::string_view)> replace) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  std::string shown;
  for (size_t end = 0; end < text.size();) {
    const size_t begin = end;
    UChar32 character = 0;
    U8_NEXT(bytes, end, text.size(), character);
    if (character == ' ' || (character >= 0 && u_isgraph(character) != 0)) {
      shown.append(text.data() + begin, end - begin);
    } else {
      shown += replace(text.substr(begin, end - begin));
    }
  }
  return shown;
}

std::string WithoutUrlKeys(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  std::string kept;
  size_t next = 0;
  for (size_t found = 0;
       (found = lower.find(std::string(kUrlScheme), next)) != std::string::npos;) {
    absl::StrAppend(&kept, text.substr(next, found - next), kUrlScheme, "...");
    next = std::min(text.find('@', found), text.size());
  }
  return absl::StrCat(kept, text.substr(next));
}

}  // namespace thresher
