#include "host/fp16.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace ane_train {
namespace {

// Each converts the whole vectors, and returns how many elements that was.
#if defined(__x86_64__)
__attribute__((target("avx2,f16c"))) std::size_t widen(const Half* s, float* d, std::size_t n) {
  std::size_t i = 0;
  for (; i + 8 <= n; i += 8) _mm256_storeu_ps(d + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(s + i))));
  return i;
}
__attribute__((target("avx2,f16c"))) std::size_t narrow(const float* s, Half* d, std::size_t n) {
  std::size_t i = 0;
  for (; i + 8 <= n; i += 8) _mm_storeu_si128((__m128i*)(d + i), _mm256_cvtps_ph(_mm256_loadu_ps(s + i), 0));
  return i;
}
#endif

}  // namespace

void half_to_float(const Half* source, float* destination, std::size_t count) {
  std::size_t i = 0;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) i = widen(source, destination, count);
#endif
  for (; i < count; ++i) destination[i] = half_to_float(source[i]);
}

void float_to_half(const float* source, Half* destination, std::size_t count) {
  std::size_t i = 0;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) i = narrow(source, destination, count);
#endif
  for (; i < count; ++i) destination[i] = float_to_half(source[i]);
}

}  // namespace ane_train
