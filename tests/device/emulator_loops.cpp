// Runs every kind of step with the processor's fastest loops and with the portable ones, and compares the
// bits.
#include <cstdio>
#include <random>

#include "emulator/executable.h"

using namespace ane_train;
using namespace ane_train::emulator;

namespace {

constexpr Index kElements = 1 << 16;
constexpr Arithmetic kKeepsProducts = {0, 32768, false, false},
                     kDropsProducts = {0x1p-14f, 32768, true, false};
constexpr Arithmetic kFixedPoint = {0, 32768, false, true};

using Halves = std::vector<Half>;

Halves normal(float deviation) {
  static std::mt19937 engine(0);
  std::normal_distribution<float> distribution(0, deviation);
  Halves values(kElements);
  for (Half& value : values) value = float_to_half(distribution(engine));
  return values;
}

Operand matrix(std::size_t buffer, Index rows, Index columns, bool transposed = false) {
  return {buffer, Element::fp16, 0, {rows, columns}, transposed ? Shape{1, rows} : Shape{columns, 1}};
}

template <class Step>
Halves run(const Kernels& kernels, const Step& step, Halves x, Halves y, Arithmetic arithmetic) {
  Halves result(kElements);
  Executable executable({0, 2 * kElements, 2 * kElements, 2 * kElements}, {true, false, false, true},
                        arithmetic, kernels);
  executable.add(step);
  std::byte* buffers[] = {nullptr, reinterpret_cast<std::byte*>(x.data()),
                          reinterpret_cast<std::byte*>(y.data()),
                          reinterpret_cast<std::byte*>(result.data())};
  Arena arena;
  executable.run(arena, buffers);
  return result;
}

int failures = 0, comparisons = 0;

// The polynomial of exp is fused on some processors and not on others, which can move a result by one step.
template <class Step>
void compare(const Step& step, const Halves& x, const Halves& y, int steps_allowed,
             Arithmetic arithmetic = kKeepsProducts) {
  const Halves fast = run(*available_kernels().front(), step, x, y, arithmetic);
  const Halves portable = run(portable_kernels, step, x, y, arithmetic);
  ++comparisons;
  for (Index i = 0; i < kElements; ++i) {
    if (std::abs(fast[i] - portable[i]) > steps_allowed) {
      std::printf("comparison %d, element %td: %04x against %04x\n", comparisons, i, fast[i], portable[i]);
      ++failures;
      return;
    }
  }
}

void compare_maps() {
  using Kind = MapStep::Instruction::Kind;
  Halves every_half(kElements);
  for (Index i = 0; i < kElements; ++i) every_half[i] = Half(i);
  for (int code = 0; code <= int(Opcode::overflow_beyond); ++code) {
    const Opcode opcode = Opcode(code);
    const MapStep step = {{matrix(1, 255, 257), matrix(2, 255, 257, true), matrix(3, 255, 257)},
                          {{Kind::load, 0, 0, {}, {}},
                           {Kind::load, 1, 1, {}, {}},
                           {Kind::apply, 2, 0, opcode, {0, 1, 1}},
                           {Kind::store, 2, 2, {}, {}}}};
    compare(step, every_half, normal(8), opcode == Opcode::exp);
  }
}

void compare_matmuls() {
  for (const float deviation : {0.01f, 1.0f, 30.0f, 30000.0f}) {
    for (int flags = 0; flags < 4; ++flags) {
      const MatmulStep step = {matrix(1, 55, 301, flags & 1), matrix(2, 301, 43, flags & 2),
                               matrix(3, 55, 43)};
      for (const Arithmetic& arithmetic : {kKeepsProducts, kDropsProducts, kFixedPoint})
        compare(step, normal(deviation), normal(deviation), 0, arithmetic);
    }
  }
}

void compare_rows() {
  for (const bool transposed : {false, true}) {
    compare(SoftmaxStep{matrix(1, 70, 131, transposed), matrix(3, 70, 131)}, normal(3), normal(1), 1);
    for (const Reduction reduction : {Reduction::sum, Reduction::mean, Reduction::max}) {
      compare(ReduceStep{reduction, matrix(1, 70, 131, transposed), {3, Element::fp16, 0, {70}, {1}}},
              normal(3), normal(1), 0);
    }
  }
}

}  // namespace

int main() {
  compare_maps();
  compare_matmuls();
  compare_rows();
  std::printf("%s: %d of %d differ\n", available_kernels().front()->name, failures, comparisons);
  return failures > 0;
}
