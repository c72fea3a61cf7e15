#include "hub/keeper/journal.h"

#include <sys/stat.h>
#include <unistd.h>

#include "common/status.h"
#include "worker/state/checked_file.h"

namespace thresher {
namespace {

constexpr FileKind kJournal = {{'T', 'H', 'R', 'S', 'K', 'E', 'P', 'T'}, 1, "keeper's"};

struct Preamble {
  std::array<char, 8> magic = {};
  uint32_t version = 0;
  uint32_t unused = 0;
};

// Its bytes follow, and then a CRC-32 of both.
struct Head {
  enum Kind : uint32_t {
    kJob = 1,
    kArrays = 2,
    kRecord = 3,
    kTensor = 4,
    kBulk = 5,
    kWeights = 6,
    kProgram = 7,
    kCommit = 8,
  };

  uint32_t kind = 0;
  uint32_t number = 0;  // Of a tensor.
  uint64_t size_bytes = 0;
};

struct Entry {
  Head::Kind kind;
  Payload bytes;
  uint32_t number = 0;
};

constexpr uint64_t kEntryOverheadBytes = sizeof(Head) + sizeof(uint32_t);

absl::Status Damaged() { return absl::DataLossError("it is damaged"); }

std::vector<Entry> EntriesOf(const KeptState& state, const KeptState::Changes& changes) {
  std::vector<Entry> entries;
  if (changes.all && state.staging) {
    const std::span<const std::byte> arrays = state.staging->weights().bytes();
    // The state outlives the entries, so the payload needs no owner of its own.
    entries.push_back(
        {Head::kArrays, Payload(std::make_shared<int>(),
                                {reinterpret_cast<const uint8_t*>(arrays.data()), arrays.size()})});
  }
  for (const Record& record : changes.records) entries.push_back({Head::kRecord, record.bytes});
  for (const auto& [number, bytes] : state.tensors) {
    if (changes.all || changes.tensors.contains(number))
      entries.push_back({Head::kTensor, bytes, number});
  }
  if (changes.all || changes.bulk) entries.push_back({Head::kBulk, state.bulk});
  if (!state.staging) entries.push_back({Head::kWeights, state.weights});
  entries.push_back({Head::kProgram, state.program});
  entries.push_back({Head::kCommit, Serialise(state.header)});
  return entries;
}

absl::Status WriteEntries(FILE* out, std::span<const Entry> entries) {
  for (const Entry& entry : entries) {
    CheckedFile file(out);
    const Head head = {entry.kind, entry.number, entry.bytes.size()};
    THRESHER_RETURN_IF_ERROR(file.Write(&head, sizeof(head)));
    THRESHER_RETURN_IF_ERROR(file.Write(entry.bytes.bytes().data(), entry.bytes.size()));
    THRESHER_RETURN_IF_ERROR(file.WriteChecksum());
  }
  return absl::OkStatus();
}

// Checks every size against that of the file before anything is allocated for it.
class Reader {
 public:
  // Reads up to the end of the first entry.
  absl::Status Open(const std::string& path, wire::KeptJobHeader& job) {
    file_ = OpenFile(path, "rbe");
    struct stat info {};
    if (!file_ || fstat(fileno(file_.get()), &info) != 0) return LastSystemError();
    size_bytes_ = static_cast<uint64_t>(info.st_size);
    Preamble preamble;
    THRESHER_RETURN_IF_ERROR(CheckedFile(file_.get()).Read(&preamble, offset_ = sizeof(preamble)));
    THRESHER_RETURN_IF_ERROR(kJournal.Check(preamble.magic, preamble.version));
    THRESHER_ASSIGN_OR_RETURN(const Head head, Next());
    THRESHER_ASSIGN_OR_RETURN(const Payload bytes, Take(head));
    return head.kind == Head::kJob && Parse(bytes, job) ? absl::OkStatus() : Damaged();
  }

  // Passes over what has not been taken of the entry before.
  absl::StatusOr<Head> Next() {
    if (fseeko(file_.get(), static_cast<off_t>(offset_), SEEK_SET) != 0) return LastSystemError();
    Head head;
    entry_ = CheckedFile(file_.get());
    THRESHER_RETURN_IF_ERROR(entry_.Read(&head, sizeof(head)));
    const uint64_t left = size_bytes_ - std::min(size_bytes_, offset_ + kEntryOverheadBytes);
    if (head.size_bytes > left) return absl::DataLossError("it is cut short");
    offset_ += kEntryOverheadBytes + head.size_bytes;
    return head;
  }

  absl::Status TakeInto(std::span<std::byte> out) {
    THRESHER_RETURN_IF_ERROR(entry_.Read(out.data(), out.size()));
    return entry_.ReadChecksum();
  }
  absl::StatusOr<Payload> Take(const Head& head) {
    std::vector<uint8_t> bytes(head.size_bytes);
    THRESHER_RETURN_IF_ERROR(TakeInto(std::as_writable_bytes(std::span(bytes))));
    return Payload(std::move(bytes));
  }

  uint64_t offset() const { return offset_; }  // After the present entry.

 private:
  File file_ = {nullptr, std::fclose};
  CheckedFile entry_{nullptr};
  uint64_t size_bytes_ = 0;
  uint64_t offset_ = 0;
};

// Reads one state's entries. Only the arrays, which are in the first, change `state` at once.
absl::StatusOr<std::vector<Entry>> ReadEntries(Reader& reader, KeptState& state) {
  std::vector<Entry> entries;
  while (entries.empty() || entries.back().kind != Head::kCommit) {
    THRESHER_ASSIGN_OR_RETURN(const Head head, reader.Next());
    if (head.kind < Head::kArrays || head.kind > Head::kCommit) return Damaged();
    if (head.kind != Head::kArrays) {
      THRESHER_ASSIGN_OR_RETURN(Payload bytes, reader.Take(head));
      entries.push_back({static_cast<Head::Kind>(head.kind), std::move(bytes), head.number});
      continue;
    }
    if (!state.staging || state.position().job != 0 ||
        head.size_bytes != state.staging->size_bytes())
      return Damaged();
    THRESHER_RETURN_IF_ERROR(reader.TakeInto(state.staging->weights().bytes()));
  }
  return entries;
}

absl::Status Apply(const Entry& entry, KeptState& state) {
  switch (entry.kind) {
    case Head::kTensor: state.tensors[entry.number] = entry.bytes; break;
    case Head::kBulk: state.bulk = entry.bytes; break;
    case Head::kWeights: state.weights = entry.bytes; break;
    case Head::kProgram: state.program = entry.bytes; break;
    case Head::kCommit: return Parse(entry.bytes, state.header) ? absl::OkStatus() : Damaged();
    default: {
      THRESHER_ASSIGN_OR_RETURN(const Results results,
                                Results::Open(entry.bytes, state.config.shape));
      if (!state.staging) return Damaged();
      HostWeights& weights = state.staging->weights();
      weights.Apply(results, {0, weights.num_values()});
    }
  }
  return absl::OkStatus();
}

bool IsWhole(const KeptState& state) {
  const auto& prints = state.header.tensors();
  if (state.position().job == 0 || std::cmp_not_equal(prints.size(), NumUntrained(state.config)))
    return false;
  if (!state.staging) return state.weights.size() == TrainedBytes(state.config);
  return state.staging->weights().Fingerprint() == state.header.fingerprint();
}

}  // namespace

absl::StatusOr<Journal::Summary> Journal::Summarise(const std::string& path) {
  Summary summary;
  Reader reader;
  THRESHER_RETURN_IF_ERROR(reader.Open(path, summary.job));
  for (absl::StatusOr<Head> head; (head = reader.Next()).ok();) {
    if (head->kind != Head::kCommit) continue;
    const absl::StatusOr<Payload> bytes = reader.Take(*head);
    if (!bytes.ok() || !Parse(*bytes, summary.last)) break;
  }
  return summary;
}

absl::StatusOr<std::unique_ptr<KeptState>> Journal::Read() {
  size_bytes_ = 0;
  if (access(path_.c_str(), F_OK) != 0 && errno == ENOENT) return nullptr;
  wire::KeptJobHeader job;
  Reader reader;
  THRESHER_RETURN_IF_ERROR(reader.Open(path_, job));
  THRESHER_ASSIGN_OR_RETURN(Config config, ConfigOfSpec(job.name(), job.spec()));
  auto state = std::make_unique<KeptState>(std::move(config));
  while (true) {
    const absl::StatusOr<std::vector<Entry>> entries = ReadEntries(reader, *state);
    // Only the last write can have been cut short, and never the first.
    if (size_bytes_ > 0 && absl::IsDataLoss(entries.status())) break;
    THRESHER_RETURN_IF_ERROR(entries.status());
    for (const Entry& entry : *entries) THRESHER_RETURN_IF_ERROR(Apply(entry, *state));
    size_bytes_ = reader.offset();
  }
  if (!IsWhole(*state)) return Damaged();
  if (state->staging) state->staging->StartFrom(state->position());
  return state;
}

uint64_t Journal::BytesOf(const KeptState& state, const KeptState::Changes& changes) {
  uint64_t bytes =
      changes.all ? sizeof(Preamble) + kMaxReasonBytes + state.config.spec.ByteSizeLong() : 0;
  for (const Entry& entry : EntriesOf(state, changes))
    bytes += kEntryOverheadBytes + entry.bytes.size();
  return bytes;
}

absl::Status Journal::Append(const KeptState& state, const KeptState::Changes& changes) {
  const auto end = static_cast<off_t>(size_bytes_);
  if (truncate(path_.c_str(), end) != 0) return LastSystemError();
  File file = OpenFile(path_, "abe");
  if (!file) return LastSystemError();
  absl::Status status = WriteEntries(file.get(), EntriesOf(state, changes));
  if (status.ok() && (std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0))
    status = LastSystemError();
  file.reset();
  if (status.ok()) size_bytes_ += BytesOf(state, changes);
  // That only gives the room back, since a reader stops before what is cut short.
  if (!status.ok()) std::ignore = truncate(path_.c_str(), end);
  return status;
}

absl::Status Journal::Replace(const KeptState& state) {
  *job_.mutable_spec() = state.config.spec;
  std::vector<Entry> entries = EntriesOf(state, {});
  entries.insert(entries.begin(), {Head::kJob, Serialise(job_)});
  uint64_t written_bytes = 0;
  const auto write = [&](FILE* file) {
    const Preamble preamble = {kJournal.magic, kJournal.version};
    THRESHER_RETURN_IF_ERROR(CheckedFile(file).Write(&preamble, sizeof(preamble)));
    THRESHER_RETURN_IF_ERROR(WriteEntries(file, entries));
    written_bytes = static_cast<uint64_t>(ftello(file));
    return absl::OkStatus();
  };
  THRESHER_RETURN_IF_ERROR(ReplaceFile(path_, write));
  size_bytes_ = written_bytes;
  return absl::OkStatus();
}

}  // namespace thresher
