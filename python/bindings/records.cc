#include "python/bindings/records.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "absl/strings/str_format.h"
#include "common/job/job_spec.h"
#include "common/status.h"
#include "python/bindings/arrays.h"
#include "python/bindings/errors.h"
#include "thresher/client.h"
#include "worker/options/defaults.h"

namespace thresher::python {
namespace {

void BindOptions(nb::module_& module) {
  nb::class_<ClientOptions> options(module, "Options");
  options.def(nb::init<>())
      .def_rw("servers", &ClientOptions::servers)
      .def_rw("url", &ClientOptions::url)
      .def_rw("job", &ClientOptions::job)
      .def_rw("run", &ClientOptions::run)
      .def_rw("rank", &ClientOptions::rank)
      .def_rw("world_size", &ClientOptions::world_size)
      .def_rw("slice", &ClientOptions::slice)
      .def_rw("num_slices", &ClientOptions::num_slices)
      .def_rw("max_grad_norm", &ClientOptions::max_grad_norm)
      .def_rw("method", &ClientOptions::method)
      .def_rw("method_options", &ClientOptions::method_options)
      .def_rw("warmup_steps", &ClientOptions::warmup_steps)
      .def_rw("warmup_density", &ClientOptions::warmup_density)
      .def_rw("key", &ClientOptions::key)
      .def_rw("server_keys", &ClientOptions::server_keys)
      .def_rw("server_ranks", &ClientOptions::server_ranks)
      .def_rw("threads", &ClientOptions::threads)
      .def_rw("elastic", &ClientOptions::elastic)
      .def_rw("min_workers", &ClientOptions::min_workers)
      .def_prop_rw(
          "wire", [](const ClientOptions& o) { return NameOf(*o.wire); },
          [](ClientOptions& o, const std::string& name) { o.wire = Unwrap(ParseWireType(name)); })
      .def_prop_rw(
          "topology",
          [](const ClientOptions& o) { return o.topology == Topology::kMesh ? "mesh" : "servers"; },
          [](ClientOptions& o, const std::string& name) {
            o.topology = Unwrap(ParseTopology(name));
          });
  BindOption(options, "density", &ClientOptions::density);
  BindOption(options, "grain", &ClientOptions::grain);
  BindOption(options, "compression", &ClientOptions::compression);
  options.def("with_defaults_of_hook", &WithDefaultsOfHook);
  module.def("options_from_environment", &OptionsFromEnvironment);
  module.def("number_from_environment",
             [](const std::string& variable) { return Unwrap(NumberFromEnvironment(variable)); });
  module.def("launcher_number",
             [](const std::string& name) { return Unwrap(LauncherNumber(name)); });
  const auto in_seconds = [&](const char* name, auto field) {
    options.def_prop_rw(
        name,
        [field](const ClientOptions& o) { return absl::ToDoubleSeconds(absl::Duration(o.*field)); },
        [name, field](ClientOptions& o, double seconds) {
          if (std::isnan(seconds)) Check(Invalid("%s is nan; expected seconds", name));
          o.*field = absl::Seconds(seconds);
        });
  };
  in_seconds("timeout", &ClientOptions::timeout);
  in_seconds("heartbeat_timeout", &ClientOptions::heartbeat_timeout);
  in_seconds("close_timeout", &ClientOptions::close_timeout);
  in_seconds("grace", &ClientOptions::grace);
}

// Calls visit(name, member) for each field of StepStats, under its name in Python.
template <typename Visit>
void ForEachStat(Visit visit) {
  visit("step", &StepStats::step);
  visit("skipped", &StepStats::skipped);
  visit("selected", &StepStats::selected);
  visit("target", &StepStats::target);
  visit("density", &StepStats::density);
  visit("threshold", &StepStats::threshold);
  visit("load", &StepStats::load);
  visit("gradient_norm", &StepStats::gradient_norm);
  visit("mesh_rounds", &StepStats::mesh_rounds);
  visit("mesh_words", &StepStats::mesh_words);
  visit("sent_bytes", &StepStats::sent_bytes);
  visit("received_bytes", &StepStats::received_bytes);
  visit("blocked_seconds", &StepStats::blocked_time);
  visit("busy_seconds", &StepStats::busy_time);
  visit("select_seconds", &StepStats::select_time);
  visit("hidden_seconds", &StepStats::hidden_time);
  visit("exposed_seconds", &StepStats::exposed_time);
  visit("distance", &StepStats::distance);
  visit("workers", &StepStats::workers);
}

template <typename T>
T ToPython(T value) {
  return value;
}
double ToPython(absl::Duration time) { return absl::ToDoubleSeconds(time); }

template <typename T>
void FromPython(nb::handle value, T& field) {
  field = nb::cast<T>(value);
}
void FromPython(nb::handle value, absl::Duration& time) {
  time = absl::Seconds(nb::cast<double>(value));
}

void BindStats(nb::module_& module) {
  nb::class_<StepStats> stats(module, "StepStats", "What one step did.");
  ForEachStat([&](const char* name, auto field) {
    stats.def_prop_ro(name, [field](const StepStats& s) { return ToPython(s.*field); });
  });
  stats
      .def("__getstate__",
           [](const StepStats& s) {
             nb::dict state;
             ForEachStat([&](const char* name, auto field) { state[name] = ToPython(s.*field); });
             return state;
           })
      .def("__setstate__",
           [](StepStats& s, const nb::dict& state) {
             new (&s) StepStats();
             ForEachStat([&](const char* name, auto field) {
               if (state.contains(name)) FromPython(state[name], s.*field);
             });
           })
      .def("_of_slices",
           [](StepStats whole, uint64_t selected, uint64_t num_slices, uint64_t vector_size) {
             whole.selected = selected;
             whole.target *= num_slices;
             whole.density = static_cast<double>(selected) / static_cast<double>(vector_size);
             return whole;
           })
      .def("__repr__", [](const StepStats& s) {
        return absl::StrFormat(
            "StepStats(step=%d, skipped=%s, selected=%d, sent_bytes=%d, received_bytes=%d)", s.step,
            s.skipped ? "True" : "False", s.selected, s.sent_bytes, s.received_bytes);
      });
}

void BindState(nb::module_& module) {
  using Values = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
  nb::class_<ClientState>(module, "State")
      .def(nb::init<>())
      .def_rw("rank", &ClientState::rank)
      .def_rw("world_size", &ClientState::world_size)
      .def_rw("slice", &ClientState::slice)
      .def_rw("num_slices", &ClientState::num_slices)
      .def_rw("grain", &ClientState::grain)
      .def_static(
          "portable",
          [](const std::vector<ClientState>& all) { return Unwrap(ClientState::Portable(all)); })
      .def_rw("method", &ClientState::method)
      .def_rw("step", &ClientState::step)
      .def_rw("threshold", &ClientState::threshold)
      .def_rw("partition_begin", &ClientState::partition_begin)
      .def_rw("partition_end", &ClientState::partition_end)
      .def_rw("method_state", &ClientState::method_state)
      .def(
          "add_residual",
          [](ClientState& state, const std::string& name, const Values& values) {
            state.residuals.push_back({name, {values.data(), values.data() + values.size()}});
          },
          nb::arg("name"), nb::arg("values"))
      .def("take_residuals", [](ClientState& state) {
        nb::dict residuals;
        for (ClientState::Residual& residual : std::exchange(state.residuals, {})) {
          residuals[nb::cast(residual.name)] = nb::cast(ToNumPy(std::move(residual.values)));
        }
        return residuals;
      });
}

}  // namespace

void BindRecords(nb::module_& module) {
  BindOptions(module);
  BindStats(module);
  BindState(module);
}

}  // namespace thresher::python
