#if defined(__x86_64__)

#include <immintrin.h>

#include "emulator/vector/prelude.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace ane_train::emulator {
namespace {

constexpr char kName[] = "avx2";
constexpr Index kLanes = 8, kTileRows = 6, kTileVectors = 2;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

ANE_TRAIN_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
ANE_TRAIN_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
ANE_TRAIN_INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }

ANE_TRAIN_INLINE Floats widen(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

ANE_TRAIN_INLINE void narrow(Floats x, Half* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ANE_TRAIN_INLINE Floats nearest_half(Floats x) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ANE_TRAIN_INLINE void widen_eight(EightHalves x, float* to) {
  _mm256_storeu_ps(to, _mm256_cvtph_ps(__m128i(x)));
}

#include "emulator/vector/all.h"

}  // namespace

const Kernels avx2_kernels = kKernels;

}  // namespace ane_train::emulator

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
