#include "emulator/vector/prelude.h"

namespace ane_train::emulator {
namespace {

constexpr char kName[] = "portable";
constexpr Index kLanes = 4, kTileRows = 6, kTileVectors = 2;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

ANE_TRAIN_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
// As in every instruction set, these give b when a is NaN.
ANE_TRAIN_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
ANE_TRAIN_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

Floats widen(const Half* from) {
  return Floats{half_to_float(from[0]), half_to_float(from[1]), half_to_float(from[2]),
                half_to_float(from[3])};
}

void narrow(Floats x, Half* to) {
  for (Index lane = 0; lane < kLanes; ++lane) to[lane] = float_to_half(x[lane]);
}

Floats nearest_half(Floats x) {
  Half halves[kLanes];
  narrow(x, halves);
  return widen(halves);
}

void widen_eight(EightHalves x, float* to) {
  for (int i = 0; i < 8; ++i) to[i] = half_to_float(x[i]);
}

#include "emulator/vector/all.h"

}  // namespace

const Kernels portable_kernels = kKernels;

}  // namespace ane_train::emulator
