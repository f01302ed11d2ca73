#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

namespace ane_train {

// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack,
// which aborts the process inside pybind11::gil_scoped_release. Such a thread sleeps here instead.
inline void take_gil_back(PyThreadState* thread) {
  struct SleepIfUnwound {
    bool unwound = true;
    ~SleepIfUnwound() {
      while (unwound) pause();
    }
  } guard;
  PyEval_RestoreThread(thread);
  guard.unwound = false;
}

template <class Work>
void without_gil(const Work& work) {
  std::exception_ptr error;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  take_gil_back(thread);
  if (error) std::rethrow_exception(error);
}

}  // namespace ane_train
