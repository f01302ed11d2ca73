#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <string>
#include <tuple>

#include "emulator/executable.h"
#include "host/gil.h"

namespace py = pybind11;

namespace ane_train::emulator {
namespace {

// Python names opcodes, elements and reductions by strings.
template <class Value>
Value named(const std::map<std::string, Value>& values, const std::string& name) {
  const auto found = values.find(name);
  if (found == values.end()) throw std::invalid_argument("the emulator knows no " + name);
  return found->second;
}

#define OPCODE(name) {#name, Opcode::name}
const std::map<std::string, Opcode> kOpcodes = {
    OPCODE(add),        OPCODE(sub),           OPCODE(mul),
    OPCODE(real_div),   OPCODE(maximum),       OPCODE(minimum),
    OPCODE(pow),        OPCODE(less),          OPCODE(less_equal),
    OPCODE(equal),      OPCODE(not_equal),     OPCODE(select),
    OPCODE(exp),        OPCODE(sqrt),          OPCODE(tanh),
    OPCODE(rsqrt),      OPCODE(log),           OPCODE(inverse),
    OPCODE(round),      OPCODE(table_exp),     OPCODE(table_inverse),
    OPCODE(table_log),  OPCODE(table_sqrt),    OPCODE(table_rsqrt),
    OPCODE(table_tanh), OPCODE(table_sigmoid), OPCODE(table_silu),
    OPCODE(quantize),   OPCODE(dequantize),    OPCODE(overflow_beyond)};
#undef OPCODE

const std::map<std::string, Element> kElements = {
    {"fp16", Element::fp16}, {"fp32", Element::fp32}, {"int8", Element::int8}, {"bool", Element::int8}};

const std::map<std::string, Reduction> kReductions = {
    {"reduce_sum", Reduction::sum}, {"reduce_mean", Reduction::mean}, {"reduce_max", Reduction::max}};

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// ("load" or "store", register, [operand]), or (opcode, register, source registers).
using InstructionTuple = std::tuple<std::string, std::size_t, std::vector<std::size_t>>;

MapStep::Instruction instruction_of(const InstructionTuple& tuple) {
  using Kind = MapStep::Instruction::Kind;
  const auto& [name, target, arguments] = tuple;
  if (arguments.empty() || arguments.size() > 3)
    throw std::invalid_argument(name + " needs one to three arguments");
  if (name == "load" || name == "store")
    return {name == "load" ? Kind::load : Kind::store, target, arguments[0], {}, {}};
  MapStep::Instruction instruction = {Kind::apply, target, 0, named(kOpcodes, name), {}};
  std::copy(arguments.begin(), arguments.end(), instruction.sources.begin());
  return instruction;
}

// An executable with its buffers, which it keeps alive.
class Request {
 public:
  Request(std::shared_ptr<Executable> executable, std::shared_ptr<Arena> arena, std::vector<py::array> arrays)
      : executable_(std::move(executable)),
        arena_(std::move(arena)),
        arrays_(std::move(arrays)),
        buffers_(1) {
    if (arrays_.size() + 1 != executable_->buffer_bytes().size())
      throw std::invalid_argument("the executable has another number of buffers");
    for (const py::array& array : arrays_) {
      const std::size_t index = buffers_.size();
      const bool usable = (array.flags() & py::array::c_style) &&
                          std::size_t(array.nbytes()) >= executable_->buffer_bytes()[index] &&
                          (array.writeable() || !executable_->writable(index));
      if (!usable)
        throw std::invalid_argument("buffer " + std::to_string(index) +
                                    " is too small, strided or read-only");
      buffers_.push_back(static_cast<std::byte*>(const_cast<void*>(array.data())));
    }
  }

  void run() { executable_->run(*arena_, buffers_.data()); }

 private:
  std::shared_ptr<Executable> executable_;
  std::shared_ptr<Arena> arena_;
  std::vector<py::array> arrays_;
  std::vector<std::byte*> buffers_;
};

void bind_executable(py::module_& module) {
  py::class_<Executable, std::shared_ptr<Executable>>(module, "Executable")
      .def(py::init([](std::vector<std::size_t> buffer_bytes, std::vector<bool> writable,
                       Arithmetic arithmetic, const std::string& instruction_set) {
        return std::make_shared<Executable>(std::move(buffer_bytes), std::move(writable), arithmetic,
                                            kernels_named(instruction_set));
      }))
      .def("add_map",
           [](Executable& executable, std::vector<Operand> operands,
              const std::vector<InstructionTuple>& instructions) {
             MapStep step = {std::move(operands), {}};
             for (const InstructionTuple& tuple : instructions)
               step.instructions.push_back(instruction_of(tuple));
             executable.add(std::move(step));
           })
      .def("add_matmul", [](Executable& executable, Operand left, Operand right,
                            Operand result) { executable.add(MatmulStep{left, right, result}); })
      .def("add_reduce",
           [](Executable& executable, const std::string& reduction, Operand source, Operand result) {
             executable.add(ReduceStep{named(kReductions, reduction), source, result});
           })
      .def("add_softmax", [](Executable& executable, Operand source, Operand result) {
        executable.add(SoftmaxStep{source, result});
      });
}

}  // namespace
}  // namespace ane_train::emulator

namespace ane_train {

void bind_emulator(py::module_& parent) {
  using namespace emulator;
  using WithoutGil = py::call_guard<ReleasedGil>;
  py::module_ module = parent.def_submodule("emulator");

  module.attr("REGISTERS") = MapStep::kRegisters;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : available_kernels()) names.emplace_back(kernels->name);
    return names;
  });

  py::class_<Arithmetic>(module, "Arithmetic")
      .def(py::init<float, float, bool, bool>(), py::arg("smallest_product"), py::arg("matmul_limit"),
           py::arg("overflow_is_zero"), py::arg("fixed_point"));

  py::class_<Operand>(module, "Operand")
      .def(py::init(
          [](std::size_t buffer, const std::string& dtype, Index offset, Shape shape, Shape strides) {
            return Operand{buffer, named(kElements, dtype), offset, std::move(shape), std::move(strides)};
          }));

  py::class_<Arena, std::shared_ptr<Arena>>(module, "Arena")
      .def(py::init<>())
      .def("reserve", &Arena::reserve, WithoutGil())
      .def("release", &Arena::release, WithoutGil())
      .def_property_readonly("size", &Arena::size);

  bind_executable(module);

  py::class_<Request>(module, "Request")
      .def(py::init<std::shared_ptr<Executable>, std::shared_ptr<Arena>, std::vector<py::array>>(),
           py::arg("executable").none(false), py::arg("arena").none(false), py::arg("buffers"))
      .def("run", &Request::run, WithoutGil());
}

}  // namespace ane_train
