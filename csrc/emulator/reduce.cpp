// Reductions and softmax. Both sum in double and round once.
#include <algorithm>
#include <limits>

#include "emulator/steps.h"
#include "host/parallel.h"

namespace ane_train::emulator {
namespace {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// A row that is longer than this is taken in pieces.
constexpr Index kPiece = 1 << 16;
static_assert(kPiece + kSlack <= kScratchFloats);

// The last axis of an operand, at one position along the others.
class Row {
 public:
  Row(const Operand& operand, Index position, const Context& context)
      : operand_(operand), start_(operand.walk(position, 0, operand.rank() - 1)), context_(context) {}

  Patch piece(Index first, Index size = kPiece) const {
    const Index stride = operand_.strides.back();
    return {context_.address(operand_, start_ + first * stride),
            operand_.element,
            1,
            std::min(size, operand_.shape.back() - first),
            0,
            stride};
  }

 private:
  const Operand& operand_;
  Index start_;
  const Context& context_;
};

double identity(Reduction reduction) { return reduction == Reduction::max ? kLowest : 0; }

float finished(const ReduceStep& step, double accumulated) {
  if (step.reduction != Reduction::mean) return float(accumulated);
  return float(accumulated / double(step.source.count(step.result.rank(), step.source.rank())));
}

constexpr Index kResultsAtOnce = 256;

// For a source whose reduced axis is the dense one: each result is a fold along rows.
void reduce_along(const ReduceStep& step, Index first, Index count, const Context& context, double* results) {
  const Kernels& kernels = context.kernels;
  const Index rows = step.source.count(step.result.rank(), step.source.rank() - 1);
  float* const values = scratch();
  for (Index index = 0; index < count * rows; ++index) {
    const Row row(step.source, first * rows + index, context);
    double& result = results[index / rows];
    for (Index start = 0; start < step.source.shape.back(); start += kPiece) {
      const Patch piece = row.piece(start);
      kernels.load(piece, values);
      result = step.reduction == Reduction::max
                   ? std::max<double>(result, kernels.largest(values, piece.columns))
                   : result + kernels.total(values, piece.columns);
    }
  }
}

// For a source whose kept axis is the dense one: neighbouring results grow together.
void reduce_across(const ReduceStep& step, Index first, Index count, const Context& context,
                   double* results) {
  const Operand& source = step.source;
  const Index kept = step.result.rank(), start = source.walk(first, 0, kept),
              terms = source.count(kept, source.rank());
  float* const values = scratch();
  for (Index term = 0; term < terms; ++term) {
    void* const data = context.address(source, start + source.walk(term, kept, source.rank()));
    context.kernels.load({data, source.element, 1, count, 0, source.strides[kept - 1]}, values);
    if (step.reduction == Reduction::max) {
      for (Index i = 0; i < count; ++i) results[i] = std::max<double>(results[i], values[i]);
    } else {
      for (Index i = 0; i < count; ++i) results[i] += values[i];
    }
  }
}

void softmax_row(const Row& source, const Row& result, Index length, const Context& context, float* values) {
  const Kernels& kernels = context.kernels;
  const bool stays_loaded = length <= kPiece;
  float largest = kLowest;
  for (Index start = 0; start < length; start += kPiece) {
    kernels.load(source.piece(start), values);
    largest = std::max(largest, kernels.largest(values, std::min(kPiece, length - start)));
  }
  double total = 0;
  for (Index start = 0; start < length; start += kPiece) {
    const Index count = std::min(kPiece, length - start);
    if (!stays_loaded) kernels.load(source.piece(start), values);
    kernels.exp_of_difference(values, largest, count);
    total += kernels.total(values, count);
  }
  for (Index start = 0; start < length; start += kPiece) {
    const Index count = std::min(kPiece, length - start);
    if (!stays_loaded) {
      kernels.load(source.piece(start), values);
      kernels.exp_of_difference(values, largest, count);
    }
    kernels.scale(values, float(1 / total), count);
    kernels.store(values, result.piece(start));
  }
}

}  // namespace

// Up to 8,192 halves sum exactly in double, and longer sums are right to 2^-53, so the order does not show in
// fp16.
void ReduceStep::run(const Context& context) const {
  const Index width = result.shape.back(), groups = pieces(width, kResultsAtOnce);
  const Index group_elements = std::min(width, kResultsAtOnce) * source.count(result.rank(), source.rank());
  const bool across = width > 1 && source.strides[result.rank() - 1] < source.strides.back();
  const Index all_groups = result.count(0, result.rank() - 1) * groups;
  parallel_ranges(all_groups, pieces(kTaskElements, group_elements), [&](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      const Index row = group / groups, column = group % groups * kResultsAtOnce;
      const Patch destination = Row(result, row, context).piece(column, kResultsAtOnce);
      double results[kResultsAtOnce];
      std::fill_n(results, destination.columns, identity(reduction));
      (across ? reduce_across : reduce_along)(*this, row * width + column, destination.columns, context,
                                              results);
      float* const values = scratch();
      for (Index i = 0; i < destination.columns; ++i) values[i] = finished(*this, results[i]);
      context.kernels.scale(values, 1, destination.columns);
      context.kernels.store(values, destination);
    }
  });
}

void SoftmaxStep::run(const Context& context) const {
  const Index length = source.shape.back();
  parallel_ranges(
      source.count(0, source.rank() - 1), pieces(kTaskElements, length), [&](Index begin, Index end) {
        float* const values = scratch();
        for (Index row = begin; row < end; ++row) {
          softmax_row(Row(source, row, context), Row(result, row, context), length, context, values);
        }
      });
}

}  // namespace ane_train::emulator
