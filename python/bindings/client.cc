#include "python/bindings/client.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "common/job/job_spec.h"
#include "common/status.h"
#include "python/bindings/arrays.h"
#include "python/bindings/errors.h"
#include "python/bindings/guarded.h"
#include "thresher/client.h"

namespace thresher::python {
namespace {

using NamedSizes = std::vector<std::pair<std::string, uint64_t>>;

// A Client that keeps pushed arrays alive.
class PyClient : public Guarded<Client> {
 public:
  PyClient(ClientOptions options, const NamedSizes& sizes) : Guarded("client") {
    std::vector<Tensor> tensors;
    for (const auto& [name, size] : sizes) tensors.push_back({name, size});
    options.interrupted = Interrupter();
    held_.emplace(Unwrap(Client::Create(options, std::move(tensors))));
  }
  ~PyClient() override { held_.reset(); }  // Before the arrays, which it may be reading.

  void Push(const std::vector<size_t>& tensors, const std::string& what, nb::handle capsule,
            uintptr_t stream, bool weights) {
    BorrowedArray array(what, capsule, stream, /*written=*/!weights);
    Check(Interruptibly([&](Client& client) {
      return weights ? client.PushWeights(tensors, array.buffer)
                     : client.Push(tensors, array.buffer);
    }));
    borrowed_.push_back(std::move(array));
  }

  // Returns false, having pushed nothing, unless every array is fit to be written in place.
  bool PushAll(const nb::list& arrays, uintptr_t stream) {
    BorrowedArrays all;
    if (!all.Borrow(arrays, stream)) return false;
    Check(Interruptibly([&](Client& client) { return client.PushAll(all.buffers()); }));
    whole_ = std::move(all);
    return true;
  }

  void Start() {
    Check(With([](Client& client) { return client.Start(); }));
    started_ = true;
  }

  StepStats Wait(Watch watch) {
    const absl::StatusOr<StepStats> stats = Interruptibly(
        [this](Client& client) {
          started_ = false;
          return client.Wait();
        },
        watch);
    // Whatever its code, this is not the fault of an argument.
    if (!stats.ok()) throw Error(stats.status());
    Release();
    return *stats;
  }

  void CancelStep() {
    if (started_) throw Error(Precondition("an exchange has been started; wait for it first"));
    With([](Client& client) { client.CancelStep(); });
    Release();
  }

 private:
  void Release() override {
    borrowed_.clear();
    whole_ = {};
  }

  std::vector<BorrowedArray> borrowed_;
  BorrowedArrays whole_;
  std::atomic<bool> started_ = false;
};

}  // namespace

void BindClient(nb::module_& module) {
  nb::enum_<Watch>(module, "Watch")
      .value("NOTHING", Watch::kNothing)
      .value("HANDLERS", Watch::kHandlers)
      .value("SIGINT", Watch::kSigint);
  nb::class_<PyClient>(module, "Client")
      .def(nb::init<ClientOptions, const NamedSizes&>(), nb::arg("options"), nb::arg("tensors"))
      .def("push", &PyClient::Push, nb::arg("tensors"), nb::arg("what"), nb::arg("capsule"),
           nb::arg("stream"), nb::arg("weights"))
      .def("needs_weights",
           [](PyClient& self) { return self.With([](Client& c) { return c.needs_weights(); }); })
      .def("push_all", &PyClient::PushAll, nb::arg("arrays"), nb::arg("stream"))
      .def("format",
           [](PyClient& self) {
             return self.With([](Client& c) {
               return std::tuple(c.density(), c.grain(), std::string(NameOf(c.wire())));
             });
           })
      .def("start", &PyClient::Start)
      .def("wait", &PyClient::Wait, nb::arg("watch"))
      .def("cancel_step", &PyClient::CancelStep)
      .def("close", [](PyClient& self, const std::string& failure) { self.Close(failure); })
      .def("mark_unused",
           [](PyClient& self, size_t tensor) {
             Check(self.With([&](Client& c) { return c.MarkUnused(tensor); }));
           })
      .def("set_gradient_norm",
           [](PyClient& self, double norm) {
             Check(self.With([&](Client& c) { return c.SetGradientNorm(norm); }));
           })
      .def("set_loss_scale",
           [](PyClient& self, double scale) {
             Check(self.With([&](Client& c) { return c.SetLossScale(scale); }));
           })
      .def(
          "residual",
          [](PyClient& self, const std::string& name) {
            return ToNumPy(Unwrap(self.Interruptibly([&](Client& c) { return c.Residual(name); })));
          })
      .def("leave",
           [](PyClient& self) {
             self.Interruptibly([](Client& c) {
               c.Close();
               return true;
             });
           })
      .def("save_progress",
           [](PyClient& self) {
             return Unwrap(self.With([](Client& c) { return c.SaveProgress(); }));
           })
      .def("save_state",
           [](PyClient& self) {
             return Unwrap(self.Interruptibly([](Client& c) { return c.SaveState(); }));
           })
      .def("load_state", [](PyClient& self, const ClientState& state) {
        Check(self.Interruptibly([&](Client& c) { return c.LoadState(state); }));
      });
}

}  // namespace thresher::python
