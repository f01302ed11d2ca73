// The source of the loops in loops.h. Each loops_*.cpp compiles it for one instruction set.
#pragma once

#include <algorithm>

#include "host/loops.h"
#include "host/loops_loss.h"
#include "host/loops_norms.h"
#include "host/loops_weights.h"
#include "host/simd.h"

namespace ane_train {
namespace {

Half stage_loop(In<float> source, Matrix<Half> destination, float scale) {
  Peak peak;
  for (std::size_t row = 0; row < source.rows; ++row) {
    const float* from = source[row];
    Half* to = destination[row];
    for_lanes(source.columns, ANE_TRAIN_LANES(at) { at.store(to, peak.see(narrow(at.load(from) * scale))); });
  }
  return peak.bits();
}

ANE_TRAIN_INLINE void transpose_4x4(const float* from, std::ptrdiff_t from_stride, float* to,
                                    std::ptrdiff_t to_stride) {
  using Four = float __attribute__((vector_size(16)));
  Four rows[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&rows[row], from + row * from_stride, sizeof(Four));
  // Interleaving the first two rows with the last two, twice, is a transposition.
  for (int round = 0; round < 2; ++round) {
    const Four a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = Four{a[0], c[0], a[1], c[1]};
    rows[1] = Four{a[2], c[2], a[3], c[3]};
    rows[2] = Four{b[0], d[0], b[1], d[1]};
    rows[3] = Four{b[2], d[2], b[3], d[3]};
  }
  for (int row = 0; row < 4; ++row) std::memcpy(to + row * to_stride, &rows[row], sizeof(Four));
}

void transpose(In<float> from, Matrix<float> to) {
  const std::size_t whole_rows = from.rows / 4 * 4, whole_columns = from.columns / 4 * 4;
  for (std::size_t row = 0; row < whole_rows; row += 4) {
    for (std::size_t column = 0; column < whole_columns; column += 4) {
      transpose_4x4(from[row] + column, from.stride, to[column] + row, to.stride);
    }
  }
  for (std::size_t row = 0; row < from.rows; ++row) {
    for (std::size_t column = row < whole_rows ? whole_columns : 0; column < from.columns; ++column) {
      to[column][row] = from[row][column];
    }
  }
}

Half stage_transposed_loop(In<float> source, Matrix<Half> destination, float scale) {
  constexpr std::size_t kSide = 64;
  alignas(64) float buffer[kSide * kSide];
  Half peak = 0;
  for (std::size_t row = 0; row < source.rows; row += kSide) {
    for (std::size_t column = 0; column < source.columns; column += kSide) {
      const std::size_t rows = std::min(kSide, source.rows - row),
                        columns = std::min(kSide, source.columns - column);
      const Matrix<float> turned{buffer, columns, rows, kSide};
      transpose(source[Block{row, column, rows, columns}], turned);
      peak = std::max(peak,
                      stage_loop(turned.readonly(), destination[Block{column, row, columns, rows}], scale));
    }
  }
  return peak;
}

Half unstage_loop(In<Half> source, Matrix<float> destination, float scale, In<float> base) {
  Peak peak;
  for (std::size_t row = 0; row < source.rows; ++row) {
    const Half* from = source[row];
    const float* addend = base[row];
    float* to = destination[row];
    for_lanes(
        source.columns, ANE_TRAIN_LANES(at) {
          const Floats value = widen(peak.see(at.load(from))) * scale;
          at.store(to, addend ? at.load(addend) + value : value);
        });
  }
  return peak.bits();
}

Half unstage_uncached_loop(In<Half> source, Matrix<float> destination, float scale) {
  const UncachedWriter writer;
  Peak peak;
  for (std::size_t row = 0; row < source.rows; ++row) {
    const Half* from = source[row];
    float* to = destination[row];
    for_lanes(
        source.columns,
        ANE_TRAIN_LANES(at) { writer.store(at, to, widen(peak.see(at.load(from))) * scale); });
  }
  return peak.bits();
}

Half copy_half_loop(In<Half> source, Matrix<Half> destination) {
  Peak peak;
  for (std::size_t row = 0; row < source.rows; ++row) {
    const Half* from = source[row];
    Half* to = destination[row];
    for_lanes(
        source.columns, ANE_TRAIN_LANES(at) {
          const Halves value = peak.see(at.load(from));
          if (to) at.store(to, value);
        });
  }
  return peak.bits();
}

template <Activation activation>
Half glu_backward_of(In<Half> dh, In<Half> gate, In<Half> up, Matrix<Half> dgate, Matrix<Half> dup) {
  Peak peak;
  for (std::size_t row = 0; row < dh.rows; ++row) {
    for_lanes(
        dh.columns, ANE_TRAIN_LANES(at) {
          const Floats d = widen(at.load(dh[row])), g = widen(at.load(gate[row])),
                       u = widen(at.load(up[row]));
          Floats z = g, g_times_slope = g;  // The slope is dz/dg.
          if constexpr (activation == Activation::kGeluTanh) {
            constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
            z = g * (kLinear + kCubic * g * g);
            g_times_slope = g * (kLinear + 3 * kCubic * g * g);
          }
          const Floats decay = exp_nonpositive(Floats(Words(z) | 0x80000000u));
          const Floats larger = 1.f / (1.f + decay), smaller = decay * larger;
          const Floats sigmoid = g < 0.f ? smaller : larger;
          at.store(dgate[row], peak.see(narrow(d * u * (sigmoid + g_times_slope * smaller * larger))));
          at.store(dup[row], peak.see(narrow(d * g * sigmoid)));
        });
  }
  return peak.bits();
}

Half glu_backward_loop(In<Half> dh, In<Half> gate, In<Half> up, Matrix<Half> dgate, Matrix<Half> dup,
                       Activation activation) {
  const auto loop = activation == Activation::kSilu ? glu_backward_of<Activation::kSilu>
                                                    : glu_backward_of<Activation::kGeluTanh>;
  return loop(dh, gate, up, dgate, dup);
}

double sum_squares_loop(const float* values, std::size_t count) {
  Doubles lower_sums{}, upper_sums{};
  for_lanes(
      count, ANE_TRAIN_LANES(at) {
        const Floats value = at.load(values);
        const Doubles lower = lower_doubles(value), upper = upper_doubles(value);
        lower_sums += lower * lower;
        upper_sums += upper * upper;
      });
  const Doubles sums = lower_sums + upper_sums;
  double total = 0;
  for (std::size_t lane = 0; lane < kLanes / 2; ++lane) total += sums[lane];
  return total;
}

void adamw_loop(Matrix<float> param, Matrix<float> grad, Matrix<float> m, Matrix<float> v,
                Matrix<Half> staged, AdamFactors factors) {
  const AdamFactors f = factors;  // A local copy stays in registers across the stores.
  for (std::size_t row = 0; row < param.rows; ++row) {
    float *param_row = param[row], *grad_row = grad[row], *m_row = m[row], *v_row = v[row];
    Half* staged_row = staged[row];
    for_lanes(
        param.columns, ANE_TRAIN_LANES(at) {
          const Floats g = at.load(grad_row) * f.grad_scale, old_first = at.load(m_row);
          const Floats first = old_first + (g - old_first) * f.first_rate;
          const Floats second = at.load(v_row) * f.beta2 + g * f.second_rate * g;
          const Floats denominator = square_root(second) * f.inverse_root_correction + f.eps;
          const Floats updated = at.load(param_row) * f.decay - first * f.step_size / denominator;
          at.store(param_row, updated);
          at.store(grad_row, Floats{});
          at.store(m_row, first);
          at.store(v_row, second);
          if (staged_row) at.store(staged_row, narrow(updated));
        });
  }
}

constexpr Loops kLoops{
    kInstructionSet,
    stage_loop,
    stage_transposed_loop,
    unstage_loop,
    unstage_uncached_loop,
    copy_half_loop,
    glu_backward_loop,
    column_dots_loop,
    normalize_loop,
    normalize_to_half_loop,
    normalize_backward_loop,
    add_and_square_loop,
    half_column_dots_loop,
    half_normalize_backward_loop,
    soft_cap_loop,
    exp_sums_loop,
    softmax_gradient_loop,
    sum_squares_loop,
    adamw_loop,
    expand_loop<Half>,
    expand_loop<float>,
    quantize_loop,
};

}  // namespace
}  // namespace ane_train
