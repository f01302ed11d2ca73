#include "host/loops_body.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ane_train {

const Loops baseline_loops = kLoops;

#if defined(__x86_64__)
static bool runs_avx2_loops() {
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_FMA) &&
         (ecx & bit_F16C);
}
#endif

const Loops& loops() {
#if defined(__x86_64__)
  static const bool has_avx2 = runs_avx2_loops();
  if (has_avx2) return avx2_loops;
#endif
  return baseline_loops;
}

}  // namespace ane_train
