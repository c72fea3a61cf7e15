#include "python/bindings/follower.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings/callbacks.h"
#include "python/bindings/guarded.h"
#include "worker/io/follower.h"
#include "worker/replica/model_tensors.h"

namespace thresher::python {
namespace {

namespace nb = nanobind;

// As Guarded holds it.
struct Held {
  // A forked child has a copy of the follower, but not its thread.
  ~Held() {
    if (!owner.IsThisOne()) std::ignore = follower.release();
  }
  Held(Held&&) = default;
  Held& operator=(Held&&) = default;
  explicit Held(std::unique_ptr<Follower> made) : follower(std::move(made)) {}

  static void NoteFailure(const std::string& /*reason*/) {}

  std::unique_ptr<Follower> follower;
  OwningProcess owner;
  Position read = {};  // Of the weights that the program has.
};

class PyFollower : public Guarded<Held> {
 public:
  explicit PyFollower(ClientOptions options) : Guarded("follower") {
    options.interrupted = Interrupter();
    held_.emplace(Unwrap(Watching([&] { return Follower::Connect(options); })));
  }

  // The model's tensors, and how many of them are trained.
  std::tuple<std::vector<ModelTensor>, size_t> Describe() {
    return With([](Held& held) {
      const Config& config = held.follower->config();
      std::vector<ModelTensor> tensors;
      for (const wire::ModelTensor& each : config.spec.replication().model()) {
        tensors.push_back({{each.keys().begin(), each.keys().end()},
                           {each.shape().begin(), each.shape().end()},
                           {each.strides().begin(), each.strides().end()},
                           each.dtype(),
                           each.size_bytes(),
                           each.place_in_notes()});
      }
      return std::tuple(std::move(tensors), config.layout.tensors().size());
    });
  }

  // Calls write(number, bytes) for each tensor that has changed, and then note(topic, values, data)
  // for each note. Returns whether there was any, the step, and whether that is the job's last.
  std::tuple<bool, uint64_t, bool> Refresh(const nb::object& write, const nb::object& note) {
    Callbacks callbacks{nb::none(), nb::none(), nb::none(), nb::none()};
    bool changed = false;
    const auto give = [&](size_t number, std::span<const uint8_t> bytes) {
      changed = true;
      return callbacks.Calling([&] {
        write(number, Callbacks::Lend(bytes.data(), bytes.size()));
        return absl::OkStatus();
      });
    };
    const auto read = [&](Mirror& mirror, Position& had) {
      const size_t num_trained = mirror.config().layout.tensors().size();
      std::vector<uint8_t> room;
      const bool has_moved = mirror.TakeMoved();
      for (size_t tensor = 0; has_moved && tensor < num_trained; ++tensor) {
        THRESHER_RETURN_IF_ERROR(give(tensor, mirror.Weights(tensor, room)));
      }
      had = mirror.position();
      for (const auto& [number, bytes] : mirror.TakeTensors())
        THRESHER_RETURN_IF_ERROR(give(num_trained + number, bytes.bytes()));
      for (const wire::Note& each : mirror.TakeNotes()) {
        THRESHER_RETURN_IF_ERROR(callbacks.Calling([&] {
          note(each.topic(), ToNumPy(std::vector(each.values().begin(), each.values().end())),
               nb::bytes(each.data().data(), each.data().size()));
          return absl::OkStatus();
        }));
      }
      return absl::OkStatus();
    };
    uint64_t step = 0;
    bool finished = false;
    const absl::Status status = Interruptibly([&](Held& held) {
      if (!held.owner.IsThisOne())
        return Precondition("a follower cannot be used in a forked child");
      absl::Status refreshed =
          held.follower->Refresh([&](Mirror& mirror) { return read(mirror, held.read); }).status();
      step = held.read.trained;
      finished = held.follower->finished();
      return refreshed;
    });
    callbacks.Rethrow(status);
    Check(status);
    return {changed, step, finished};
  }

 private:
  void Release() override {}
};

}  // namespace

void BindFollower(nb::module_& module) {
  nb::class_<PyFollower>(module, "Follower")
      .def(nb::init<ClientOptions>())
      .def("describe", &PyFollower::Describe)
      .def("start",
           [](PyFollower& self, std::map<uint32_t, uint64_t> fingerprints) {
             self.With([&](Held& held) {
               held.follower->Start({.fingerprints = std::move(fingerprints)});
               return true;
             });
           })
      .def("refresh", &PyFollower::Refresh)
      .def("received_bytes",
           [](PyFollower& self) {
             return self.With([](Held& held) { return held.follower->received_bytes(); });
           })
      .def("close", [](PyFollower& self) { self.Close(""); });
}

}  // namespace thresher::python
