#include "worker/replica/note_carrier.h"

#include <algorithm>

#include "common/job/limits.h"
#include "common/status.h"

namespace thresher {

absl::Status NoteCarrier::Write(uint64_t exchange, wire::ReplicaStatus& own) {
  if (hashes_left_ > 0 && notes_.hash_batches) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t hash, notes_.hash_batches());
    own.set_batch_hash(hash);
  }
  if (hashes_left_ > 0 && !config_.spec.replication().sends_gradients()) {
    THRESHER_ASSIGN_OR_RETURN(const uint64_t hash, weights_.FingerprintOfUnsent());
    own.set_change_hash(hash);
  }
  if (!notes_.write) return absl::OkStatus();
  THRESHER_ASSIGN_OR_RETURN(const std::optional<Note> note, notes_.write(exchange));
  if (!note) return absl::OkStatus();
  if (const size_t size = sizeof(float) * note->values.size() + note->data.size();
      size > kMaxNoteBytes) {
    return Invalid("a note has %d bytes; the limit is %d", size, kMaxNoteBytes);
  }
  wire::Note& sent = *own.mutable_note();
  sent.set_topic(note->topic);
  sent.mutable_values()->Add(note->values.begin(), note->values.end());
  sent.set_data(note->data);
  return absl::OkStatus();
}

absl::Status NoteCarrier::Read(const wire::ReplicaStatus& joint) {
  if (hashes_left_ > 0 && joint.twins_size() == 2) {
    hashes_left_ = 0;
    log_.Warn(absl::StrFormat(
        "job %s: workers %d and %d train on the same batches, so the second adds nothing; give "
        "each its own data or seed, by the replica's `member`",
        Quote(config_.job), joint.twins(0), joint.twins(1)));
  }
  hashes_left_ = std::max(0, hashes_left_ - 1);
  if (!notes_.read || !joint.has_note()) return absl::OkStatus();
  const wire::Note& note = joint.note();
  return notes_.read({note.topic(), {note.values().begin(), note.values().end()}, note.data()});
}

}  // namespace thresher
