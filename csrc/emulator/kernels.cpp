#include "emulator/kernels.h"

namespace ane_train::emulator {

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        found.push_back(&avx512_kernels);
      found.push_back(&avx2_kernels);
    }
#elif defined(__aarch64__)
    found.push_back(&neon_kernels);
#endif
    found.push_back(&portable_kernels);
    return found;
  }();
  return available;
}

}  // namespace ane_train::emulator
