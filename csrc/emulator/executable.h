// A function lowered to steps, and the memory that it runs in.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <variant>
#include <vector>

#include "emulator/steps.h"

namespace ane_train::emulator {

// The intermediate values of every program of a device. Its lock makes evaluations take turns.
class Arena {
 public:
  void reserve(std::size_t bytes);
  void release();
  std::size_t size() const { return size_; }

 private:
  friend class Executable;
  std::mutex mutex_;
  std::unique_ptr<std::byte, void (*)(void*)> memory_{nullptr, std::free};
  std::size_t size_ = 0;
};

// Buffer 0 is the arena; the others are constants and surfaces. Adding a step checks that it stays inside
// them.
class Executable {
 public:
  Executable(std::vector<std::size_t> buffer_bytes, std::vector<bool> writable, Arithmetic arithmetic,
             const Kernels& kernels);

  void add(MapStep step);
  void add(MatmulStep step);
  void add(ReduceStep step);
  void add(SoftmaxStep step);

  const std::vector<std::size_t>& buffer_bytes() const { return buffer_bytes_; }
  bool writable(std::size_t buffer) const { return writable_[buffer]; }

  // `buffers` has an entry for each buffer; this fills in the arena's.
  void run(Arena& arena, std::byte** buffers) const;

 private:
  void check(const Operand& operand, bool written) const;

  std::vector<std::size_t> buffer_bytes_;
  std::vector<bool> writable_;
  Arithmetic arithmetic_;
  const Kernels& kernels_;
  std::vector<std::variant<MapStep, MatmulStep, ReduceStep, SoftmaxStep>> steps_;
};

}  // namespace ane_train::emulator
