// The client's plain structs: its options, a step's stats and its state.
#pragma once

#include <nanobind/nanobind.h>

#include "thresher/option.h"

namespace thresher::python {

void BindRecords(nanobind::module_& module);

// Binds an Option as a plain attribute. Setting it counts as giving it.
template <typename Class, typename Options, typename T>
void BindOption(Class& bound, const char* name, Option<T> Options::*field) {
  bound.def_prop_rw(
      name, [field](const Options& options) { return *(options.*field); },
      [field](Options& options, T value) { options.*field = value; });
}

}  // namespace thresher::python
