#include "cli/safetensors.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "common/status.h"
#include "common/wire/sections.h"
#include "worker/state/replace_file.h"

namespace thresher::cli {
namespace {

constexpr uint64_t kBytesBetweenFlushes = uint64_t{16} << 20;

uint64_t BytesPerValue(const wire::ModelTensor& form) {
  uint64_t bytes = form.size_bytes();
  for (const uint64_t size : form.shape()) bytes /= std::max<uint64_t>(1, size);
  return bytes;
}

// For a tensor whose strides have passed IsDense.
std::vector<uint8_t> InRowOrder(const wire::ModelTensor& form, std::span<const uint8_t> bytes) {
  const uint64_t unit = BytesPerValue(form);
  std::vector<uint8_t> rows(bytes.size());
  std::vector<uint64_t> index(static_cast<size_t>(form.shape_size()));
  uint64_t from = 0;
  for (uint64_t to = 0; to < rows.size(); to += unit) {
    std::memcpy(&rows[to], &bytes[from * unit], unit);
    for (int axis = form.shape_size() - 1; axis >= 0; --axis) {
      uint64_t& at = index[static_cast<size_t>(axis)];
      from += form.strides(axis);
      if (++at < form.shape(axis)) break;
      from -= std::exchange(at, 0) * form.strides(axis);
    }
  }
  return rows;
}

}  // namespace

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Create(
    FILE* file, std::vector<const wire::ModelTensor*> forms,
    const std::map<std::string, std::string>& metadata) {
  // With the widest types first, every tensor is aligned in a file that is mapped.
  std::ranges::stable_sort(forms, std::greater(),
                           [](const wire::ModelTensor* form) { return BytesPerValue(*form); });
  SafetensorsWriter writer(file);
  writer.header_["__metadata__"] = metadata;
  for (uint64_t offset = 0; const wire::ModelTensor* form : forms) {
    writer.offsets_[form] = offset;
    for (const std::string& key : form->keys()) {
      if (writer.header_.contains(key))
        return Precondition("its model has two tensors named %s", Quote(key));
      writer.header_[key] = {{"dtype", form->dtype()},
                             {"shape", std::vector(form->shape().begin(), form->shape().end())},
                             {"data_offsets", {offset, offset + form->size_bytes()}}};
      offset += form->size_bytes();
    }
  }
  writer.header_bytes_ = Padded(writer.HeaderFor(UINT64_MAX).size());
  return writer;
}

absl::Status SafetensorsWriter::Write(const wire::ModelTensor& form, std::span<const uint8_t> bytes,
                                      uint64_t num_known) {
  std::vector<uint8_t> rows;
  if (!form.strides().empty()) {
    if (bytes.size() < form.size_bytes()) return absl::OkStatus();
    bytes = rows = InRowOrder(form, bytes);
    num_known = 0;
  }
  uint64_t offset = sizeof(header_bytes_) + header_bytes_ + offsets_.at(&form);
  for (int copy = 0; copy < form.keys_size(); ++copy, offset += form.size_bytes()) {
    THRESHER_RETURN_IF_ERROR(WriteAt(offset + num_known, bytes.subspan(num_known)));
  }
  return absl::OkStatus();
}

absl::Status SafetensorsWriter::Finish(uint64_t step) {
  std::string text = HeaderFor(step);
  text.resize(header_bytes_, ' ');
  text.insert(0, reinterpret_cast<const char*>(&header_bytes_), sizeof(header_bytes_));
  return WriteAt(0, {reinterpret_cast<const uint8_t*>(text.data()), text.size()});
}

std::string SafetensorsWriter::HeaderFor(uint64_t step) {
  header_["__metadata__"]["step"] = absl::StrCat(step);
  return header_.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

absl::Status SafetensorsWriter::WriteAt(uint64_t offset, std::span<const uint8_t> bytes) {
  if (bytes.empty()) return absl::OkStatus();
  if (fseeko(file_, static_cast<off_t>(offset), SEEK_SET) != 0 ||
      std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) {
    return LastSystemError();
  }
  // Has the disk begin now, so that the last fsync finds little to do. That one reports any error.
  if ((unflushed_bytes_ += bytes.size()) >= kBytesBetweenFlushes) {
    sync_file_range(fileno(file_), 0, 0, SYNC_FILE_RANGE_WRITE);
    unflushed_bytes_ = 0;
  }
  return absl::OkStatus();
}

}  // namespace thresher::cli
