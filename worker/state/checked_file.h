// What all of thresher's files have: a kind, a version and checksums.
#pragma once

#include <zlib.h>

#include <array>
#include <cstdint>
#include <cstdio>

#include "common/status.h"
#include "worker/state/replace_file.h"

namespace thresher {

struct FileKind {
  // For the first bytes of a file.
  absl::Status Check(const std::array<char, 8>& found_magic, uint32_t found_version) const {
    if (found_magic != magic) return Invalid("it is not a %s file", name);
    if (found_version > 0 && found_version <= version) return absl::OkStatus();
    return Precondition("its format version is %d, and this release reads version %d or older",
                        found_version, version);
  }

  std::array<char, 8> magic;
  uint32_t version;  // That is written. Each one only adds to the last, so all can be read.
  const char* name;  // As in "it is not a ... file".
};

// A file that keeps a CRC-32 of what has passed through it.
class CheckedFile {
 public:
  explicit CheckedFile(FILE* file) : file_(file) {}

  int descriptor() const { return fileno(file_); }

  absl::Status Write(const void* data, size_t size) {
    if (size == 0) return absl::OkStatus();
    if (std::fwrite(data, 1, size, file_) != size) return LastSystemError();
    crc_ = crc32_z(crc_, static_cast<const Bytef*>(data), size);
    return absl::OkStatus();
  }

  absl::Status Read(void* data, size_t size) {
    if (size == 0) return absl::OkStatus();
    if (std::fread(data, 1, size, file_) != size) {
      return std::ferror(file_) != 0 ? LastSystemError() : absl::DataLossError("it is cut short");
    }
    crc_ = crc32_z(crc_, static_cast<const Bytef*>(data), size);
    return absl::OkStatus();
  }

  // These two end a run of bytes with its checksum.
  absl::Status WriteChecksum() {
    const uint32_t computed = checksum();
    return Write(&computed, sizeof(computed));
  }
  absl::Status ReadChecksum() {
    const uint32_t computed = checksum();
    uint32_t stored = 0;
    THRESHER_RETURN_IF_ERROR(Read(&stored, sizeof(stored)));
    return stored == computed ? absl::OkStatus()
                              : absl::DataLossError("it is damaged: its checksum is wrong");
  }

 private:
  uint32_t checksum() const { return static_cast<uint32_t>(crc_); }

  FILE* file_;
  uLong crc_ = 0;
};

}  // namespace thresher
