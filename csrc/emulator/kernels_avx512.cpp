#if defined(__x86_64__)

#include <immintrin.h>

#include "emulator/vector/prelude.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx2,fma,f16c")
#endif

namespace ane_train::emulator {
namespace {

constexpr char kName[] = "avx512";
constexpr Index kLanes = 16, kTileRows = 8, kTileVectors = 2;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

// The unmasked intrinsics draw false warnings from g++ 12.
constexpr __mmask16 kAll = 0xffff;

ANE_TRAIN_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
ANE_TRAIN_INLINE Floats lesser(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }
ANE_TRAIN_INLINE Floats greater(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }

ANE_TRAIN_INLINE Floats widen(const Half* from) {
  return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

ANE_TRAIN_INLINE void narrow(Floats x, Half* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

ANE_TRAIN_INLINE Floats nearest_half(Floats x) {
  return _mm512_maskz_cvtph_ps(kAll, _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
}

ANE_TRAIN_INLINE void widen_eight(EightHalves x, float* to) {
  _mm256_storeu_ps(to, _mm256_cvtph_ps(__m128i(x)));
}

#include "emulator/vector/all.h"

}  // namespace

const Kernels avx512_kernels = kKernels;

}  // namespace ane_train::emulator

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
