#include "worker/io/site.h"

#include "common/job/limits.h"
#include "common/net/clock.h"
#include "common/net/sockets.h"
#include "common/process.h"
#include "worker/options/defaults.h"
#include "worker/replica/options.h"
#include "worker/state/carried_state.h"

namespace thresher {
namespace {

// A status, and then the packet's bytes if there is one.
Packet Wrap(const absl::StatusOr<Packet>& packet) {
  return Packet::Of(packet.status(), BytesIfAny(packet));
}

absl::StatusOr<Packet> Unwrap(Packet& wrapped, uint32_t rank) {
  absl::Status status;
  std::vector<uint8_t> bytes;
  THRESHER_RETURN_IF_ERROR(wrapped.Take(status, bytes));
  THRESHER_RETURN_IF_ERROR(WithContext(status, absl::StrFormat("rank %d of this site", rank)));
  return Packet(std::move(bytes));
}

absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

absl::Status TooLate(uint32_t rank, absl::string_view what, absl::Duration limit) {
  return RankOfSite(rank, absl::StrCat("has not ", what, " within ", absl::FormatDuration(limit)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Site>> Site::Connect(const ReplicaOptions& options) {
  const SiteOptions& site = options.site;
  if (std::cmp_greater(site.size, kMaxRanksOfSite) || site.rank < 0 || site.rank >= site.size) {
    return Invalid("site.rank is %d and site.size is %d; expected 0 <= rank < size <= %d",
                   site.rank, site.size, kMaxRanksOfSite);
  }
  if (!site.gather) return Invalid("a site of several ranks needs site.gather");
  THRESHER_ASSIGN_OR_RETURN(auto links, SiteLinks::Connect(site, HeartbeatTimeoutOf(options)));
  return std::unique_ptr<Site>(new Site(options, std::move(links)));
}

Site::~Site() {
  stopping_ = true;
  if (answering_.joinable()) answering_.join();
}

absl::StatusOr<std::vector<Packet>> Site::Meet(absl::string_view call,
                                               absl::StatusOr<Packet> notes) {
  links_->calls_begun() = ++num_calls_;
  const absl::Time deadline = MonotonicNow() + options_.site.patience;
  absl::Status status = notes.status();
  std::vector<Packet> all = {std::move(notes).value_or(Packet())};
  for (uint32_t rank = 1; rank < size(); ++rank) {
    const auto keep_waiting = [&] {
      if (MonotonicNow() < deadline) return CheckInterrupt();
      return TooLate(rank, absl::StrCat("called ", call), options_.site.patience);
    };
    THRESHER_ASSIGN_OR_RETURN(Packet packet,
                              links_->Receive(SiteLinks::kCalls, rank, keep_waiting));
    std::string other;
    status.Update(packet.Take(other));
    if (other != call) {
      status.Update(
          Precondition("rank %d of this site has called %s, and the first rank %s; make "
                       "each call on every rank",
                       rank, other, call));
    }
    absl::StatusOr<Packet> theirs = Unwrap(packet, rank);
    status.Update(theirs.status());
    all.push_back(std::move(theirs).value_or(Packet()));
  }
  THRESHER_RETURN_IF_ERROR(status);
  return all;
}

void Site::Return(const Packet& results) {
  const Packet packet = Packet::Of(Order::kReturn, results.bytes());
  for (uint32_t rank = 1; rank < size(); ++rank) links_->Send(SiteLinks::kCalls, rank, packet);
}

absl::StatusOr<Packet> Site::Follow(absl::string_view call, const absl::StatusOr<Packet>& notes) {
  THRESHER_RETURN_IF_ERROR(links_->health());
  ++handoffs_;
  links_->Send(SiteLinks::kCalls, 0, Packet::Of(call, notes.status(), BytesIfAny(notes)));
  ++num_calls_;
  // Once the first rank is in the call, each of its waits has a deadline.
  const absl::Time deadline = MonotonicNow() + options_.site.patience;
  const auto keep_waiting = [&] {
    if (MonotonicNow() < deadline || links_->calls_begun() >= num_calls_) return CheckInterrupt();
    return TooLate(0, absl::StrCat("called ", call), options_.site.patience);
  };
  while (true) {
    THRESHER_ASSIGN_OR_RETURN(Packet packet, links_->Receive(SiteLinks::kCalls, 0, keep_waiting));
    ++handoffs_;
    Order order = {};
    THRESHER_RETURN_IF_ERROR(packet.Take(order));
    if (order == Order::kReturn) {
      std::vector<uint8_t> results;
      THRESHER_RETURN_IF_ERROR(packet.Take(results));
      return Packet(std::move(results));
    }
    if (order == Order::kClosed) {
      first_has_closed_ = true;
      continue;
    }
    const absl::Status status = Obey(order, packet);
    ++handoffs_;
    links_->Send(SiteLinks::kCalls, 0, Packet::Of(status, std::string()));
    if (!status.ok() && IsFatal(order)) return links_->Break(status);
  }
}

template <typename Own>
auto Site::WithOthers(absl::FunctionRef<Packet(uint32_t)> order, Own own) -> decltype(own()) {
  for (uint32_t rank = 1; rank < size(); ++rank) links_->Send(SiteLinks::kCalls, rank, order(rank));
  auto result = own();
  absl::Status status = StatusOf(result);
  const absl::Time deadline = MonotonicNow() + options_.site.patience;
  for (uint32_t rank = 1; rank < size(); ++rank) {
    const auto keep_waiting = [&] {
      if (MonotonicNow() < deadline) return CheckInterrupt();
      return TooLate(rank, "answered", options_.site.patience);
    };
    THRESHER_ASSIGN_OR_RETURN(Packet packet,
                              links_->Receive(SiteLinks::kCalls, rank, keep_waiting));
    status.Update(Unwrap(packet, rank).status());
  }
  THRESHER_RETURN_IF_ERROR(status);
  return result;
}

absl::StatusOr<Site::Whole> Site::LayOut(std::vector<Packet>& notes) {
  for (Packet& description : notes) THRESHER_RETURN_IF_ERROR(parts_.Add(description));
  THRESHER_ASSIGN_OR_RETURN(Config config, ReplicaConfig(options_, parts_.tensors()));
  config.site_health = [this] { return links_->health(); };
  const uint32_t grain = config.shape.grain();
  THRESHER_ASSIGN_OR_RETURN(std::vector<Segment> segments, parts_.Cut(config.layout, grain));
  const CudaOptions whole = CudaOptionsFor(config);
  const auto order = [&](uint32_t rank) {
    std::vector<Segment> held;
    std::ranges::copy_if(segments, std::back_inserter(held),
                         [rank](const Segment& each) { return each.rank == rank; });
    return Packet::Of(Order::kLayOut, held, places(rank), whole.num_grains, grain, whole.selected,
                      whole.pieces);
  };
  Packet own = order(0);
  Order same = {};
  THRESHER_RETURN_IF_ERROR(own.Take(same));
  THRESHER_RETURN_IF_ERROR(WithOthers(order, [&] { return MakePart(own); }));
  auto backend =
      std::make_unique<SiteBackend>(parts_.tensors(), config.layout, config.shape.num_grains(),
                                    grain, std::move(segments), std::bind_front(&Site::Ask, this));
  return Whole{std::move(config), std::move(backend)};
}

absl::Status Site::MakePart(Packet& arguments) {
  std::vector<Segment> segments;
  CudaOptions own = {.offload = options_.offload, .timeout = options_.timeout};
  uint64_t all_grains = 0;
  THRESHER_RETURN_IF_ERROR(
      arguments.Take(segments, own_places_, all_grains, own.grain, own.selected, own.pieces));
  own.num_grains = SitePart::CountGrains(segments, own.grain);
  own.selected = std::min(own.num_grains, 2 * MulDiv(own.selected, own.num_grains, all_grains) + 1);
  own.pieces += segments.size();
  own.wire = WireType::kFloat32;

  std::vector<Tensor> tensors;
  std::vector<Buffer> buffers;
  for (const Weights& each : *weights_) {
    tensors.push_back({each.name, each.buffer.size});
    buffers.push_back(each.buffer);
  }
  std::vector<std::vector<Range>> runs(tensors.size());
  for (const Segment& segment : segments) {
    std::vector<Range>& own_runs = runs[segment.tensor];
    if (own_runs.empty() || own_runs.back().end != segment.local)
      own_runs.push_back({segment.local});
    own_runs.back().end = segment.Local(segment.values.end);
  }
  THRESHER_ASSIGN_OR_RETURN(auto backend, MakeBackend(DeviceOf(buffers), own, options_.threads));
  part_.emplace(std::move(backend), std::move(segments));
  holding_.emplace(part_->backend(), Layout(std::move(tensors)), std::move(runs));
  THRESHER_RETURN_IF_ERROR(holding_->Bind(buffers));
  part_->Bind(SiteAddress::kWeights, buffers);
  if (!is_first()) answering_ = std::thread(&Site::AnswerPasses, this);
  return absl::OkStatus();
}

ReplicaOptions Site::OptionsForAll() {
  // Wraps a function, whose arguments `pack` makes into an order.
  const auto share = [this](auto& function, auto pack) {
    if (!function) return;
    function = [this, pack, own = function](const auto&... arguments) {
      return this->WithOthers([&](uint32_t) { return pack(arguments...); },
                              [&] { return own(arguments...); });
    };
  };
  const auto as = [](Order order) {
    return [order](const auto&... arguments) { return Packet::Of(order, arguments...); };
  };
  ReplicaOptions all = options_;
  share(all.handover.save, as(Order::kSave));
  share(all.handover.load, as(Order::kLoad));
  share(all.handover.describe, as(Order::kDescribe));
  share(all.model.fingerprints, as(Order::kFingerprints));
  share(all.model.read, as(Order::kReadTensor));
  share(all.model.write, as(Order::kWriteTensor));
  share(all.notes.write, as(Order::kWriteNote));
  share(all.notes.read, [](const Note& note) {
    return Packet::Of(Order::kReadNote, note.topic, note.values, note.data);
  });
  return all;
}

absl::Status Site::LoadValues(const Sharing& sharing) {
  const auto order = [&](uint32_t) { return Packet::Of(Order::kLoadValues, sharing); };
  return WithOthers(order, [&] {
    Packet own = Packet::Of(sharing);
    return Obey(Order::kLoadValues, own);
  });
}

absl::Status Site::Obey(Order order, Packet& arguments) {
  const auto call = [&](const auto& function, auto... each) {
    THRESHER_RETURN_IF_ERROR(arguments.Take(each...));
    return function ? StatusOf(function(each...)) : absl::OkStatus();
  };
  switch (order) {
    case Order::kLayOut: return MakePart(arguments);
    case Order::kLoadValues: {
      Sharing sharing;
      THRESHER_RETURN_IF_ERROR(arguments.Take(sharing));
      return WithPart([&](Holding& holding, SitePart& part) {
        return holding.Load(part.Localize(sharing), *state_);
      });
    }
    case Order::kSave: return call(options_.handover.save, Handover::Part(), std::string());
    case Order::kLoad: return call(options_.handover.load, Handover::Part(), std::string());
    case Order::kDescribe: return call(options_.handover.describe);
    case Order::kFingerprints: return call(options_.model.fingerprints);
    case Order::kReadTensor: return call(options_.model.read, uint64_t{0});
    case Order::kWriteTensor: return call(options_.model.write, uint64_t{0}, std::string());
    case Order::kWriteNote: return call(options_.notes.write, uint64_t{0});
    default: {
      Note note;
      THRESHER_RETURN_IF_ERROR(arguments.Take(note.topic, note.values, note.data));
      return options_.notes.read ? options_.notes.read(note) : absl::OkStatus();
    }
  }
}

absl::StatusOr<std::vector<Packet>> Site::Ask(absl::FunctionRef<const Packet&(uint32_t)> request) {
  THRESHER_RETURN_IF_ERROR(links_->health());
  for (uint32_t rank = 1; rank < size(); ++rank)
    links_->Send(SiteLinks::kPasses, rank, request(rank));
  Packet own_request = request(0);
  absl::StatusOr<Packet> own = part_->Answer(own_request);
  absl::Status status = own.status();
  std::vector<Packet> answers;
  answers.push_back(std::move(own).value_or(Packet()));
  const absl::Time deadline = MonotonicNow() + options_.timeout;
  for (uint32_t rank = 1; rank < size(); ++rank) {
    const auto keep_waiting = [&] {
      return MonotonicNow() < deadline ? absl::OkStatus()
                                       : TooLate(rank, "answered", options_.timeout);
    };
    THRESHER_ASSIGN_OR_RETURN(Packet packet,
                              links_->Receive(SiteLinks::kPasses, rank, keep_waiting));
    absl::StatusOr<Packet> answer = Unwrap(packet, rank);
    status.Update(answer.status());
    answers.push_back(std::move(answer).value_or(Packet()));
  }
  THRESHER_RETURN_IF_ERROR(status);
  return answers;
}

void Site::AnswerPasses() {
  BlockSignals();
  on_own_thread = true;
  const auto keep_waiting = [&] {
    if (!stopping_) return absl::OkStatus();
    return RankOfSite(static_cast<uint32_t>(options_.site.rank), "has closed its replica");
  };
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!stopping_) {
    absl::StatusOr<Packet> request = links_->Receive(SiteLinks::kPasses, 0, keep_waiting);
    if (!request.ok()) return;
    if (!lock) lock.lock();
    ++handoffs_;
    const Packet answer = Wrap(part_->Answer(*request));
    ++handoffs_;
    links_->Send(SiteLinks::kPasses, 0, answer);
    if (!part_->is_scaled()) lock.unlock();
  }
}

void Site::NoteClosed() {
  if (std::exchange(first_has_closed_, true) || has_failed_) return;
  if (is_first()) {
    for (uint32_t rank = 1; rank < size(); ++rank) {
      links_->Send(SiteLinks::kCalls, rank, Packet::Of(Order::kClosed));
    }
    return;
  }
  // The first rank may itself wait for that long.
  const absl::Time deadline = MonotonicNow() + 2 * options_.close_timeout + absl::Seconds(1);
  const auto keep_waiting = [&] {
    if (MonotonicNow() < deadline) return CheckInterrupt();
    return RankOfSite(static_cast<uint32_t>(options_.site.rank), "has closed its replica");
  };
  if (links_->health().ok()) links_->Receive(SiteLinks::kCalls, 0, keep_waiting).IgnoreError();
}

void Site::NoteFailure(const std::string& reason) {
  has_failed_ = true;
  const auto rank = static_cast<uint32_t>(options_.site.rank);
  links_->Break(RankOfSite(rank, absl::StrCat("has failed: ", reason))).IgnoreError();
}

absl::Status Site::CheckInterrupt() const {
  const bool interrupted = options_.interrupted && options_.interrupted();
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

}  // namespace thresher
