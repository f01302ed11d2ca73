// The routines' checks of their arguments. Each throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "host/matrix.h"

namespace ane_train {

[[noreturn]] inline void refuse(const std::string& reason) { throw std::invalid_argument(reason); }

template <class T>
void require_shape(const char* name, const Matrix<T>& matrix, std::size_t rows, std::size_t columns) {
  if (matrix.rows == rows && matrix.columns == columns) return;
  refuse(std::string(name) + " must have shape (" + std::to_string(rows) + ", " + std::to_string(columns) +
         "), not (" + std::to_string(matrix.rows) + ", " + std::to_string(matrix.columns) + ")");
}

template <class T, class U>
void require_shape(const char* name, const EitherMatrix<T, U>& matrix, std::size_t rows,
                   std::size_t columns) {
  require_shape(name, In<float>{nullptr, matrix.rows(), matrix.columns(), 0}, rows, columns);
}

template <class T, class U>
void require_like(const char* name, const Matrix<T>& matrix, const Matrix<U>& model) {
  require_shape(name, matrix, model.rows, model.columns);
}

template <class T>
void require_size(const char* name, const Span<T>& span, std::size_t size) {
  if (span.size == size) return;
  refuse(std::string(name) + " must have " + std::to_string(size) + " elements, not " +
         std::to_string(span.size));
}

inline void require_token(const char* name, Span<const std::int32_t> ids, std::size_t index,
                          std::size_t vocabulary) {
  if (ids[index] >= 0 && std::size_t(ids[index]) < vocabulary) return;
  refuse(std::string(name) + "[" + std::to_string(index) + "] is " + std::to_string(ids[index]) +
         ", outside a vocabulary of " + std::to_string(vocabulary));
}

}  // namespace ane_train
