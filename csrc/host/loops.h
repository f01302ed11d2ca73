// The vectorised inner loops, compiled once for each instruction set. They use one thread and check nothing.
#pragma once

#include "host/fp16.h"
#include "host/matrix.h"

namespace ane_train {

struct AdamFactors {
  float grad_scale, decay, first_rate, beta2, second_rate, step_size, inverse_root_correction, eps;
};

// Each is x * sigmoid(z): z is x for SiLU, and a cubic in x for the tanh form of GELU.
enum class Activation { kSilu, kGeluTanh };

// A loop that returns Half returns the bits of the largest fp16 magnitude that it saw; NaN counts as largest.
struct Loops {
  const char* instruction_set;
  Half (*stage)(In<float> source, Matrix<Half> destination, float scale);
  Half (*stage_transposed)(In<float> source, Matrix<Half> destination, float scale);
  Half (*unstage)(In<Half> source, Matrix<float> destination, float scale, In<float> base);
  Half (*copy_half)(In<Half> source, Matrix<Half> optional_destination);
  Half (*glu_backward)(In<Half> dh, In<Half> gate, In<Half> up, Matrix<Half> dgate, Matrix<Half> dup,
                       Activation activation);
  // sums[t] = the sum over c of a[c][t] * b[c][t] * row_factors[c]
  void (*column_dots)(In<float> a, In<float> b, const float* optional_row_factors, float* sums);
  void (*normalize)(In<float> x, const float* gain, const float* inv_rms, Matrix<float> out);
  Half (*normalize_to_half)(In<float> x, const float* gain, const float* inv_rms, Matrix<Half> out);
  // dx += inv_rms * (dy * gain - x * inv_rms * projection)
  void (*normalize_backward)(In<float> dy, In<float> x, const float* gain, const float* inv_rms,
                             const float* projection, Matrix<float> dx, float* optional_dgain);
  // Each column's maximum, and its sum of exp(logit - maximum).
  void (*exp_sums)(In<float> logits, float* maxima, double* sums);
  // logit = factor * exp(logit - maximum), and exactly 0 where the factor is.
  void (*scaled_exp)(Matrix<float> logits, const float* maxima, const float* factors);
  double (*sum_squares)(const float* values, std::size_t count);
  void (*adamw)(Matrix<float> param, Matrix<float> grad, Matrix<float> m, Matrix<float> v,
                Matrix<Half> optional_staged, AdamFactors factors);
};

extern const Loops baseline_loops;  // NEON on arm64, SSE2 on x86-64.
extern const Loops avx2_loops;      // x86-64 only.

// The best that this processor runs.
const Loops& loops();

}  // namespace ane_train
