// Borrowed views of arrays.
#pragma once

#include <cstddef>

namespace ane_train {

struct Block {
  std::size_t row, column, rows, columns;
};

// Rows are contiguous and `stride` elements apart. An optional matrix that is absent has no data.
template <class T>
struct Matrix {
  T* data = nullptr;
  std::size_t rows = 0, columns = 0;
  std::ptrdiff_t stride = 0;

  T* operator[](std::size_t row) const { return data + std::ptrdiff_t(row) * stride; }
  Matrix operator[](const Block& block) const {
    return data ? Matrix{(*this)[block.row] + block.column, block.rows, block.columns, stride} : Matrix{};
  }
  Matrix<const T> readonly() const { return {data, rows, columns, stride}; }
};

// A matrix in one of the two precisions; the other is absent.
template <class HalfType, class FloatType>
struct EitherMatrix {
  Matrix<HalfType> halves;
  Matrix<FloatType> floats;

  std::size_t rows() const { return halves.rows + floats.rows; }
  std::size_t columns() const { return halves.columns + floats.columns; }
  EitherMatrix operator[](const Block& block) const { return {halves[block], floats[block]}; }
};

template <class T>
struct Span {
  T* data = nullptr;
  std::size_t size = 0;

  T& operator[](std::size_t index) const { return data[index]; }
};

template <class T>
using In = Matrix<const T>;

}  // namespace ane_train
