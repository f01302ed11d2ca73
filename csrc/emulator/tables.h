// The functions that the hardware computes from a table of 33 halves, with straight lines between them.
#pragma once

namespace ane_train::emulator {

enum class Table { exp, inverse, log, sqrt, rsqrt, tanh, sigmoid, silu };

// The function's result for each of the 65,536 halves, by their bits, before its last rounding.
// It is worked out on first use.
const float* results_of(Table);

}  // namespace ane_train::emulator
