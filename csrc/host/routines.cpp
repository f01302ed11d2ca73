#include "host/routines.h"

#include <climits>
#include <cmath>

#include "host/checks.h"
#include "host/grid.h"

namespace ane_train {
namespace {

// Calls body(value, entry) for each value of a [channels, tokens] matrix and its entry in the table, in tiles
// that suit both. One thread takes a channel's tokens, in order, so a token may repeat.
template <class Value, class Entry, class Body>
void for_embedded(Matrix<Value> matrix, Span<const std::int32_t> tokens, Matrix<Entry> table,
                  const Body& body) {
  constexpr size_t kTokens = 16, kLine = 16;
  Grid::bands(matrix, 64).run([&](const Block& band, size_t) {
    for (size_t first = 0; first < tokens.size; first += kTokens) {
      const size_t count = std::min(kTokens, tokens.size - first);
      Entry* entries[kTokens];
      for (size_t t = 0; t < count; ++t) entries[t] = table[size_t(tokens[first + t])];
      // The processor cannot guess which rows of the table come next.
      for (size_t t = first + count; t < std::min(first + 2 * kTokens, tokens.size); ++t) {
        for (size_t c = 0; c < band.rows; c += kLine)
          __builtin_prefetch(table[size_t(tokens[t])] + band.row + c);
      }
      for (size_t c = band.row; c < band.row + band.rows; ++c) {
        Value* values = matrix[c] + first;
        for (size_t t = 0; t < count; ++t) body(values[t], entries[t][c]);
      }
    }
  });
}

size_t leading_dimension(const char* name, In<float> matrix) {
  if (matrix.rows <= 1 || matrix.columns == 0) return std::max<size_t>(matrix.columns, 1);
  if (matrix.stride < std::ptrdiff_t(matrix.columns) || matrix.stride > INT_MAX) {
    refuse(std::string(name) +
           " must have rows in rising order, apart from each other by under 2^31 elements");
  }
  return size_t(matrix.stride);
}

}  // namespace

float stage(In<float> src, Matrix<Half> dst, float scale, bool transpose) {
  if (!transpose) {
    require_like("stage: dst", dst, src);
    return Grid::elementwise(src).peak(
        [&](const Block& at) { return loops().stage(src[at], dst[at], scale); });
  }
  require_shape("stage: dst", dst, src.columns, src.rows);
  return Grid(src.rows, src.columns, 64, kBlockElements / 64).peak([&](const Block& at) {
    return loops().stage_transposed(src[at], dst[Block{at.column, at.row, at.columns, at.rows}], scale);
  });
}

float unstage(In<Half> src, Matrix<float> dst, float scale, In<float> base, bool uncached) {
  require_like("unstage: dst", dst, src);
  if (base.data) require_like("unstage: base", base, src);
  return Grid::elementwise(src).peak([&](const Block& at) {
    return uncached && !base.data ? loops().unstage_uncached(src[at], dst[at], scale)
                                  : loops().unstage(src[at], dst[at], scale, base[at]);
  });
}

float copy_half(In<Half> src, Matrix<Half> dst) {
  require_like("copy_half: dst", dst, src);
  return Grid::elementwise(src).peak([&](const Block& at) { return loops().copy_half(src[at], dst[at]); });
}

float peak(In<Half> src) {
  return Grid::elementwise(src).peak([&](const Block& at) { return loops().copy_half(src[at], {}); });
}

float glu_backward(In<Half> dh, In<Half> gate, In<Half> up, Matrix<Half> dgate, Matrix<Half> dup,
                   Activation activation) {
  require_like("glu_backward: gate", gate, dh);
  require_like("glu_backward: up", up, dh);
  require_like("glu_backward: dgate", dgate, dh);
  require_like("glu_backward: dup", dup, dh);
  return Grid::elementwise(dh).peak([&](const Block& at) {
    return loops().glu_backward(dh[at], gate[at], up[at], dgate[at], dup[at], activation);
  });
}

void embed(In<float> table, Span<const std::int32_t> tokens, Matrix<float> out) {
  require_shape("embed: out", out, table.columns, tokens.size);
  for (size_t t = 0; t < tokens.size; ++t) require_token("embed: tokens", tokens, t, table.rows);
  for_embedded(out, tokens, table, [](float& value, float entry) { value = entry; });
}

void embed_backward(In<float> dx, Span<const std::int32_t> tokens, Matrix<float> dtable) {
  require_shape("embed_backward: dx", dx, dtable.columns, tokens.size);
  for (size_t t = 0; t < tokens.size; ++t) require_token("embed_backward: tokens", tokens, t, dtable.rows);
  for_embedded(dx, tokens, dtable, [](float value, float& entry) { entry += value; });
}

double sum_squares(Span<const float> values) {
  const Grid pieces(1, values.size, 1, 4 * kBlockElements);
  double* partial = scratch<double>(1, pieces.count()).data;
  pieces.run([&](const Block& piece, size_t index) {
    partial[index] = loops().sum_squares(&values[piece.column], piece.columns);
  });
  double total = 0;
  for (size_t index = 0; index < pieces.count(); ++index) total += partial[index];
  return total;
}

void adamw(Matrix<float> param, Matrix<float> grad, Matrix<float> m, Matrix<float> v, Matrix<Half> staged,
           const AdamSettings& s) {
  require_like("adamw: grad", grad, param);
  require_like("adamw: m", m, param);
  require_like("adamw: v", v, param);
  if (staged.data) require_like("adamw: staged", staged, param);
  if (s.step < 1) refuse("adamw: step counts from 1");
  if (!(s.beta1 >= 0 && s.beta1 < 1 && s.beta2 >= 0 && s.beta2 < 1))
    refuse("adamw: each beta must be in [0, 1)");
  if (!std::isfinite(s.grad_scale + s.lr + s.eps + s.weight_decay)) {
    refuse("adamw: grad_scale, lr, eps and weight_decay must be finite");
  }
  AdamFactors factors;
  factors.grad_scale = float(s.grad_scale);
  factors.decay = float(1 - s.lr * s.weight_decay);
  factors.first_rate = float(1 - s.beta1);
  factors.beta2 = float(s.beta2);
  factors.second_rate = float(1 - s.beta2);
  factors.step_size = float(s.lr / (1 - std::pow(s.beta1, double(s.step))));
  factors.inverse_root_correction = float(1 / std::sqrt(1 - std::pow(s.beta2, double(s.step))));
  factors.eps = float(s.eps);
  Grid::elementwise(param).run([&](const Block& at, size_t) {
    loops().adamw(param[at], grad[at], m[at], v[at], staged[at], factors);
  });
}

Gemm describe_gemm(In<float> a, In<float> b, Matrix<float> c, bool transpose_a, bool transpose_b, float alpha,
                   float beta) {
  const size_t m = transpose_a ? a.columns : a.rows, k = transpose_a ? a.rows : a.columns;
  const size_t n = transpose_b ? b.rows : b.columns;
  require_shape("gemm: b", b, transpose_b ? n : k, transpose_b ? k : n);
  require_shape("gemm: c", c, m, n);
  if (m && n && k && (c.data == a.data || c.data == b.data)) refuse("gemm: c must not be a or b");
  return {transpose_a,
          transpose_b,
          m,
          n,
          k,
          alpha,
          a.data,
          leading_dimension("gemm: a", a),
          b.data,
          leading_dimension("gemm: b", b),
          beta,
          c.data,
          leading_dimension("gemm: c", c.readonly())};
}

}  // namespace ane_train
