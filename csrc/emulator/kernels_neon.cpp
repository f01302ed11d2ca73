#if defined(__aarch64__)

#include <arm_neon.h>

#include "emulator/vector/prelude.h"

namespace ane_train::emulator {
namespace {

constexpr char kName[] = "neon";
constexpr Index kLanes = 4, kTileRows = 6, kTileVectors = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

ANE_TRAIN_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
// The minimum instructions would pass a signalling NaN on.
ANE_TRAIN_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
ANE_TRAIN_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }

ANE_TRAIN_INLINE Floats widen(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
ANE_TRAIN_INLINE void narrow(Floats x, Half* to) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
ANE_TRAIN_INLINE Floats nearest_half(Floats x) { return vcvt_f32_f16(vcvt_f16_f32(x)); }

ANE_TRAIN_INLINE void widen_eight(EightHalves x, float* to) {
  const float16x8_t halves = vreinterpretq_f16_u16(x);
  vst1q_f32(to, vcvt_f32_f16(vget_low_f16(halves)));
  vst1q_f32(to + 4, vcvt_high_f32_f16(halves));
}

#include "emulator/vector/all.h"

}  // namespace

const Kernels neon_kernels = kKernels;

}  // namespace ane_train::emulator

#endif
