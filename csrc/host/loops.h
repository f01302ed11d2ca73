// The vectorised inner loops, compiled once for each instruction set. They use one thread and check nothing.
#pragma once

#include "host/delta_rule.h"
#include "host/fp16.h"
#include "host/matrix.h"

namespace ane_train {

struct AdamFactors {
  float grad_scale, decay, first_rate, beta2, second_rate, step_size, inverse_root_correction, eps;
};

// Each is x * sigmoid(z): z is x for SiLU, and a cubic in x for the tanh form of GELU.
enum class Activation { kSilu, kGeluTanh };

// Rows of a weight as a file holds them, at any address.
enum class Encoding { kFloat32, kFloat16, kBfloat16, kCodes };
struct StoredRows {
  In<std::uint8_t> bytes;
  Encoding encoding = Encoding::kFloat32;

  std::size_t columns() const {
    return bytes.columns / (encoding == Encoding::kFloat16 || encoding == Encoding::kBfloat16 ? 2 : 4);
  }
  StoredRows band(const Block& at) const {
    return {bytes[Block{at.row, 0, at.rows, bytes.columns}], encoding};
  }
};

// A value is scale * code + bias, with one scale and bias for each `size` values of a row, a multiple of 8.
// Codes of `bits` bits follow each other from the lowest bit of a row's first byte.
struct Groups {
  unsigned bits = 0;
  std::size_t size = 0;
  Matrix<float> scales, biases;
};

using Logits = EitherMatrix<const Half, const float>;

// Column t's gradient is factors[t] * exp(logit - maxima[t]) times the cap's slope, and exactly 0 where the
// factor is. In row targets[t] it is at_targets[t].
struct Softmax {
  const float *maxima, *factors, *at_targets;
  const std::int32_t* targets;
  float cap, scale;
};

// The gradient of a norm's output as the device gives it: scale * the sum of its parts.
struct HalfSum {
  static constexpr std::size_t kMostParts = 3;
  In<Half> parts[kMostParts];  // All but the first may be absent.
  float scale;

  HalfSum operator[](const Block& at) const { return {{parts[0][at], parts[1][at], parts[2][at]}, scale}; }
};

// What follows from a norm's backward. All but dx may be absent.
struct NormGradients {
  In<float> base;
  Matrix<float> dx, normalized, copy;
  Matrix<Half> staged;
  float staged_scale, copy_scale;
  Span<float> dweight;

  NormGradients operator[](const Block& at) const {
    const Span<float> part = dweight.data ? Span<float>{&dweight[at.row], at.rows} : dweight;
    return {base[at], dx[at], normalized[at], copy[at], staged[at], staged_scale, copy_scale, part};
  }
};

// What the device gives for one block of keys, and what the host has of the blocks so far.
struct SoftmaxBlock {
  In<Half> maxima, sums, factors, mixed;
};
struct RunningSoftmax {
  Matrix<float> maxima, sums, total;
};

// A loop that returns Half returns the bits of the largest fp16 magnitude that it saw; NaN counts as largest.
// One that returns std::uint32_t does the same in fp32.
struct Loops {
  const char* instruction_set;
  Half (*stage)(In<float> source, Matrix<Half> destination, float scale);
  Half (*stage_transposed)(In<float> source, Matrix<Half> destination, float scale);
  Half (*unstage)(In<Half> source, Matrix<float> destination, float scale, In<float> base);
  Half (*unstage_uncached)(In<Half> source, Matrix<float> destination, float scale);
  Half (*copy_half)(In<Half> source, Matrix<Half> optional_destination);
  Half (*glu_backward)(In<Half> dh, In<Half> gate, In<Half> up, Matrix<Half> dgate, Matrix<Half> dup,
                       Activation activation);
  // sums[t] = the sum over c of a[c][t] * b[c][t] * row_factors[c]
  void (*column_dots)(In<float> a, In<float> b, const float* optional_row_factors, float* sums);
  void (*normalize)(In<float> x, const float* weight, const float* inv_rms, Matrix<float> out);
  Half (*normalize_to_half)(In<float> x, const float* weight, const float* inv_rms, Matrix<Half> out);
  // dx += inv_rms * (dy * weight - x * inv_rms * projection)
  void (*normalize_backward)(In<float> dy, In<float> x, const float* weight, const float* inv_rms,
                             const float* projection, Matrix<float> dx, float* optional_dweight);
  // y = x + scale * branch, and each column's sum of the squares of y. Returns the peak of branch.
  Half (*add_and_square)(In<float> x, In<Half> branch, float scale, Matrix<float> y, float* sums);
  // column_dots and normalize_backward for a dy in fp16. They return the peaks of dy and of staged.
  Half (*half_column_dots)(const HalfSum& dy, In<float> x, const float* weight, float* sums);
  Half (*half_normalize_backward)(const HalfSum& dy, In<float> x, const float* weight, const float* inv_rms,
                                  const float* projection, const NormGradients& out);
  // value = cap * tanh(value / cap)
  void (*soft_cap)(Span<float> values, float cap, float* optional_slopes);
  // Each column's maximum, and its sum of exp(logit - maximum). Logits are capped first, unless the cap is 0.
  // The sums are doubles, because in fp32 a whole vocabulary loses enough to show in the gradients.
  void (*exp_sums)(Logits logits, float cap, float* maxima, double* sums);
  // Writes the gradient times the scale to halves, and as it is to floats. Either may be absent.
  Half (*softmax_gradient)(Logits logits, std::size_t first_row, const Softmax& softmax, Matrix<Half> halves,
                           Matrix<float> floats);
  double (*sum_squares)(const float* values, std::size_t count);
  void (*adamw)(Matrix<float> param, Matrix<float> grad, Matrix<float> m, Matrix<float> v,
                Matrix<Half> optional_staged, AdamFactors factors);
  Half (*expand_to_half)(StoredRows source, Groups groups, Matrix<Half> out);
  std::uint32_t (*expand_to_float)(StoredRows source, Groups groups, Matrix<float> out);
  // Writes the codes and the groups' scales and biases.
  void (*quantize)(In<float> values, Groups groups, Matrix<std::uint8_t> codes);
  // These two take one key head and its value heads. The states and d_weights may be absent.
  void (*delta_rule)(const DeltaRule& rule, std::size_t key_head, Matrix<Half> out,
                     const DeltaState<const float>& earlier, const DeltaState<float>& later);
  void (*delta_rule_backward)(const DeltaRule& rule, std::size_t key_head, In<Half> d_out,
                              const DeltaInputs<Half>& d_inputs, const DeltaWeights<float>& d_weights);
  // Factors multiply the columns. `rescale` returns the peak of source.
  Half (*rescale)(In<Half> source, Matrix<Half> destination, float scale, const float* optional_factors);
  void (*stage_columns)(In<float> source, Matrix<Half> destination, const float* optional_factors);
  // For one head. `weights` is scratch memory of two rows.
  void (*merge_softmax)(const SoftmaxBlock& block, const RunningSoftmax& running, bool is_first,
                        Matrix<float> weights);
  std::uint32_t (*measure_head)(In<Half> x, In<Half> other, const float* optional_factors, float* dots,
                                float* lengths, float* row_sums);
  void (*fill_mask)(In<std::uint8_t> hidden, Matrix<Half> mask, Half value);
};

extern const Loops baseline_loops;  // NEON on arm64, SSE2 on x86-64.
extern const Loops avx2_loops;      // x86-64 only.

// The best that this processor runs.
const Loops& loops();

}  // namespace ane_train
