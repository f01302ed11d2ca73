// Cross-entropy, from logits that may lie in several blocks of rows.
#include <cfloat>
#include <cmath>

#include "host/checks.h"
#include "host/grid.h"
#include "host/routines.h"

namespace ane_train {
namespace {

// A band stays in cache between finding its maxima and summing, so the loss reads memory once. Bands take no
// notice of the blocks, so the result does not depend on how the rows are cut.
constexpr size_t kBandRows = 256;
constexpr size_t kTokensAtOnce = 32;

// Calls body(block, the part of it that is in the band, that part's row in the vocabulary).
template <class Body>
void for_blocks_in(const Block& band, const std::vector<LogitBlock>& blocks, const Body& body) {
  size_t start = 0;
  for (const LogitBlock& block : blocks) {
    const size_t first = std::max(start, band.row),
                 end = std::min(start + block.logits.rows(), band.row + band.rows);
    if (first < end) body(block, Block{first - start, 0, end - first, band.columns}, first);
    start += block.logits.rows();
  }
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
    require_shape("cross_entropy: logits", In<float>{nullptr, logits.rows(), logits.columns(), 0},
                  logits.rows(), tokens);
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
  float logit = 0;
  for_blocks_in(Block{row, 0, 1, 0}, blocks, [&](const LogitBlock& block, const Block& at, size_t) {
    const auto& [halves, floats] = block.logits;
    logit = halves.data ? half_to_float(halves[at.row][token]) : floats[at.row][token];
  });
  return logit;
}

}  // namespace

std::pair<double, float> cross_entropy(const std::vector<LogitBlock>& blocks, const Loss& loss) {
  const size_t vocabulary = check(blocks, loss), tokens = loss.targets.size;
  const Span<const float> weights = loss.weights;
  const Grid bands(vocabulary, tokens, kBandRows, tokens);
  const size_t count = bands.count();
  const Matrix<float> band_maxima = scratch<float>(count + 5, tokens);
  const Matrix<double> band_sums = scratch<double>(count + 1, tokens);
  float *maxima = band_maxima[count], *factors = band_maxima[count + 1], *at_targets = band_maxima[count + 2];
  float *target_logits = band_maxima[count + 3], *target_slopes = band_maxima[count + 4];
  double* losses = band_sums[count];

  bands.run([&](const Block& band, size_t index) {
    std::fill_n(band_maxima[index], tokens, -FLT_MAX);  // Finite, so that a run of -inf sums to 0, not NaN.
    std::fill_n(band_sums[index], tokens, 0.0);
    for_blocks_in(band, blocks, [&](const LogitBlock& block, const Block& at, size_t) {
      loops().column_maxima(block.logits[at], band_maxima[index]);
    });
    if (loss.cap) loops().soft_cap({band_maxima[index], tokens}, loss.cap, nullptr);
    for_blocks_in(band, blocks, [&](const LogitBlock& block, const Block& at, size_t) {
      loops().exp_sums(block.logits[at], loss.cap, band_maxima[index], band_sums[index]);
    });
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

  const auto has_gradient = [](const LogitBlock& block) { return block.halves.data || block.floats.data; };
  if (std::none_of(blocks.begin(), blocks.end(), has_gradient)) return {total, 0.f};
  const Softmax softmax{maxima, factors, at_targets, loss.targets.data, loss.cap, loss.scale};
  const float peak = bands.peak([&](const Block& band) {
    Half largest = 0;
    for_blocks_in(band, blocks, [&](const LogitBlock& block, const Block& at, size_t row) {
      largest = std::max(largest, loops().softmax_gradient(block.logits[at], row, softmax, block.halves[at],
                                                           block.floats[at]));
    });
    return largest;
  });
  return {total, peak};
}

}  // namespace ane_train
