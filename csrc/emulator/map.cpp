#include <algorithm>

#include "emulator/steps.h"
#include "host/parallel.h"

namespace ane_train::emulator {
namespace {

constexpr Index kBlockElements = 512;
constexpr Index kRegisterFloats = kBlockElements + kSlack;
static_assert(MapStep::kRegisters * kRegisterFloats <= kScratchFloats);

// Rows and columns of the last two axes, at one position along the others.
struct Block {
  Index plane, row, column, rows, columns;
};

Patch patch_of(const Operand& operand, const Block& block, const Context& context) {
  const Index planes = operand.rank() - 2;
  const Index row_stride = operand.strides[planes], column_stride = operand.strides[planes + 1];
  void* const data = context.address(
      operand, operand.walk(block.plane, 0, planes) + block.row * row_stride + block.column * column_stride);
  if (row_stride == block.columns * column_stride) {
    return {data, operand.element, 1, block.rows * block.columns, 0, column_stride};
  }
  return {data, operand.element, block.rows, block.columns, row_stride, column_stride};
}

void run_block(const MapStep& step, const Block& block, const Context& context, float* registers) {
  using Kind = MapStep::Instruction::Kind;
  const auto at = [&](std::size_t index) { return registers + index * kRegisterFloats; };
  for (const auto& [kind, target, operand, opcode, sources] : step.instructions) {
    switch (kind) {
      case Kind::load:
        context.kernels.load(patch_of(step.operands[operand], block, context), at(target));
        break;
      case Kind::apply:
        context.kernels.apply(opcode, at(sources[0]), at(sources[1]), at(sources[2]), at(target),
                              block.rows * block.columns);
        break;
      case Kind::store:
        context.kernels.store(at(target), patch_of(step.operands[operand], block, context));
        break;
    }
  }
}

}  // namespace

void MapStep::run(const Context& context) const {
  const Operand& any = operands.front();
  const Index planes = any.count(0, any.rank() - 2), rows = any.shape[any.rank() - 2],
              columns = any.shape.back();
  const Index block_columns = std::min(columns, kBlockElements);
  const Index block_rows = std::min(rows, kBlockElements / block_columns);
  const Index across = pieces(columns, block_columns), down = pieces(rows, block_rows);
  const Index blocks_per_task = kTaskElements / (block_rows * block_columns);
  parallel_ranges(planes * down * across, blocks_per_task, [&](Index begin, Index end) {
    float* const registers = scratch();
    for (Index index = begin; index < end; ++index) {
      const Index row = index / across % down * block_rows, column = index % across * block_columns;
      const Block block = {index / across / down, row, column, std::min(block_rows, rows - row),
                           std::min(block_columns, columns - column)};
      run_block(*this, block, context, registers);
    }
  });
}

}  // namespace ane_train::emulator
