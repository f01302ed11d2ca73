// The routines that read and write stored weights.
#include "host/checks.h"
#include "host/grid.h"
#include "host/routines.h"

namespace ane_train {
namespace {

// Whole rows, since a row of codes cannot be cut just anywhere.
template <class T>
Grid row_bands(const Matrix<T>& matrix) {
  return Grid::bands(matrix, kBlockElements / std::max<size_t>(matrix.columns, 1));
}

// How many values share a scale, once the codes are known to fit `rows` by `columns` values.
size_t group_size(const std::string& routine, In<std::uint8_t> codes, unsigned bits, size_t groups,
                  size_t rows, size_t columns) {
  if (codes.rows != rows || codes.columns * 8 != columns * bits) {
    refuse(routine + ": codes must have " + std::to_string(rows) + " rows of " +
           std::to_string(columns * bits) + " bits");
  }
  if (groups == 0 || columns % (8 * groups)) {
    refuse(routine + ": scales must have one column for each group of a multiple of 8 values");
  }
  return columns / groups;
}

void require_floats(const char* name, const StoredRows& stored, size_t rows, size_t columns) {
  if (stored.encoding == Encoding::kCodes) refuse(std::string(name) + " must be floats");
  require_shape(name, In<float>{nullptr, stored.bytes.rows, stored.columns(), 0}, rows, columns);
}

template <class T, class Loop>
float expand_with(Loop loop, const StoredWeight& weight, Matrix<T> out) {
  if (weight.values.encoding != Encoding::kCodes) {
    require_floats("expand: values", weight.values, out.rows, out.columns);
    if (weight.bits) refuse("expand: with bits, values must be uint32 codes");
    return row_bands(out).peak(
        [&](const Block& at) { return loop(weight.values.band(at), Groups{}, out[at]); });
  }
  const unsigned bits = weight.bits;
  if (bits < 2 || bits == 7 || bits > 8) refuse("expand: bits must be 2, 3, 4, 5, 6 or 8");
  const size_t count = weight.scales.columns();
  const size_t size = group_size("expand", weight.values.bytes, bits, count, out.rows, out.columns);
  require_floats("expand: scales", weight.scales, out.rows, count);
  require_floats("expand: biases", weight.biases, out.rows, count);
  return row_bands(out).peak([&](const Block& at) {
    const Matrix<float> both = scratch<float>(2 * at.rows, count);
    const Groups groups{bits, size, both[Block{0, 0, at.rows, count}],
                        both[Block{at.rows, 0, at.rows, count}]};
    loops().expand_to_float(weight.scales.band(at), {}, groups.scales);
    loops().expand_to_float(weight.biases.band(at), {}, groups.biases);
    return loop(weight.values.band(at), groups, out[at]);
  });
}

}  // namespace

float expand(const StoredWeight& weight, EitherMatrix<Half, float> out) {
  if (out.halves.data) return expand_with(loops().expand_to_half, weight, out.halves);
  return expand_with(loops().expand_to_float, weight, out.floats);
}

float quantize(StoredRows values, unsigned bits, Matrix<std::uint32_t> words, Matrix<float> scales,
               Matrix<float> biases) {
  const size_t rows = values.bytes.rows, columns = values.columns();
  const Matrix<std::uint8_t> codes{reinterpret_cast<std::uint8_t*>(words.data), words.rows, 4 * words.columns,
                                   4 * words.stride};
  require_floats("quantize: values", values, rows, columns);
  if (bits != 4 && bits != 8) refuse("quantize: bits must be 4 or 8");
  const size_t size = group_size("quantize", codes.readonly(), bits, scales.columns, rows, columns);
  require_shape("quantize: scales", scales, rows, scales.columns);
  require_like("quantize: biases", biases, scales);
  return row_bands(In<float>{nullptr, rows, columns, 0}).peak([&](const Block& at) {
    const Matrix<float> widened = scratch<float>(at.rows, columns);
    const std::uint32_t peak = loops().expand_to_float(values.band(at), {}, widened);
    const Block groups{at.row, 0, at.rows, scales.columns};
    loops().quantize(widened.readonly(), {bits, size, scales[groups], biases[groups]},
                     codes[Block{at.row, 0, at.rows, codes.columns}]);
    return peak;
  });
}

}  // namespace ane_train
