#include "python/bindings/replica.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/job/job_spec.h"
#include "python/bindings/arrays.h"
#include "python/bindings/callbacks.h"
#include "python/bindings/guarded.h"
#include "python/bindings/records.h"
#include "thresher/replica.h"
#include "worker/replica/holding.h"

namespace thresher::python {
namespace {

// What it is called in errors, its DLPack capsule, and its stream.
using Exported = std::tuple<std::string, nb::handle, uintptr_t>;

// A TensorPart: its whole size, and a row of a beginning and a size for each run.
using Runs = nb::ndarray<const uint64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using Part = std::optional<std::tuple<uint64_t, Runs>>;

std::optional<TensorPart> ToTensorPart(const Part& given) {
  if (!given) return std::nullopt;
  const auto& [whole_size, runs] = *given;
  TensorPart part = {whole_size, {}};
  for (size_t row = 0; row < runs.shape(0); ++row)
    part.runs.push_back({runs(row, 0), runs(row, 1)});
  return part;
}

struct Borrowed {
  Borrowed() = default;
  explicit Borrowed(const std::vector<Exported>& exported) {
    for (const auto& [what, capsule, stream] : exported) {
      buffers.push_back(arrays.emplace_back(what, capsule, stream, /*written=*/true).buffer);
    }
  }

  std::vector<BorrowedArray> arrays;
  std::vector<Buffer> buffers;
};

// A Replica that keeps its weights alive.
class PyReplica : public Guarded<Replica> {
 public:
  PyReplica(ReplicaOptions options, const std::vector<std::string>& names,
            const std::vector<Exported>& exported, const std::vector<Part>& parts,
            nb::object handover, nb::object notes, nb::object untrained, nb::object gather)
      : Guarded("replica"),
        weights_(exported),
        callbacks_(std::move(handover), std::move(notes), std::move(untrained), std::move(gather)) {
    std::vector<Weights> weights;
    weights.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      weights.push_back({names[i], weights_.buffers.at(i), ToTensorPart(parts.at(i))});
    }
    options.site.gather = callbacks_.BindGather();
    options.interrupted = Interrupter();
    options.handover = callbacks_.BindHandover();
    options.notes = callbacks_.BindNotes();
    callbacks_.BindUntrained(options.model);
    held_.emplace(Checked(Watching([&] { return Replica::Create(options, weights); })));
  }
  ~PyReplica() override { held_.reset(); }

  // Unwraps the result of a call that may have reached a callback.
  void Checked(const absl::Status& status) {
    callbacks_.Rethrow(status);
    Check(status);
  }
  template <typename T>
  T Checked(absl::StatusOr<T> result) {
    Checked(result.status());
    return *std::move(result);
  }

  void Rebind(const std::vector<Exported>& exported) {
    Borrowed moved(exported);
    Check(Interruptibly([&](Replica& replica) { return replica.Rebind(moved.buffers); }));
    weights_ = std::move(moved);
  }

  StepStats BeforeStep(const std::vector<Exported>& exported, GradientNotes& notes) {
    const Borrowed gradients(exported);
    return Checked(Interruptibly(
        [&](Replica& replica) { return replica.BeforeStep(gradients.buffers, &notes); }));
  }

 private:
  void Release() override { weights_ = {}; }

  Borrowed weights_;
  Callbacks callbacks_;
};

// As a method of PyReplica, one of Replica's that returns a status or a value with one.
template <typename Result, typename... Arguments>
auto Blocking(Result (Replica::*method)(Arguments...)) {
  return [method](PyReplica& self, Arguments... arguments) {
    return self.Checked(
        self.Interruptibly([&](Replica& held) { return (held.*method)(arguments...); }));
  };
}

void BindOptions(nb::module_& module) {
  using Numbers = std::vector<uint64_t>;
  nb::class_<ModelTensor>(module, "ModelTensor")
      .def(
          "__init__",
          [](ModelTensor* self, std::vector<std::string> keys, Numbers shape, Numbers strides,
             std::string dtype, uint64_t size_bytes, uint64_t place_in_notes) {
            new (self) ModelTensor{std::move(keys),  std::move(shape), std::move(strides),
                                   std::move(dtype), size_bytes,       place_in_notes};
          },
          nb::arg("keys"), nb::arg("shape"), nb::arg("strides") = Numbers(), nb::arg("dtype") = "",
          nb::arg("size_bytes") = 0, nb::arg("place_in_notes") = 0)
      .def_ro("keys", &ModelTensor::keys)
      .def_ro("shape", &ModelTensor::shape)
      .def_ro("strides", &ModelTensor::strides)
      .def_ro("dtype", &ModelTensor::dtype)
      .def_ro("place_in_notes", &ModelTensor::place_in_notes);
  nb::class_<ReplicaOptions, ClientOptions> options(module, "ReplicaOptions");
  options.def(nb::init<>())
      .def_prop_rw(
          "send", [](const ReplicaOptions& o) { return NameOf(o.send); },
          [](ReplicaOptions& o, const std::string& name) { o.send = Unwrap(ParseSend(name)); })
      .def_prop_rw(
          "pace", [](const ReplicaOptions& o) { return NameOf(*o.pace); },
          [](ReplicaOptions& o, const std::string& name) { o.pace = Unwrap(ParsePace(name)); })
      .def_rw("max_megabits", &ReplicaOptions::max_megabits)
      .def_rw("samples", &ReplicaOptions::samples)
      .def_prop_rw(
          "delay", [](const ReplicaOptions& o) { return o.delay.value_or(0); },
          [](ReplicaOptions& o, int delay) { o.delay = delay; })
      .def_rw("layout", &ReplicaOptions::layout)
      .def_prop_rw(
          "round_trips", [](const ReplicaOptions& o) { return o.round_trips.value_or(0); },
          [](ReplicaOptions& o, int trips) { o.round_trips = trips; })
      .def_rw("starts_later", &ReplicaOptions::starts_later)
      .def_prop_rw(
          "started",
          [](const ReplicaOptions& o) {
            return absl::ToUnixMicros(o.started.value_or(absl::UnixEpoch()));
          },
          [](ReplicaOptions& o, int64_t micros) { o.started = absl::FromUnixMicros(micros); })
      .def("join_site",
           [](ReplicaOptions& o, int rank, int size, const std::string& host, double patience) {
             o.site = {rank, size, host, nullptr, absl::Seconds(patience)};
           })
      .def("describe_model",
           [](ReplicaOptions& o, std::map<std::string, ModelTensor> trained,
              std::vector<ModelTensor> untrained) {
             o.model.trained = std::move(trained);
             o.model.untrained = std::move(untrained);
           })
      .def_rw("syncs_edits", &ReplicaOptions::syncs_edits)
      .def_rw("offload", &ReplicaOptions::offload)
      .def_rw("check_replicas", &ReplicaOptions::check_replicas);
  module.attr("AUTO_COMPRESSION") = kAutoCompression;
  BindOption(options, "every", &ReplicaOptions::every);
  BindOption(options, "look_ahead", &ReplicaOptions::look_ahead);
  BindOption(options, "outer_lr", &ReplicaOptions::outer_lr);
  BindOption(options, "outer_momentum", &ReplicaOptions::outer_momentum);
  BindOption(options, "scale_outer_lr", &ReplicaOptions::scale_outer_lr);
  BindOption(options, "trend", &ReplicaOptions::trend);
  BindOption(options, "decay", &ReplicaOptions::decay);
  nb::class_<GradientNotes>(module, "GradientNotes")
      .def(nb::init<>())
      .def_rw("loss_scale", &GradientNotes::loss_scale)
      .def_rw("norm", &GradientNotes::norm)
      .def_rw("unused", &GradientNotes::unused)
      .def_prop_rw(
          "settings",
          [](const GradientNotes& n) { return nb::bytes(n.settings.data(), n.settings.size()); },
          [](GradientNotes& n, const nb::bytes& b) { n.settings.assign(b.c_str(), b.size()); });
}

void BindState(nb::module_& module) {
  using Values = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
  std::vector<std::string> kinds;
  kinds.reserve(kReplicaArrays.size());
  for (const auto& [kind, field] : kReplicaArrays) kinds.emplace_back(kind);
  module.attr("REPLICA_ARRAYS") = kinds;
  nb::class_<ReplicaState::Changes>(module, "Changes")
      .def_rw("usual", &ReplicaState::Changes::usual)
      .def_rw("unjudged", &ReplicaState::Changes::unjudged)
      .def_rw("broken", &ReplicaState::Changes::broken)
      .def_rw("edits", &ReplicaState::Changes::edits);
  nb::class_<ReplicaState>(module, "ReplicaState")
      .def(nb::init<>())
      .def_prop_rw(
          "send", [](const ReplicaState& s) { return NameOf(s.send); },
          [](ReplicaState& s, const std::string& name) { s.send = Unwrap(ParseSend(name)); })
      .def_rw("step", &ReplicaState::step)
      .def_rw("due", &ReplicaState::due)
      .def_rw("job", &ReplicaState::job)
      .def_rw("job_id", &ReplicaState::job_id)
      .def_rw("changes", &ReplicaState::changes)
      .def_rw("rows_dealt", &ReplicaState::rows_dealt)
      .def_rw("share", &ReplicaState::share)
      .def_rw("site_rank", &ReplicaState::site_rank)
      .def_rw("site_size", &ReplicaState::site_size)
      .def_rw("advance_rate", &ReplicaState::advance_rate)
      .def_prop_rw(
          "selection",
          [](const ReplicaState& s) { return nb::bytes(s.selection.data(), s.selection.size()); },
          [](ReplicaState& s, const nb::bytes& b) { s.selection.assign(b.c_str(), b.size()); })
      .def_rw("exchange", &ReplicaState::exchange)
      .def_static(
          "portable",
          [](const std::vector<ReplicaState>& all) { return Unwrap(ReplicaState::Portable(all)); })
      .def("add_tensor",
           [](ReplicaState& state, const std::string& name,
              const std::vector<std::optional<Values>>& arrays) {
             ReplicaState::Arrays& tensor = state.tensors.emplace_back(ReplicaState::Arrays{name});
             for (size_t i = 0; const auto& [kind, field] : kReplicaArrays) {
               const std::optional<Values>& values = arrays.at(i++);
               if (values) (tensor.*field).assign(values->data(), values->data() + values->size());
             }
           })
      .def("take_arrays", [](ReplicaState& state) {
        const uint32_t present = Unwrap(ArraysIn(state));
        nb::dict all;
        for (size_t i = 0; const auto& [kind, field] : kReplicaArrays) {
          if ((present >> i++ & 1) == 0) continue;
          const nb::dict arrays = all[kind] = nb::dict();
          for (ReplicaState::Arrays& tensor : state.tensors) {
            arrays[nb::cast(tensor.name)] = nb::cast(ToNumPy(std::move(tensor.*field)));
          }
        }
        return all;
      });
}

}  // namespace

void BindReplica(nb::module_& module) {
  BindOptions(module);
  BindState(module);
  nb::enum_<Replica::Outcome>(module, "Outcome")
      .value("NOTHING", Replica::Outcome::kNothing)
      .value("STARTED", Replica::Outcome::kStarted)
      .value("MOVED", Replica::Outcome::kMoved)
      .value("REVERTED", Replica::Outcome::kReverted)
      .value("EDITED", Replica::Outcome::kEdited);
  nb::enum_<MergeRule>(module, "Merge")
      .value("SPARSE", MergeRule::kSparse)
      .value("FIRST", MergeRule::kFirst)
      .value("MEAN", MergeRule::kMean);
  nb::enum_<Handover::Part>(module, "Part")
      .value("BULK", Handover::Part::kBulk)
      .value("STEP", Handover::Part::kStep)
      .value("WHOLE", Handover::Part::kWhole);
  using Bytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;
  using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
  nb::class_<PyReplica>(module, "Replica")
      .def(nb::init<ReplicaOptions, const std::vector<std::string>&, const std::vector<Exported>&,
                    const std::vector<Part>&, nb::object, nb::object, nb::object, nb::object>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg().none())
      .def("rebind", &PyReplica::Rebind)
      .def("before_step", &PyReplica::BeforeStep)
      .def("after_step", Blocking(&Replica::AfterStep))
      .def("set_samples", Blocking(&Replica::SetSamples))
      .def("log",
           [](PyReplica& self, const std::string& name, double value) {
             Check(self.With([&](Replica& r) { return r.Log(name, value); }));
           })
      .def("limit_rates",
           [](PyReplica& self, std::vector<float> rates) {
             return self.Interruptibly([&](Replica& r) {
               r.LimitRates(rates);
               return rates;
             });
           })
      .def("draw_rows",
           [](PyReplica& self, uint64_t count, uint64_t most_ahead) {
             const Replica::Rows rows = Blocking(&Replica::DrawRows)(self, count, most_ahead);
             return std::tuple(rows.first, rows.count);
           })
      .def("begin_sync",
           [](PyReplica& self, MergeRule merge, bool last, bool asks_to_stop) {
             Blocking (&Replica::BeginSync)(self, {merge, last, asks_to_stop});
           })
      .def("end_sync", Blocking(&Replica::EndSync))
      .def("save_progress", Blocking(&Replica::SaveProgress))
      .def("save_array",
           [](PyReplica& self, size_t tensor, size_t kind) {
             return ToNumPy(
                 Blocking(&Replica::SaveArray)(self, tensor, kReplicaArrays.at(kind).second));
           })
      .def("restart", Blocking(&Replica::Restart))
      .def("show_shared_weights", Blocking(&Replica::ShowSharedWeights))
      .def("show_own_weights", Blocking(&Replica::ShowOwnWeights))
      .def("save_state", Blocking(&Replica::SaveState))
      .def("save_portable_state", Blocking(&Replica::SavePortableState))
      .def("load_state", Blocking(&Replica::LoadState))
      .def(
          "broadcast",
          [](PyReplica& self, const Bytes& bytes) {
            Blocking (&Replica::Broadcast)(
                self, std::as_writable_bytes(std::span(bytes.data(), bytes.size())));
          },
          nb::arg().noconvert())
      .def(
          "average",
          [](PyReplica& self, const Floats& values) {
            Blocking (&Replica::Average)(self, {values.data(), values.size()});
          },
          nb::arg().noconvert())
      .def("progress",
           [](PyReplica& self) {
             return self.With([](Replica& r) {
               return std::tuple(r.step(), r.stats(), r.sent_bytes(), r.received_bytes(),
                                 r.workers(), r.member(), r.stop_requested(), r.left_out(),
                                 r.skipped_steps(), r.finished());
             });
           })
      .def("format",
           [](PyReplica& self) {
             return self.With([](Replica& r) {
               return std::tuple(r.density(), r.grain(), std::string(NameOf(r.wire())),
                                 std::string(NameOf(r.pace())));
             });
           })
      .def("leave",
           [](PyReplica& self) {
             self.Interruptibly([](Replica& r) {
               r.Close();
               return true;
             });
           })
      .def("close", [](PyReplica& self, const std::string& failure) { self.Close(failure); });
}

}  // namespace thresher::python
