#include <pybind11/pybind11.h>

#include "host/blas.h"

namespace ane_train {
void bind_host(pybind11::module_& module) { module.def("load_blas", &load_blas); }
}  // namespace ane_train
