// What the vector code needs. It comes before any target pragma, so that shared inline functions stay
// portable.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "emulator/kernels.h"
#include "emulator/tables.h"

#define ANE_TRAIN_INLINE inline __attribute__((always_inline))

namespace ane_train::emulator {

using EightHalves = Half __attribute__((vector_size(16)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

}  // namespace ane_train::emulator
