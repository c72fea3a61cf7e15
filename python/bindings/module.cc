// thresher._core: the native part of the Python package. The public classes wrap it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "cli/flags.h"
#include "common/log.h"
#include "python/bindings/client.h"
#include "python/bindings/errors.h"
#include "python/bindings/follower.h"
#include "python/bindings/recipe.h"
#include "python/bindings/records.h"
#include "python/bindings/replica.h"
#include "thresher/keys.h"
#include "thresher/server.h"
#include "thresher/version.h"

namespace thresher::python {
namespace {

namespace nb = nanobind;

ServerOptions Quiet(ServerOptions options) {
  options.logger = WarningsOnlyLogger();
  return options;
}

struct PyServer {
  explicit PyServer(ServerOptions options)
      : server(Unwrap(Server::Start(Quiet(std::move(options))))),
        address(server->address()),
        metrics_address(server->metrics_address()) {}

  void Close() {
    std::optional<Server> stopping = std::exchange(server, std::nullopt);
    const nb::gil_scoped_release released;
    stopping.reset();
  }

  std::optional<Server> server;
  std::string address;
  std::string metrics_address;
};

int Main(const std::vector<nb::bytes>& arguments) {
  std::vector<const char*> argv = {"thresher"};
  for (const nb::bytes& argument : arguments) argv.push_back(argument.c_str());
  const nb::gil_scoped_release released;
  return cli::Main(argv);
}

void RaiseError(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("thresher._errors").attr("Error");
    const nb::object raised =
        type(error.what(), nb::arg("cause") = NameOf(error.fault.cause),
             nb::arg("rank") = error.fault.rank, nb::arg("shard") = error.fault.shard);
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

void Bind(nb::module_& module) {
  // A script may end with clients that a daemon thread or a reference cycle still holds.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = kVersion;
  module.attr("HAS_CUDA") = THRESHER_HAS_CUDA != 0;
  nb::register_exception_translator(RaiseError);
  module.def("main", Main, nb::arg("arguments"));
  module.def(
      "generate_keys",
      [] {
        const KeyPair keys = Unwrap(KeyPair::Generate());
        return std::pair(keys.public_key, keys.secret_key);
      },
      "A new public key and its secret key, as text.");
  nb::class_<ServerOptions>(module, "ServerOptions")
      .def(nb::init<>())
      .def_rw("listen", &ServerOptions::listen)
      .def_rw("metrics_listen", &ServerOptions::metrics_listen)
      .def_rw("key", &ServerOptions::key)
      .def_rw("allowed_keys", &ServerOptions::allowed_keys)
      .def_rw("keys_share_jobs", &ServerOptions::keys_share_jobs)
      .def_rw("insecure", &ServerOptions::insecure)
      .def_rw("max_jobs", &ServerOptions::max_jobs)
      .def_rw("max_buffered_bytes", &ServerOptions::max_buffered_bytes);
  nb::class_<PyServer>(module, "Server")
      .def(nb::init<ServerOptions>(), nb::arg("options"))
      .def_ro("address", &PyServer::address)
      .def_ro("metrics_address", &PyServer::metrics_address)
      .def("close", &PyServer::Close);
  BindRecords(module);
  BindClient(module);
  BindReplica(module);
  BindFollower(module);
  BindRecipe(module);
}

}  // namespace
}  // namespace thresher::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's signature.
NB_MODULE(_core, module) { thresher::python::Bind(module); }
