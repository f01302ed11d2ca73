// The four kinds of step that an executable is made of.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "emulator/kernels.h"

namespace ane_train::emulator {

using Shape = std::vector<Index>;

constexpr Index element_bytes(Element element) {
  return element == Element::fp32 ? 4 : element == Element::fp16 ? 2 : 1;
}

// A strided view into one of a request's buffers. The offset and the strides count elements.
struct Operand {
  std::size_t buffer;
  Element element;
  Index offset;
  Shape shape, strides;

  Index rank() const { return Index(shape.size()); }

  // The offset of entry `position` in a row-major walk over the axes [first, last).
  Index walk(Index position, Index first, Index last) const {
    Index distance = 0;
    for (Index axis = last - 1; axis >= first && position > 0; position /= shape[axis], --axis) {
      distance += position % shape[axis] * strides[axis];
    }
    return distance;
  }

  Index count(Index first, Index last) const {
    Index product = 1;
    for (Index axis = first; axis < last; ++axis) product *= shape[axis];
    return product;
  }
};

struct Context {
  std::byte* const* buffers;
  const Kernels& kernels;
  const Arithmetic& arithmetic;

  void* address(const Operand& operand, Index distance) const {
    return buffers[operand.buffer] + (operand.offset + distance) * element_bytes(operand.element);
  }
};

// Each thread has this much working memory, which it gets on first use and keeps.
constexpr Index kScratchFloats = 5 << 16;
float* scratch();

// The number of elements below which a piece of element-wise work is not worth a task.
constexpr Index kTaskElements = 1 << 14;

constexpr Index pieces(Index count, Index size) { return (count + size - 1) / size; }

// Element-wise instructions over operands of one shape. A block of elements goes through all of them in the
// cache.
struct MapStep {
  static constexpr std::size_t kRegisters = 64;

  struct Instruction {
    enum class Kind { load, apply, store } kind;
    std::size_t target;  // the register that is loaded, computed or stored
    std::size_t operand;
    Opcode opcode;
    std::array<std::size_t, 3> sources;
  };

  std::vector<Operand> operands;
  std::vector<Instruction> instructions;

  void run(const Context&) const;
};

// [..., m, k] times [..., k, n], all fp16.
struct MatmulStep {
  Operand left, right, result;

  void run(const Context&) const;
};

enum class Reduction { sum, mean, max };

// The source has the result's axes, and then the reduced ones.
struct ReduceStep {
  Reduction reduction;
  Operand source, result;

  void run(const Context&) const;
};

// Along the last axis.
struct SoftmaxStep {
  Operand source, result;

  void run(const Context&) const;
};

}  // namespace ane_train::emulator
