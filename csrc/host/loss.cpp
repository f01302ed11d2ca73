// Cross-entropy, from logits that may lie in several blocks of rows.
#include <cfloat>
#include <cmath>

#include "host/checks.h"
#include "host/grid.h"
#include "host/routines.h"

namespace ane_train {
namespace {

constexpr size_t kBandRows = 256;
constexpr size_t kTokensAtOnce = 32;

// One thread's piece of a block.
struct Band {
  LogitBlock rows;
  size_t first_row;  // In the vocabulary.
};

// In memory that the calling thread reuses.
const std::vector<Band>& cut_into_bands(const std::vector<LogitBlock>& blocks) {
  thread_local std::vector<Band> bands;
  bands.clear();
  size_t start = 0;
  for (const auto& [logits, halves, floats] : blocks) {
    for (size_t row = 0; row < logits.rows(); row += kBandRows) {
      const Block at{row, 0, std::min(kBandRows, logits.rows() - row), logits.columns()};
      bands.push_back({{logits[at], halves[at], floats[at]}, start + row});
    }
    start += logits.rows();
  }
  return bands;
}

// Returns the size of the vocabulary.
size_t check(const std::vector<LogitBlock>& blocks, const Loss& loss) {
  const size_t tokens = loss.targets.size;
  require_size("cross_entropy: weights", loss.weights, tokens);
  if (loss.logprobs.data) require_size("cross_entropy: logprobs", loss.logprobs, tokens);
  if (!(loss.cap >= 0 && std::isfinite(loss.cap)))
    refuse("cross_entropy: cap must be positive, or 0 for none");
  size_t vocabulary = 0;
  for (const auto& [logits, halves, floats] : blocks) {
    require_shape("cross_entropy: logits", logits, logits.rows(), tokens);
    if (halves.data) require_shape("cross_entropy: halves", halves, logits.rows(), tokens);
    if (floats.data) require_shape("cross_entropy: floats", floats, logits.rows(), tokens);
    vocabulary += logits.rows();
  }
  for (size_t t = 0; t < tokens; ++t) {
    if (loss.weights[t] != 0) require_token("cross_entropy: targets", loss.targets, t, vocabulary);
  }
  return vocabulary;
}

float logit_at(const std::vector<LogitBlock>& blocks, size_t row, size_t token) {
  const LogitBlock* block = blocks.data();
  for (; row >= block->logits.rows(); ++block) row -= block->logits.rows();
  const auto& [halves, floats] = block->logits;
  return halves.data ? half_to_float(halves[row][token]) : floats[row][token];
}

}  // namespace

std::pair<double, float> cross_entropy(const std::vector<LogitBlock>& blocks, const Loss& loss) {
  const size_t vocabulary = check(blocks, loss), tokens = loss.targets.size;
  const Span<const float> weights = loss.weights;
  const std::vector<Band>& bands = cut_into_bands(blocks);
  const size_t count = bands.size();
  const auto for_bands = [&](const auto& body) { run_tasks(count, vocabulary * tokens, body); };
  const Matrix<float> band_maxima = scratch<float>(count + 5, tokens);
  const Matrix<double> band_sums = scratch<double>(count + 1, tokens);
  float *maxima = band_maxima[count], *factors = band_maxima[count + 1], *at_targets = band_maxima[count + 2];
  float *target_logits = band_maxima[count + 3], *target_slopes = band_maxima[count + 4];
  double* losses = band_sums[count];

  for_bands([&](size_t index) {
    loops().exp_sums(bands[index].rows.logits, loss.cap, band_maxima[index], band_sums[index]);
  });

  for (size_t t = 0; t < tokens; ++t) {
    target_logits[t] = weights[t] == 0 ? 0 : logit_at(blocks, size_t(loss.targets[t]), t);
    target_slopes[t] = 1;
  }
  if (loss.cap) loops().soft_cap({target_logits, tokens}, loss.cap, target_slopes);

  parallel_ranges(tokens, kTokensAtOnce, [&](size_t begin, size_t end) {
    for (size_t t = begin; t < end; ++t) {
      maxima[t] = -FLT_MAX;
      factors[t] = at_targets[t] = 0;
      if (weights[t] == 0) continue;
      for (size_t band = 0; band < count; ++band) maxima[t] = std::max(maxima[t], band_maxima[band][t]);
      const double maximum = maxima[t];
      double sum = 0;
      for (size_t band = 0; band < count; ++band)
        sum += band_sums[band][t] * std::exp(band_maxima[band][t] - maximum);
      losses[t] = std::log(sum) + (maximum - target_logits[t]);
      factors[t] = float(weights[t] / sum);
      // expm1 gives softmax - 1 without the cancellation.
      const double slope = weights[t] * std::expm1(-losses[t]) * target_slopes[t];
      at_targets[t] = std::abs(slope) < FLT_MIN ? 0.f : float(slope);
    }
  });
  double total = 0;
  for (size_t t = 0; t < tokens; ++t) {
    if (weights[t] != 0) total += weights[t] * losses[t];
    if (loss.logprobs.data) loss.logprobs[t] = weights[t] == 0 ? 0.f : float(-losses[t]);
  }

  const Softmax softmax{maxima, factors, at_targets, loss.targets.data, loss.cap, loss.scale};
  Largest<Half> peak;
  for_bands([&](size_t index) {
    const auto& [logits, halves, floats] = bands[index].rows;
    if (halves.data || floats.data)
      peak.see(loops().softmax_gradient(logits, bands[index].first_row, softmax, halves, floats));
  });
  return {total, peak.value()};
}

}  // namespace ane_train
