#include "emulator/executable.h"

#include <algorithm>
#include <stdexcept>

namespace ane_train::emulator {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr Index kMostElements = Index(1) << 40;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool starts_with(const Shape& shape, const Shape& prefix, Index axes) {
  return std::equal(prefix.begin(), prefix.begin() + axes, shape.begin());
}

}  // namespace

float* scratch() {
  struct alignas(kAlignment) Memory {
    float floats[kScratchFloats];
  };
  thread_local const auto memory = std::make_unique<Memory>();
  return memory->floats;
}

void Arena::reserve(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes <= size_) return;
  void* memory = nullptr;
  if (posix_memalign(&memory, kAlignment, bytes) != 0) throw std::bad_alloc();
  memory_.reset(static_cast<std::byte*>(memory));
  size_ = bytes;
}

void Arena::release() {
  const std::lock_guard lock(mutex_);
  memory_.reset();
  size_ = 0;
}

Executable::Executable(std::vector<std::size_t> buffer_bytes, std::vector<bool> writable,
                       Arithmetic arithmetic, const Kernels& kernels)
    : buffer_bytes_(std::move(buffer_bytes)),
      writable_(std::move(writable)),
      arithmetic_(arithmetic),
      kernels_(kernels) {
  require(!buffer_bytes_.empty() && buffer_bytes_.size() == writable_.size(),
          "each buffer needs a size and a mode");
}

void Executable::check(const Operand& operand, bool written) const {
  require(operand.buffer < buffer_bytes_.size(), "an operand names no buffer");
  require(!written || writable_[operand.buffer], "a step writes to a read-only buffer");
  require(!operand.shape.empty() && operand.shape.size() == operand.strides.size(),
          "each axis needs a stride");
  require(operand.offset >= 0 && operand.offset < kMostElements, "an operand's offset is out of range");
  Index last = operand.offset, elements = 1;
  for (Index axis = 0; axis < operand.rank(); ++axis) {
    const Index size = operand.shape[axis], stride = operand.strides[axis];
    require(size > 0 && size <= kMostElements / elements, "an operand's shape is out of range");
    require(stride >= 0 && stride <= kMostElements / size, "an operand's stride is out of range");
    require(!written || stride > 0 || size == 1, "a step writes to a broadcast operand");
    elements *= size;
    last += (size - 1) * stride;
  }
  require(std::size_t((last + 1) * element_bytes(operand.element)) <= buffer_bytes_[operand.buffer],
          "an operand reaches past its buffer");
}

void Executable::add(MapStep step) {
  using Kind = MapStep::Instruction::Kind;
  require(!step.operands.empty(), "a map needs an operand");
  for (const Operand& operand : step.operands) {
    check(operand, false);
    require(operand.rank() >= 2 && operand.shape == step.operands[0].shape,
            "a map's operands need one shape, of two axes or more");
  }
  for (const MapStep::Instruction& instruction : step.instructions) {
    const std::size_t highest = *std::max_element(instruction.sources.begin(), instruction.sources.end());
    require(std::max(highest, instruction.target) < MapStep::kRegisters, "a map uses too many registers");
    require(instruction.operand < step.operands.size(), "an instruction names no operand");
    if (instruction.kind == Kind::store) check(step.operands[instruction.operand], true);
  }
  steps_.emplace_back(std::move(step));
}

void Executable::add(MatmulStep step) {
  const Index batch_axes = step.result.rank() - 2;
  for (const Operand* operand : {&step.result, &step.left, &step.right}) {
    check(*operand, operand == &step.result);
    require(operand->element == Element::fp16, "matmul takes fp16");
    require(batch_axes >= 0 && operand->rank() == step.result.rank() &&
                starts_with(operand->shape, step.result.shape, batch_axes),
            "matmul's operands need the same batch axes");
  }
  require(step.left.shape[batch_axes] == step.result.shape[batch_axes] &&
              step.left.shape.back() == step.right.shape[batch_axes] &&
              step.right.shape.back() == step.result.shape.back(),
          "matmul's shapes do not fit");
  steps_.emplace_back(std::move(step));
}

void Executable::add(ReduceStep step) {
  check(step.source, false);
  check(step.result, true);
  require(step.source.rank() > step.result.rank() &&
              starts_with(step.source.shape, step.result.shape, step.result.rank()),
          "a reduction's source needs the result's axes, then the reduced ones");
  steps_.emplace_back(std::move(step));
}

void Executable::add(SoftmaxStep step) {
  check(step.source, false);
  check(step.result, true);
  require(step.source.shape == step.result.shape, "softmax keeps its shape");
  steps_.emplace_back(std::move(step));
}

void Executable::run(Arena& arena, std::byte** buffers) const {
  const std::lock_guard lock(arena.mutex_);
  require(arena.size_ >= buffer_bytes_[0], "the arena is too small for the executable");
  buffers[0] = arena.memory_.get();
  const Context context = {buffers, kernels_, arithmetic_};
  for (const auto& step : steps_) {
    std::visit([&](const auto& kind) { kind.run(context); }, step);
  }
}

}  // namespace ane_train::emulator
