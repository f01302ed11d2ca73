// What the vector code needs. It comes before any target pragma, so that shared inline functions stay
// portable.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "emulator/kernels.h"

#define ANE_TRAIN_INLINE inline __attribute__((always_inline))

namespace ane_train::emulator {

using EightHalves = Half __attribute__((vector_size(16)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The hardware's sigmoid interpolates between 33 knots and is flat outside them. Their spacing is not
// published; even spacing gives a worst error of 0.0039, against the 0.0034 that was measured.
inline float table_sigmoid(float x) {
  constexpr int kSegments = 32;
  constexpr float kLow = -9.94f, kHigh = 8.32f, kStep = (kHigh - kLow) / kSegments;
  static const auto knots = [] {
    std::array<float, kSegments + 1> values;
    for (int i = 0; i <= kSegments; ++i) values[i] = float(1 / (1 + std::exp(-(kLow + double(kStep) * i))));
    return values;
  }();
  const float position = x > kLow ? (std::min(x, kHigh) - kLow) / kStep : 0.0f;
  const int segment = std::min(int(position), kSegments - 1);
  return knots[segment] + (position - float(segment)) * (knots[segment + 1] - knots[segment]);
}

}  // namespace ane_train::emulator
