#include "cli/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/wire/sections.h"
#include "worker/state/replace_file.h"

namespace thresher::cli {
namespace {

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

absl::Status Write(FILE* file, const void* data, size_t size) {
  return size == 0 || std::fwrite(data, 1, size, file) == size ? absl::OkStatus()
                                                               : LastSystemError();
}

}  // namespace

absl::Status WriteSafetensors(FILE* file, std::vector<SavedTensor> tensors,
                              const std::map<std::string, std::string>& metadata) {
  // With the widest types first, every tensor is aligned in a file that is mapped.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const SavedTensor& each) { return BytesPerValue(*each.form); });
  nlohmann::json header = {{"__metadata__", metadata}};
  for (uint64_t offset = 0; const auto& [form, bytes] : tensors) {
    for (const std::string& key : form->keys()) {
      if (header.contains(key))
        return Precondition("its model has two tensors named %s", Quote(key));
      header[key] = {{"dtype", form->dtype()},
                     {"shape", std::vector(form->shape().begin(), form->shape().end())},
                     {"data_offsets", {offset, offset + form->size_bytes()}}};
      offset += form->size_bytes();
    }
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const uint64_t size = Padded(text.size());
  text.resize(size, ' ');
  THRESHER_RETURN_IF_ERROR(Write(file, &size, sizeof(size)));
  THRESHER_RETURN_IF_ERROR(Write(file, text.data(), text.size()));
  for (const auto& [form, read] : tensors) {
    if (form->keys().empty()) continue;
    std::span<const uint8_t> bytes = read();
    if (bytes.size() != form->size_bytes()) {
      return Precondition("tensor %s has changed its size since the job began",
                          Quote(form->keys(0)));
    }
    std::vector<uint8_t> rows;
    if (!form->strides().empty()) bytes = rows = InRowOrder(*form, bytes);
    for (int copy = 0; copy < form->keys_size(); ++copy)
      THRESHER_RETURN_IF_ERROR(Write(file, bytes.data(), bytes.size()));
  }
  return absl::OkStatus();
}

}  // namespace thresher::cli
