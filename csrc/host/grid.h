// How the routines share a matrix among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "host/denormals.h"
#include "host/fp16.h"
#include "host/matrix.h"
#include "host/parallel.h"

namespace ane_train {

using std::size_t;

constexpr size_t kBlockElements = 1 << 15;
constexpr size_t kLeastParallelElements = 1 << 17;

// The largest of the magnitudes that several threads see, as bits, which order as the magnitudes do.
template <class Bits>
class Largest {
 public:
  void see(Bits bits) {
    for (Bits seen = largest_; bits > seen && !largest_.compare_exchange_weak(seen, bits);) {
    }
  }

  // NaN counts as inf.
  float value() const {
    if constexpr (sizeof(Bits) == sizeof(Half)) {
      return half_to_float(std::min<Half>(largest_, 0x7c00));
    } else {
      return bit_cast<float>(std::min<Bits>(largest_, 0x7f800000));
    }
  }

 private:
  std::atomic<Bits> largest_{0};
};

// Calls body(index) for each of `count` tasks, on the pool if together they cover enough elements.
template <class Body>
void run_tasks(size_t count, size_t elements, const Body& body) {
  const auto task = [&](size_t index) {
    const FlushDenormals flush;
    body(index);
  };
  if (elements >= kLeastParallelElements) return parallel_for(count, task);
  for (size_t index = 0; index < count; ++index) task(index);
}

// Cuts a matrix into blocks of at most `height` by `width`.
class Grid {
 public:
  Grid(size_t rows, size_t columns, size_t height, size_t width)
      : rows_(rows),
        columns_(columns),
        height_(std::max<size_t>(height, 1)),
        width_(std::max<size_t>(width, 1)) {}

  template <class T>
  static Grid elementwise(const Matrix<T>& matrix) {
    return {matrix.rows, matrix.columns, kBlockElements / std::max<size_t>(matrix.columns, 1),
            kBlockElements};
  }

  // For sums down the columns: each band of rows leaves a partial sum, and those are added in order.
  template <class T>
  static Grid bands(const Matrix<T>& matrix, size_t height) {
    return {matrix.rows, matrix.columns, height, matrix.columns};
  }

  size_t count() const { return divide_up(rows_, height_) * divide_up(columns_, width_); }

  // Calls body(block, its index).
  template <class Body>
  void run(const Body& body) const {
    const size_t across = divide_up(columns_, width_);
    run_tasks(count(), rows_ * columns_, [&](size_t index) {
      const size_t row = index / across * height_, column = index % across * width_;
      body(Block{row, column, std::min(height_, rows_ - row), std::min(width_, columns_ - column)}, index);
    });
  }

  // The largest of the magnitudes whose bits body(block) returns.
  template <class Body>
  float peak(const Body& body) const {
    Largest<decltype(body(Block{}))> largest;
    run([&](const Block& block, size_t) { largest.see(body(block)); });
    return largest.value();
  }

 private:
  size_t rows_, columns_, height_, width_;
};

// The calling thread's one buffer of this type. It only grows, so a steady state allocates nothing.
template <class T>
Matrix<T> scratch(size_t rows, size_t columns) {
  thread_local std::vector<T> buffer;
  if (buffer.size() < rows * columns) buffer.resize(rows * columns);
  return {buffer.data(), rows, columns, std::ptrdiff_t(columns)};
}

}  // namespace ane_train
