#include <pybind11/pybind11.h>

namespace ane_train {
void bind_host(pybind11::module_& module);
void bind_emulator(pybind11::module_& module);
}  // namespace ane_train

PYBIND11_MODULE(_native, module) {
  ane_train::bind_host(module);
  ane_train::bind_emulator(module);
}
