// A blocked matmul that reads fp16 in any layout. It widens while it packs, and rounds as it stores.
#include <algorithm>
#include <cstring>

#include "emulator/steps.h"
#include "host/parallel.h"

namespace ane_train::emulator {
namespace {

// A task owns at most this much of the result. Each size is a multiple of every instruction set's tile.
constexpr Index kTaskRows = 384, kTaskColumns = 256;
constexpr Index kProductsWorthSharing = 1 << 20;

constexpr Index kLeftFloats = kLeftPlanes * kLeftPlaneFloats;
constexpr Index kRightFloats = kTaskColumns / 8 * panel_floats(8);
static_assert(kLeftFloats + kRightFloats + 2 * kTaskRows * kTaskColumns + kSlack <= kScratchFloats);

Patch part(const Patch& whole, Index row, Index rows, Index column, Index columns) {
  Half* const data = static_cast<Half*>(whole.data) + row * whole.row_stride + column * whole.column_stride;
  return {data,
          whole.element,
          std::min(rows, whole.rows - row),
          std::min(columns, whole.columns - column),
          whole.row_stride,
          whole.column_stride};
}

Patch transposed(const Patch& patch) {
  return {patch.data, patch.element, patch.columns, patch.rows, patch.column_stride, patch.row_stride};
}

Patch matrix_of(const Operand& operand, Index batch, const Context& context) {
  const Index rows = operand.rank() - 2;
  return {context.address(operand, operand.walk(batch, 0, rows)),
          operand.element,
          operand.shape[rows],
          operand.shape[rows + 1],
          operand.strides[rows],
          operand.strides[rows + 1]};
}

// Asks for the next patch a few cache lines at a time, so that weights arrive from memory while tiles are
// computed.
class Prefetcher {
 public:
  Prefetcher(const Patch& next, Index calls) : patch_(next.column_stride == 1 ? next : transposed(next)) {
    if (patch_.column_stride != 1 || patch_.columns == 0) patch_.rows = 0;
    lines_per_call_ = pieces(patch_.rows * (pieces(patch_.columns, kLine) + 1), calls);
  }

  void advance() {
    for (Index line = 0; line < lines_per_call_ && row_ < patch_.rows; ++line) {
      const Index column = std::min(column_, patch_.columns - 1);
      __builtin_prefetch(static_cast<const Half*>(patch_.data) + row_ * patch_.row_stride + column, 0, 2);
      column_ += kLine;
      if (column == patch_.columns - 1) {
        column_ = 0;
        ++row_;
      }
    }
  }

 private:
  static constexpr Index kLine = 64 / sizeof(Half);
  Patch patch_;
  Index lines_per_call_, row_ = 0, column_ = 0;
};

// The steps of depth outside which a packed panel holds only zeros.
struct Span {
  Index begin, end;
};

// It looks at eight steps at a time, which is how a panel is packed.
Span nonzero_steps(const float* panel, Index width, Index depth) {
  const auto are_zero = [&](Index step) {
    std::uint32_t any = 0, bits;
    for (Index i = 0; i < 8 * width; ++i) {
      std::memcpy(&bits, panel + step * width + i, sizeof bits);
      any |= bits;
    }
    return any << 1 == 0;
  };
  Index begin = 0, end = pieces(depth, 8) * 8;
  while (begin < end && are_zero(end - 8)) end -= 8;
  while (begin < end && are_zero(begin)) begin += 8;
  return {begin, std::min(end, depth)};
}

// left is [rows, depth] and right is [columns, depth].
void multiply_part(const Patch& left, const Patch& right, const Patch& result, const Context& context) {
  const Kernels& kernels = context.kernels;
  const Accumulator& accumulator = context.arithmetic.fixed_point ? kernels.fixed : kernels.floating;
  const Index tile_rows = kernels.tile_rows, tile_columns = kernels.tile_columns,
              tile_floats = accumulator.tile_floats;
  const Index depth = left.columns, right_panels = pieces(right.rows, tile_columns);
  float* const packed_left = scratch();
  float* const packed_right = packed_left + kLeftFloats;
  float* const sums = packed_right + kRightFloats;

  // By Cauchy-Schwarz no partial sum exceeds the product of two norms. The margin covers their rounding.
  float left_norms[kTaskRows / kNarrowestPanel] = {}, right_norms[kTaskColumns / 8] = {};
  const float safe = 0.9f * context.arithmetic.matmul_limit * context.arithmetic.matmul_limit;

  for (Index step = 0; step < depth; step += kPanelDepth) {
    const bool first = step == 0, last = step + kPanelDepth >= depth;
    kernels.pack_right(part(right, 0, right.rows, step, kPanelDepth), packed_right, right_norms);
    const Index steps = std::min(kPanelDepth, depth - step);
    Span left_spans[kRowsPackedAtOnce / kNarrowestPanel], right_spans[kTaskColumns / 8];
    for (Index j = 0; j < right_panels; ++j)
      right_spans[j] = nonzero_steps(packed_right + j * panel_floats(tile_columns), tile_columns, steps);
    for (Index row = 0; row < left.rows; row += kRowsPackedAtOnce) {
      const Patch rows = part(left, row, kRowsPackedAtOnce, step, kPanelDepth);
      const Index first_panel = row / tile_rows, left_panels = pieces(rows.rows, tile_rows);
      kernels.pack_left(rows, packed_left, left_norms + first_panel);
      for (Index i = 0; i < left_panels; ++i) {
        float* const panel = packed_left + i * panel_floats(tile_rows);
        left_spans[i] = nonzero_steps(panel, tile_rows, steps);
        if (accumulator.prepare) accumulator.prepare(panel, steps);
      }

      const bool more_rows = row + kRowsPackedAtOnce < left.rows;
      Prefetcher prefetcher(
          more_rows ? part(left, row + kRowsPackedAtOnce, kRowsPackedAtOnce, step, kPanelDepth)
                    : part(left, 0, last ? 0 : kRowsPackedAtOnce, last ? 0 : step + kPanelDepth, kPanelDepth),
          left_panels * right_panels);
      for (Index j = 0; j < right_panels; ++j) {
        for (Index i = 0; i < left_panels; ++i) {
          prefetcher.advance();
          float* const tile_sums =
              sums + (first && last ? 0 : ((first_panel + i) * right_panels + j) * tile_floats);
          const bool harmless = left_norms[first_panel + i] * right_norms[j] < safe;
          // Zeros times finite values change no sum. Masked attention and padded adapters have many.
          const Index end = harmless ? std::min(left_spans[i].end, right_spans[j].end) : steps;
          const Index begin =
              harmless ? std::min(std::max(left_spans[i].begin, right_spans[j].begin), end) : 0;
          const Tile tile = {packed_left + i * panel_floats(tile_rows) + begin * tile_rows,
                             packed_right + j * panel_floats(tile_columns) + begin * tile_columns,
                             end - begin, tile_sums, first};
          (harmless ? accumulator.multiply : accumulator.multiply_guarded)(tile, context.arithmetic);
          if (last) {
            const Patch destination =
                part(result, row + i * tile_rows, tile_rows, j * tile_columns, tile_columns);
            accumulator.finish_tile(tile_sums, destination, context.arithmetic);
          }
        }
      }
    }
  }
}

}  // namespace

void MatmulStep::run(const Context& context) const {
  const Index batch_axes = result.rank() - 2, batches = result.count(0, batch_axes);
  const Index rows = result.shape[batch_axes], columns = result.shape.back();
  const bool shared = batches * rows * columns * left.shape.back() >= kProductsWorthSharing;

  // Equal tasks, in a number that keeps every thread busy to the end.
  const Index threads = shared ? Index(thread_count()) : 1, tile_rows = context.kernels.tile_rows;
  const Index across = pieces(columns, kTaskColumns);
  Index down = pieces(rows, kTaskRows);
  while (batches * across * down % threads != 0 && batches * across * down < 4 * threads) ++down;
  const Index task_rows = pieces(pieces(rows, down), tile_rows) * tile_rows;
  down = pieces(rows, task_rows);

  const Index tasks = batches * down * across;
  parallel_ranges(tasks, shared ? 1 : tasks, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index batch = task / across / down, row = task / across % down * task_rows,
                  column = task % across * kTaskColumns;
      const Patch a = matrix_of(left, batch, context), b = transposed(matrix_of(right, batch, context));
      multiply_part(part(a, row, task_rows, 0, a.columns), part(b, column, kTaskColumns, 0, b.columns),
                    part(matrix_of(result, batch, context), row, task_rows, column, kTaskColumns), context);
    }
  });
}

}  // namespace ane_train::emulator
