// The loops of loops.h for the softmax over the vocabulary.
#pragma once

#include "host/loops.h"
#include "host/simd.h"

namespace ane_train {
namespace {

constexpr std::size_t kLogitRows = 4;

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

template <class T>
void column_maxima_of(In<T> logits, float* maxima) {
  for_rows<kLogitRows>(
      logits.rows, ANE_TRAIN_ROWS(row, rows) {
        for_lanes(
            logits.columns, ANE_TRAIN_LANES(at) {
              Floats largest = at.load(maxima);
              for (std::size_t next = 0; next < rows.value; ++next) {
                const Floats value = as_floats(at.load(logits[row + next]));
                largest = value > largest ? value : largest;
              }
              at.store(maxima, largest);
            });
      });
}

void column_maxima_loop(Logits logits, float* maxima) {
  logits.halves.data ? column_maxima_of(logits.halves, maxima) : column_maxima_of(logits.floats, maxima);
}

template <bool capped, class T>
void exp_sums_of(In<T> logits, float cap, const float* maxima, double* sums) {
  for_rows<kLogitRows>(
      logits.rows, ANE_TRAIN_ROWS(row, rows) {
        for_lanes(
            logits.columns, ANE_TRAIN_LANES(at) {
              const Floats maximum = at.load(maxima);
              DoubleLanes sum = at.load(sums);
#pragma GCC unroll 4
              for (std::size_t next = 0; next < rows.value; ++next) {
                const Floats logit = as_floats(at.load(logits[row + next]));
                sum.add(exp_nonpositive((capped ? soft_capped(logit, cap).value : logit) - maximum));
              }
              at.store(sums, sum);
            });
      });
}

void exp_sums_loop(Logits logits, float cap, const float* maxima, double* sums) {
  if (logits.halves.data) {
    (cap ? exp_sums_of<true, Half> : exp_sums_of<false, Half>)(logits.halves, cap, maxima, sums);
  } else {
    (cap ? exp_sums_of<true, float> : exp_sums_of<false, float>)(logits.floats, cap, maxima, sums);
  }
}

template <bool capped, class T>
Half softmax_gradient_of(In<T> logits, std::size_t first_row, const Softmax softmax, Matrix<Half> halves,
                         Matrix<float> floats) {
  Peak peak;
  for_rows<kLogitRows>(
      logits.rows, ANE_TRAIN_ROWS(row, rows) {
        for_lanes(
            logits.columns, ANE_TRAIN_LANES(at) {
              const Floats maximum = at.load(softmax.maxima), factor = at.load(softmax.factors),
                           at_target = at.load(softmax.at_targets);
              const Integers target = at.load(softmax.targets) - std::int32_t(first_row + row);
              Floats gradients[kLogitRows];
#pragma GCC unroll 4
              for (std::size_t next = 0; next < rows.value; ++next) {
                const Floats logit = as_floats(at.load(logits[row + next]));
                const Capped z = capped ? soft_capped(logit, softmax.cap) : Capped{logit, Floats{} + 1.f};
                const Floats gradient = factor * exp_nonpositive(z.value - maximum) * z.slope;
                gradients[next] = target == std::int32_t(next) ? at_target
                                  : factor == 0.f              ? Floats{}
                                                               : gradient;
              }
              for (std::size_t next = 0; halves.data && next < rows.value; ++next) {
                at.store(halves[row + next], peak.see(narrow(gradients[next] * softmax.scale)));
              }
              for (std::size_t next = 0; floats.data && next < rows.value; ++next)
                at.store(floats[row + next], gradients[next]);
            });
      });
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
