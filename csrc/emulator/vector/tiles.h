// The loops of matmul. Included after rows.h, with kTileRows, kTileVectors and widen_eight defined.
//
// A product of two halves is exact in fp32, and each sum takes its products in order. So the bits depend
// neither on the tiling nor on whether the multiply and the add are fused.

constexpr Index kTileColumns = kTileVectors * kLanes;

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, EightHalves{__VA_ARGS__})
#endif

ANE_TRAIN_INLINE void transpose(EightHalves (&block)[8]) {
#pragma GCC unroll 3
  for (int pass = 0; pass < 3; ++pass) {
    EightHalves mixed[8];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      mixed[2 * i] = SHUFFLE(block[i], block[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = SHUFFLE(block[i], block[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) block[i] = mixed[i];
  }
}

#undef SHUFFLE

// Eight steps of depth for up to eight rows; what lies outside the operand is zero. In a panel narrower than
// eight, each step spills into the next, which then overwrites it.
template <Index width>
ANE_TRAIN_INLINE void pack_block(const Patch& from, Index row, Index step, float* to) {
  constexpr Index kRows = std::min<Index>(width, 8);
  const Index rows = from.rows - row, steps = from.columns - step;
  const Index row_stride = from.row_stride, step_stride = from.column_stride;
  const Half* const data = static_cast<const Half*>(from.data);
  const Index start = row * row_stride + step * step_stride;
  if (steps >= 8 && step_stride == 1 && rows >= kRows) {
    EightHalves block[8] = {};
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i) std::memcpy(&block[i], data + start + i * row_stride, sizeof block[i]);
    transpose(block);
#pragma GCC unroll 8
    for (Index i = 0; i < 8; ++i) widen_eight(block[i], to + i * width);
  } else if (steps >= 8 && row_stride == 1 && rows >= 8) {
#pragma GCC unroll 8
    for (Index i = 0; i < 8; ++i) {
      EightHalves halves;
      std::memcpy(&halves, data + start + i * step_stride, sizeof halves);
      widen_eight(halves, to + i * width);
    }
  } else {
    for (Index i = 0; i < 8; ++i) {
      EightHalves halves = {};
      for (Index j = 0; i < steps && j < std::min(rows, kRows); ++j) {
        halves[j] = data[start + j * row_stride + i * step_stride];
      }
      widen_eight(halves, to + i * width);
    }
  }
}

template <Index width>
float largest_squared_norm(const float* panel, Index depth) {
  constexpr Index kSteps = width > 8 ? 4 : 8, kVectors = kSteps * width / kLanes;
  Floats squares[kVectors] = {};
  for (Index step = 0; step < depth; step += kSteps) {
#pragma GCC unroll 16
    for (Index i = 0; i < kVectors; ++i) {
      const Floats values = read(panel + step * width + i * kLanes);
      squares[i] += values * values;
    }
  }
  float parts[kSteps * width], result = 0;
#pragma GCC unroll 16
  for (Index i = 0; i < kVectors; ++i) write(parts + i * kLanes, as_input(squares[i]));
  for (Index row = 0; row < width; ++row) {
    float norm = 0;
    for (Index step = 0; step < kSteps; ++step) norm += parts[step * width + row];
    result = std::max(result, norm);
  }
  return result;
}

template <Index width>
void pack(const Patch& operand, float* panels, float* norms) {
  const Patch from = operand;
  const Index count = (from.rows + width - 1) / width;
  // Either way round, the source is read along its rows in memory.
  const Index sweep = from.column_stride == 1 ? kPanelDepth : 8;
  for (Index start = 0; start < from.columns; start += sweep) {
    const Index end = std::min(start + sweep, from.columns);
    for (Index panel = 0; panel < count; ++panel) {
      for (Index row = 0; row < width; row += 8) {
        float* const to = panels + panel * panel_floats(width) + row;
        for (Index step = start; step < end; step += 8)
          pack_block<width>(from, panel * width + row, step, to + step * width);
      }
    }
  }
  for (Index panel = 0; panel < count; ++panel) {
    norms[panel] += largest_squared_norm<width>(panels + panel * panel_floats(width), from.columns);
  }
}

enum class Care { none, drop_small_products, everything };

// The least sum that rounds to the limit, which is a power of two.
ANE_TRAIN_INLINE Floats overflowing_sum(const Arithmetic& arithmetic) {
  return splat(arithmetic.matmul_limit * (1 - 0x1p-12f));
}

template <Care care, Index rows>
ANE_TRAIN_INLINE void multiply_rows(const Tile& tile, Index first_row, const Arithmetic& arithmetic) {
  const Floats smallest = splat(arithmetic.smallest_product), overflowing = overflowing_sum(arithmetic);
  const float* left = tile.left + first_row;
  const float* right = tile.right;
  float* const stored = tile.sums + first_row * kTileColumns;
  Floats sums[rows * kTileVectors];
#pragma GCC unroll 32
  for (Index i = 0; i < rows * kTileVectors; ++i) sums[i] = tile.first ? Floats{} : read(stored + i * kLanes);
#pragma GCC unroll 2
  for (Index steps = tile.depth; steps > 0; --steps, left += kTileRows, right += kTileColumns) {
#pragma GCC unroll 8
    for (Index row = 0; row < rows; ++row) {
      const Floats a = splat(left[row]);
#pragma GCC unroll 4
      for (Index column = 0; column < kTileVectors; ++column) {
        const Floats b = read(right + column * kLanes);
        Floats& sum = sums[row * kTileVectors + column];
        if constexpr (care == Care::none) {
          sum += a * b;
        } else {
          // The comparison also drops the NaN of 0 * inf.
          const Floats product = care == Care::everything ? as_input(a) * as_input(b) : a * b;
          sum += keep_where(magnitude(product) >= smallest, product);
          if constexpr (care == Care::everything)
            sum = magnitude(sum) >= overflowing ? infinity_like(sum) : sum;
        }
      }
    }
  }
#pragma GCC unroll 32
  for (Index i = 0; i < rows * kTileVectors; ++i) write(stored + i * kLanes, sums[i]);
}

// Half a tile at a time leaves registers for the checks.
template <Care care>
void multiply_with_care(const Tile& tile, const Arithmetic& arithmetic) {
  for (Index row = 0; row < kTileRows; row += kTileRows / 2)
    multiply_rows<care, kTileRows / 2>(tile, row, arithmetic);
}

void multiply(const Tile& tile, const Arithmetic& arithmetic) {
  if (arithmetic.smallest_product > 0) return multiply_with_care<Care::drop_small_products>(tile, arithmetic);
  multiply_rows<Care::none, kTileRows>(tile, 0, arithmetic);
}

void finish_tile(float* sums, const Patch& to, const Arithmetic& arithmetic) {
  const Floats ceiling = splat(arithmetic.overflow_is_zero ? arithmetic.matmul_limit : kInfinity);
  const Index rows = to.rows, row_stride = to.row_stride;
  const bool whole_rows = to.columns == kTileColumns && to.column_stride == 1;
  Half* destination = static_cast<Half*>(to.data);
  for (Index row = 0; row < rows; ++row, sums += kTileColumns, destination += row_stride) {
    for (Index i = 0; i < kTileColumns; i += kLanes) {
      const Floats sum = read(sums + i);
      const Floats result = ready_to_narrow(keep_where(magnitude(sum) <= ceiling, sum));
      whole_rows ? narrow(result, destination + i) : write(sums + i, result);
    }
    if (!whole_rows) store_halves(sums, destination, to.column_stride, to.columns);
  }
}
