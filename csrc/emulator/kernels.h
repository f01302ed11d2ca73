// The inner loops. They are written once, in vector/, and compiled for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "host/fp16.h"

namespace ane_train::emulator {

using Index = std::ptrdiff_t;

enum class Element { fp16, fp32, int8 };

// Where the chips differ.
struct Arithmetic {
  float smallest_product;  // matmul drops the products of lesser magnitude
  float matmul_limit;      // a partial sum that rounds to this or more has overflowed
  bool overflow_is_zero;   // otherwise it is infinite
  bool fixed_point;        // matmul sums in integers instead, which have their own step and limit
};

enum class Opcode {
  add,
  sub,
  mul,
  real_div,
  maximum,
  minimum,
  pow,
  less,
  less_equal,
  equal,
  not_equal,
  select,
  exp,
  sqrt,
  tanh,
  rsqrt,
  log,
  inverse,  // of a + b
  round,
  table_exp,
  table_inverse,
  table_log,
  table_sqrt,
  table_rsqrt,
  table_tanh,
  table_sigmoid,
  table_silu,
  quantize,        // the int8 nearest to a
  dequantize,      // (a - b) * c with ties to even, as a compiler folds a constant
  overflow_beyond  // a, or an infinity where its magnitude is more than b
};

// Part of a tensor in memory. Strides count elements, and are 0 along a broadcast axis.
struct Patch {
  void* data;
  Element element;
  Index rows, columns, row_stride, column_stride;
};

// The kernels may read and write this many floats past the count that they are given.
constexpr Index kSlack = 16;

// A matmul operand, cut into panels of `width` rows or columns. A panel is [depth][width] floats.
constexpr Index kPanelDepth = 256;
constexpr Index panel_floats(Index width) { return kPanelDepth * width + kSlack; }

// The left operand is packed a few rows at a time. The fixed-point loops keep three planes of such panels.
constexpr Index kRowsPackedAtOnce = 48, kNarrowestPanel = 6, kLeftPlanes = 3;
constexpr Index kLeftPlaneFloats = kRowsPackedAtOnce / kNarrowestPanel * panel_floats(kNarrowestPanel);

// One panel of the left operand times one of the right.
struct Tile {
  const float* left;
  const float* right;
  Index depth;
  float* sums;  // [tile_rows][tile_columns]
  bool first;   // the sums start from zero
};

// One way to sum products.
struct Accumulator {
  // Null, or what a left panel needs after it is packed.
  void (*prepare)(float* panel, Index depth);
  // For finite operands whose partial sums cannot overflow.
  void (*multiply)(const Tile&, const Arithmetic&);
  // For any operands. Where both apply, the two give the same bits.
  void (*multiply_guarded)(const Tile&, const Arithmetic&);
  void (*finish_tile)(float* sums, const Patch& to, const Arithmetic&);
  Index tile_floats;  // the room that a tile's sums take
};

struct Kernels {
  const char* name;

  // Between memory and dense floats. Loading turns NaN into +inf and -0 into 0; storing needs rounded values.
  void (*load)(const Patch& from, float* to);
  void (*store)(const float* from, const Patch& to);

  // Results are rounded to fp16, with ties away from zero.
  void (*apply)(Opcode, const float* a, const float* b, const float* c, float* result, Index count);
  void (*scale)(float* values, float factor, Index count);

  // These three do not round, and overwrite the slack.
  float (*largest)(float* values, Index count);
  double (*total)(float* values, Index count);
  void (*exp_of_difference)(float* values, float largest, Index count);

  Index tile_rows, tile_columns;
  // Rows of `from` run across the panels, its columns along the depth. Adds the largest squared norm in
  // each panel to `norms`.
  void (*pack_left)(const Patch& from, float* panels, float* norms);
  void (*pack_right)(const Patch& from, float* panels, float* norms);
  Accumulator floating, fixed;
};

// Those that this processor can run, fastest first.
const std::vector<const Kernels*>& available_kernels();

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

}  // namespace ane_train::emulator
