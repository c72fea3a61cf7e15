#include "python/bindings/recipe.h"

#include "thresher/recipe.h"

namespace thresher::python {

namespace nb = nanobind;

void BindRecipe(nb::module_& module) {
  nb::class_<OptimizerSettings>(module, "OptimizerSettings")
      .def(nb::init<>())
      .def_rw("learning_rate", &OptimizerSettings::learning_rate)
      .def_rw("momentum", &OptimizerSettings::momentum)
      .def_rw("nesterov", &OptimizerSettings::nesterov);
  module.attr("HOOK_COMPRESSION") = kHookCompression;
  module.def("density_of", DensityOf, nb::arg("options"));
  module.def("adapt_sgd", AdaptSgd, nb::arg("dense"), nb::arg("options"));
  module.def("adapt_adam", AdaptAdam, nb::arg("dense"), nb::arg("options"));
}

}  // namespace thresher::python
