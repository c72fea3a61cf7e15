#include "worker/state/saved_selection.h"

#include "common/status.h"
#include "common/wire/index_messages.h"
#include "proto/state.pb.h"

namespace thresher {
namespace {

// All but the parts.
wire::SavedSelection OutlineFor(const JobShape& shape) {
  wire::SavedSelection saved;
  saved.set_num_grains(shape.num_grains());
  saved.set_grain(shape.grain());
  saved.set_stripe_size(shape.stripes().stripe_size());
  saved.set_target(shape.TargetCount(UINT64_MAX));
  return saved;
}

}  // namespace

std::string SaveSelection(std::span<const CodedList> lists, const JobShape& shape) {
  if (lists.empty()) return "";
  wire::SavedSelection saved = OutlineFor(shape);
  for (const CodedList& list : lists) {
    Message message;
    WriteSelection(list, message);
    wire::SavedSelection::Part& part = *saved.add_parts();
    *part.mutable_indices() = message.header.selection().indices();
    part.mutable_code()->assign(message.payload.bytes().begin(), message.payload.bytes().end());
  }
  return saved.SerializeAsString();
}

absl::StatusOr<std::vector<CodedList>> LoadSelection(const std::string& bytes,
                                                     const JobShape& shape) {
  wire::SavedSelection saved;
  if (!saved.ParseFromString(bytes)) return Invalid("its selection is damaged");
  const auto parts = std::move(*saved.mutable_parts());
  saved.clear_parts();
  std::vector<CodedList> lists;
  if (!shape.picks_early() || std::cmp_not_equal(parts.size(), shape.num_shards()) ||
      saved.SerializeAsString() != OutlineFor(shape).SerializeAsString()) {
    return lists;
  }
  for (uint32_t shard = 0; const wire::SavedSelection::Part& part : parts) {
    Message message;
    *message.header.mutable_selection()->mutable_indices() = part.indices();
    message.SetPayload(Payload(std::vector<uint8_t>(part.code().begin(), part.code().end())));
    absl::StatusOr<CodedList> list = ReadSelection(message, shape.ShardSize(shard++));
    if (!list.ok() || !list->Indices().ok()) return Invalid("its selection is damaged");
    lists.push_back(*std::move(list));
  }
  return lists;
}

}  // namespace thresher
