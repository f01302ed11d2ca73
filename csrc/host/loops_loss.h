// The loops of loops.h for the softmax over the vocabulary.
#pragma once

#include <algorithm>
#include <cfloat>

#include "host/loops.h"
#include "host/simd.h"

namespace ane_train {
namespace {

ANE_TRAIN_INLINE Floats as_floats(Floats values) { return values; }
ANE_TRAIN_INLINE Floats as_floats(Halves values) { return widen(values); }

struct Capped {
  Floats value, slope;
};

// An infinite logit gives NaN, so that the cap hides no overflow.
ANE_TRAIN_INLINE Capped soft_capped(Floats x, float cap) {
  const Words sign = Words(x) & 0x80000000u;
  const Floats decay = exp_nonpositive(Floats(Words(x) ^ sign) * (-2 / cap));
  const Floats inverse = 1.f / (1.f + decay);
  return {Floats(Words((1.f - decay) * inverse * cap) | sign) + x * 0.f, 4.f * decay * inverse * inverse};
}

void soft_cap_loop(Span<float> values, float cap, float* slopes) {
  for_lanes(
      values.size, ANE_TRAIN_LANES(at) {
        const Capped capped = soft_capped(at.load(values.data), cap);
        at.store(values.data, capped.value);
        if (slopes) at.store(slopes, capped.slope);
      });
}

template <bool capped, class T>
ANE_TRAIN_INLINE Floats logits_at(Lanes at, const T* row, float cap) {
  const Floats logits = as_floats(at.load(row));
  return capped ? soft_capped(logits, cap).value : logits;
}

// The logits stay in cache between finding their maxima and summing.
template <bool capped>
void exp_sums_of(In<float> logits, float cap, float* maxima, double* sums) {
  for (std::size_t row = 0; row < logits.rows; ++row) {
    const float* from = logits[row];
    for_lanes(
        logits.columns, ANE_TRAIN_LANES(at) {
          const Floats value = at.load(from), largest = at.load(maxima);
          at.store(maxima, value > largest ? value : largest);
        });
  }
  if (capped) soft_cap_loop({maxima, logits.columns}, cap, nullptr);
  for (std::size_t row = 0; row < logits.rows; ++row) {
    const float* from = logits[row];
    for_lanes(
        logits.columns, ANE_TRAIN_LANES(at) {
          DoubleLanes sum = at.load(sums);
          sum.add(exp_nonpositive(logits_at<capped>(at, from, cap) - at.load(maxima)));
          at.store(sums, sum);
        });
  }
}

// One pass: a sum is rescaled as its maximum rises.
template <bool capped>
void exp_sums_of(In<Half> logits, float cap, float* maxima, double* sums) {
  constexpr std::size_t kRows = 8;
  for_rows<kRows>(
      logits.rows, ANE_TRAIN_ROWS(row, rows) {
        for_lanes(
            logits.columns, ANE_TRAIN_LANES(at) {
              const Floats old_maximum = at.load(maxima);
              Floats values[kRows], maximum = old_maximum, added{};
#pragma GCC unroll 8
              for (std::size_t next = 0; next < rows.value; ++next) {
                at.prefetch(logits, row + next + kRows);
                values[next] = logits_at<capped>(at, logits[row + next], cap);
                maximum = maximum_of(maximum, values[next]);
              }
#pragma GCC unroll 8
              for (std::size_t next = 0; next < rows.value; ++next)
                added += quick_exp_nonpositive(values[next] - maximum);
              DoubleLanes sum = at.load(sums);
              sum.multiply(quick_exp_nonpositive(old_maximum - maximum));
              sum.add(added);
              at.store(sums, sum);
              at.store(maxima, maximum);
            });
      });
}

void exp_sums_loop(Logits logits, float cap, float* maxima, double* sums) {
  std::fill_n(maxima, logits.columns(), -FLT_MAX);  // Finite, so that a run of -inf sums to 0 and not to NaN.
  std::fill_n(sums, logits.columns(), 0.0);
  const auto sum = [&](auto matrix) {
    cap ? exp_sums_of<true>(matrix, cap, maxima, sums) : exp_sums_of<false>(matrix, cap, maxima, sums);
  };
  logits.halves.data ? sum(logits.halves) : sum(logits.floats);
}

// A stretch of a row is worked out first and written afterwards, so that memory gets long runs of one array.
template <bool capped, class T>
Half softmax_gradient_of(In<T> logits, std::size_t first_row, const Softmax softmax, Matrix<Half> halves,
                         Matrix<float> floats) {
  constexpr std::size_t kStretch = 1024;
  alignas(64) float stretch[kStretch];
  const UncachedWriter writer;
  Peak peak;
  for (std::size_t row = 0; row < logits.rows; ++row) {
    for (std::size_t first = 0; first < logits.columns; first += kStretch) {
      const std::size_t count = std::min(kStretch, logits.columns - first);
      const T* from = logits[row] + first;
      Half* to_halves = halves.data ? halves[row] + first : nullptr;
      for_lanes(
          count, ANE_TRAIN_LANES(at) {
            const Lanes column{first + at.start, at.count};
            column.prefetch(logits, row + 2);
            const Floats logit = as_floats(at.load(from)), factor = column.load(softmax.factors);
            const Capped z = capped ? soft_capped(logit, softmax.cap) : Capped{logit, Floats{} + 1.f};
            const Floats below = z.value - column.load(softmax.maxima);
            Floats gradient =
                factor * (std::is_same_v<T, Half> ? quick_exp_nonpositive(below) : exp_nonpositive(below)) *
                z.slope;
            gradient = factor == 0.f ? Floats{} : gradient;
            gradient = column.load(softmax.targets) == std::int32_t(first_row + row)
                           ? column.load(softmax.at_targets)
                           : gradient;
            if (to_halves) at.store(to_halves, peak.see(narrow(gradient * softmax.scale)));
            at.store(stretch, gradient);
          });
      if (!floats.data) continue;
      float* to = floats[row] + first;
      if (std::is_same_v<T, Half>) {
        for_lanes(count, ANE_TRAIN_LANES(at) { writer.store(at, to, at.load(stretch)); });
      } else {  // The gradient of the host's own logits takes their place, and is read at once.
        std::copy_n(stretch, count, to);
      }
    }
  }
  return peak.bits();
}

Half softmax_gradient_loop(Logits logits, std::size_t first_row, const Softmax& softmax, Matrix<Half> halves,
                           Matrix<float> floats) {
  if (logits.halves.data) {
    const auto loop = softmax.cap ? softmax_gradient_of<true, Half> : softmax_gradient_of<false, Half>;
    return loop(logits.halves, first_row, softmax, halves, floats);
  }
  const auto loop = softmax.cap ? softmax_gradient_of<true, float> : softmax_gradient_of<false, float>;
  return loop(logits.floats, first_row, softmax, halves, floats);
}

}  // namespace
}  // namespace ane_train
