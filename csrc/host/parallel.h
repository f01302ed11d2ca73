// The one pool of threads. Background work shares it, so there is never more than a thread for each core.
#pragma once

#include <algorithm>
#include <cstddef>

namespace ane_train {

// A borrowed callable: unlike std::function it never allocates.
template <class Signature>
class FunctionRef;

template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* erased, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(erased))(arguments...);
        }) {}
  Result operator()(Arguments... arguments) const { return call_(callable_, arguments...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

using Task = FunctionRef<void(std::size_t)>;

// The cores that the pool uses, the caller's included. Results must never depend on it.
std::size_t thread_count();
// Takes effect only before the pool's first use.
void set_thread_count(std::size_t count);

// Runs task(0) ... task(tasks - 1) on the caller and on idle workers, and rethrows the first exception.
// Several threads may call it at once, and so may a task.
void parallel_for(std::size_t tasks, Task task);

// The same, but the caller sleeps, and a worker takes a task only when parallel_for has none for it.
void background_for(std::size_t tasks, Task task);

// Lends this thread to background work until done() holds. Whoever makes it hold calls wake_helpers().
void help_until(FunctionRef<bool()> done);
void wake_helpers();

inline std::size_t divide_up(std::size_t count, std::size_t size) { return (count + size - 1) / size; }

// Runs body(begin, end) over [0, count) in pieces of `size`.
template <class Body>
void parallel_ranges(std::size_t count, std::size_t size, const Body& body) {
  parallel_for(divide_up(count, size),
               [&](std::size_t piece) { body(piece * size, std::min(count, (piece + 1) * size)); });
}

}  // namespace ane_train
