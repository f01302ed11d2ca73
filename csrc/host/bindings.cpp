// Turns numpy arrays into views, without ever converting one, and calls the routines with the GIL released.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <string>
#include <type_traits>
#include <vector>

#include "host/gemm_queue.h"
#include "host/gil.h"
#include "host/loops.h"
#include "host/parallel.h"
#include "host/routines.h"
#include "host/serial_executor.h"

namespace py = pybind11;
using namespace py::literals;

namespace ane_train {
namespace {

using Array = py::handle;

template <class T>
bool holds(const py::array& array) {
  const py::dtype type = array.dtype();
  const char kind = std::is_same_v<std::remove_const_t<T>, std::int32_t> ? 'i' : 'f';
  return type.kind() == kind && type.itemsize() == sizeof(T) && type.byteorder() != '>';
}

template <class T>
const char* dtype_name() {
  using Element = std::remove_const_t<T>;
  return std::is_same_v<Element, float> ? "float32" : std::is_same_v<Element, Half> ? "float16" : "int32";
}

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw py::value_error(name + reason);
}

py::array as_array(Array object, const char* name) {
  if (py::isinstance<py::array>(object)) return py::reinterpret_borrow<py::array>(object);
  throw py::type_error(std::string(name) + " must be a numpy array, not " + Py_TYPE(object.ptr())->tp_name);
}

// A T that is not const is written to.
template <class T>
T* checked_data(const py::array& array, const char* name, int dimensions) {
  constexpr py::ssize_t size = sizeof(T);
  if (!holds<T>(array)) {
    throw py::type_error(std::string(name) + " must be " + dtype_name<T>() + ", not " +
                         std::string(py::str(array.dtype())));
  }
  if (array.ndim() != dimensions) {
    refuse(name, " must be " + std::to_string(dimensions) + "-D, not " + std::to_string(array.ndim()) + "-D");
  }
  if (!std::is_const_v<T> && !array.writeable()) refuse(name, " is read-only");
  if (array.size() > 0) {
    const int last = dimensions - 1;
    if (array.shape(last) > 1 && array.strides(last) != size)
      refuse(name, " must be contiguous along its last axis");
    if (reinterpret_cast<std::uintptr_t>(array.data()) % size ||
        (array.shape(0) > 1 && array.strides(0) % size)) {
      refuse(name, " is not aligned");
    }
  }
  return static_cast<T*>(const_cast<void*>(array.data()));
}

template <class T>
Matrix<T> matrix(Array object, const char* name) {
  const py::array array = as_array(object, name);
  T* data = checked_data<T>(array, name, 2);
  const py::ssize_t rows = array.shape(0), columns = array.shape(1),
                    stride = array.strides(0) / py::ssize_t(sizeof(T));
  if (!std::is_const_v<T> && rows > 1 && std::abs(stride) < columns) refuse(name, " has rows that overlap");
  return {data, std::size_t(rows), std::size_t(columns), stride};
}

template <class T>
Matrix<T> optional_matrix(Array object, const char* name) {
  return object.is_none() ? Matrix<T>{} : matrix<T>(object, name);
}

template <class T>
Span<T> span(Array object, const char* name) {
  const py::array array = as_array(object, name);
  T* data = checked_data<T>(array, name, 1);
  return {data, std::size_t(array.shape(0))};
}

// The caller's arguments are evaluated while it still holds the GIL.
template <class Result, class... Parameters, class... Arguments>
Result call(Result (*routine)(Parameters...), const Arguments&... arguments) {
  if constexpr (std::is_void_v<Result>) {
    without_gil([&] { routine(arguments...); });
  } else {
    Result result{};
    without_gil([&] { result = routine(arguments...); });
    return result;
  }
}

template <class Out>
float rmsnorm_into(Array x, Array gain, double eps, Array inv_rms, Array out) {
  float (*routine)(In<float>, Span<const float>, double, Span<float>, Matrix<Out>) = rmsnorm_forward;
  return call(routine, matrix<const float>(x, "x"), span<const float>(gain, "gain"), eps,
              span<float>(inv_rms, "inv_rms"), matrix<Out>(out, "out"));
}

Activation activation_named(const std::string& name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  refuse("activation", " must be silu or gelu_tanh, not " + name);
}

Gemm gemm_of(Array a, Array b, Array c, bool transpose_a, bool transpose_b, float alpha, float beta) {
  return describe_gemm(matrix<const float>(a, "a"), matrix<const float>(b, "b"), matrix<float>(c, "c"),
                       transpose_a, transpose_b, alpha, beta);
}

// Keeps each product's arrays alive until it is done.
class OwningQueue {
 public:
  GemmQueue::Ticket submit(Array a, Array b, Array c, bool transpose_a, bool transpose_b, float alpha,
                           float beta) {
    const Gemm gemm = gemm_of(a, b, c, transpose_a, transpose_b, alpha, beta);
    release_finished();
    held_.push_back({queue_.submitted() + 1, hold(a), hold(b), hold(c)});
    return queue_.submit(gemm);
  }

  void wait(GemmQueue::Ticket ticket) {
    without_gil([&] { queue_.wait(ticket); });
    release_finished();
  }

  void wait_all() { wait(queue_.submitted()); }

 private:
  struct Operands {
    GemmQueue::Ticket ticket;
    py::object a, b, c;
  };

  static py::object hold(Array array) { return py::reinterpret_borrow<py::object>(array); }

  void release_finished() {
    while (!held_.empty() && held_.front().ticket <= queue_.finished()) {
      // Freeing an array can run Python code, which must find the list whole.
      const Operands done = std::move(held_.front());
      held_.erase(held_.begin());
    }
  }

  std::vector<Operands> held_;
  GemmQueue queue_;  // Destroyed first, which waits for the products.
};

void bind_staging(py::module_& module) {
  module.def(
      "stage",
      [](Array src, Array dst, float scale, bool transpose) {
        return call(stage, matrix<const float>(src, "src"), matrix<Half>(dst, "dst"), scale, transpose);
      },
      "src"_a, "dst"_a, "scale"_a = 1.0, "transpose"_a = false);
  module.def(
      "unstage",
      [](Array src, Array dst, float scale, Array base) {
        return call(unstage, matrix<const Half>(src, "src"), matrix<float>(dst, "dst"), scale,
                    optional_matrix<const float>(base, "base"));
      },
      "src"_a, "dst"_a, "scale"_a = 1.0, "base"_a = py::none());
  module.def(
      "copy_half",
      [](Array src, Array dst) {
        return call(copy_half, matrix<const Half>(src, "src"), matrix<Half>(dst, "dst"));
      },
      "src"_a, "dst"_a);
  module.def("peak", [](Array src) { return call(peak, matrix<const Half>(src, "src")); }, "src"_a);
}

void bind_layers(py::module_& module) {
  module.def(
      "rmsnorm_forward",
      [](Array x, Array gain, double eps, Array inv_rms, Array out) {
        const auto into = holds<Half>(as_array(out, "out")) ? rmsnorm_into<Half> : rmsnorm_into<float>;
        return into(x, gain, eps, inv_rms, out);
      },
      "x"_a, "gain"_a, "eps"_a, "inv_rms"_a, "out"_a);
  module.def(
      "rmsnorm_backward",
      [](Array dy, Array x, Array gain, Array inv_rms, Array dx, Array dgain) {
        call(rmsnorm_backward, matrix<const float>(dy, "dy"), matrix<const float>(x, "x"),
             span<const float>(gain, "gain"), span<const float>(inv_rms, "inv_rms"), matrix<float>(dx, "dx"),
             dgain.is_none() ? Span<float>{} : span<float>(dgain, "dgain"));
      },
      "dy"_a, "x"_a, "gain"_a, "inv_rms"_a, "dx"_a, "dgain"_a = py::none());
  module.def(
      "glu_backward",
      [](Array dh, Array gate, Array up, Array dgate, Array dup, const std::string& activation) {
        return call(glu_backward, matrix<const Half>(dh, "dh"), matrix<const Half>(gate, "gate"),
                    matrix<const Half>(up, "up"), matrix<Half>(dgate, "dgate"), matrix<Half>(dup, "dup"),
                    activation_named(activation));
      },
      "dh"_a, "gate"_a, "up"_a, "dgate"_a, "dup"_a, "activation"_a = "silu");
  module.def(
      "cross_entropy",
      [](Array logits, Array targets, Array weights, bool gradient) {
        return call(cross_entropy, matrix<float>(logits, "logits"),
                    span<const std::int32_t>(targets, "targets"), span<const float>(weights, "weights"),
                    gradient);
      },
      "logits"_a, "targets"_a, "weights"_a, "gradient"_a);
  module.def(
      "embed",
      [](Array table, Array tokens, Array out) {
        call(embed, matrix<const float>(table, "table"), span<const std::int32_t>(tokens, "tokens"),
             matrix<float>(out, "out"));
      },
      "table"_a, "tokens"_a, "out"_a);
  module.def(
      "embed_backward",
      [](Array dx, Array tokens, Array dtable) {
        call(embed_backward, matrix<const float>(dx, "dx"), span<const std::int32_t>(tokens, "tokens"),
             matrix<float>(dtable, "dtable"));
      },
      "dx"_a, "tokens"_a, "dtable"_a);
}

void bind_optimizer(py::module_& module) {
  module.def(
      "sum_squares", [](Array values) { return call(sum_squares, span<const float>(values, "values")); },
      "values"_a);
  module.def(
      "adamw",
      [](Array param, Array grad, Array m, Array v, Array staged, double grad_scale, double lr, double beta1,
         double beta2, double eps, double weight_decay, std::int64_t step) {
        call(adamw, matrix<float>(param, "param"), matrix<float>(grad, "grad"), matrix<float>(m, "m"),
             matrix<float>(v, "v"), optional_matrix<Half>(staged, "staged"),
             AdamSettings{grad_scale, lr, beta1, beta2, eps, weight_decay, step});
      },
      "param"_a, "grad"_a, "m"_a, "v"_a, "staged"_a, "grad_scale"_a, "lr"_a, "beta1"_a, "beta2"_a, "eps"_a,
      "weight_decay"_a, "step"_a);
}

void bind_gemm(py::module_& module) {
  module.def("load_accelerate", load_accelerate);
  module.def("load_openblas", load_openblas, "path"_a);
  module.def(
      "gemm",
      [](Array a, Array b, Array c, bool transpose_a, bool transpose_b, float alpha, float beta) {
        call(parallel_sgemm, gemm_of(a, b, c, transpose_a, transpose_b, alpha, beta));
      },
      "a"_a, "b"_a, "c"_a, "transpose_a"_a = false, "transpose_b"_a = false, "alpha"_a = 1.0, "beta"_a = 0.0);
  py::class_<OwningQueue>(module, "GemmQueue")
      .def(py::init<>())
      .def("submit", &OwningQueue::submit, "a"_a, "b"_a, "c"_a, "transpose_a"_a = false,
           "transpose_b"_a = false, "alpha"_a = 1.0, "beta"_a = 0.0)
      .def("wait", &OwningQueue::wait, "ticket"_a)
      .def("wait_all", &OwningQueue::wait_all);
}

}  // namespace

void bind_host(py::module_& module) {
  bind_staging(module);
  bind_layers(module);
  bind_optimizer(module);
  bind_gemm(module);
  module.def("thread_count", thread_count);
  module.def("set_thread_count", set_thread_count, "count"_a);
  module.attr("INSTRUCTION_SET") = loops().instruction_set;
  module.attr("QUEUE_KIND") = SerialExecutor::kind;
}

}  // namespace ane_train
