#include "host/gemm_queue.h"

#include <pthread.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

#include "host/parallel.h"
#include "host/serial_executor.h"

namespace ane_train {
namespace {

std::atomic<unsigned> forks{0};

unsigned fork_count() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

}  // namespace

struct GemmQueue::State {
  bool inherited() const { return forks_at_birth != fork_count(); }

  void require_nothing_lost() const {
    if (finished != submitted) throw std::runtime_error("the process forked while the gemm queue had work");
  }

  void run_next() {
    std::unique_lock lock(mutex);
    const Gemm gemm = pending.front();
    pending.erase(pending.begin());
    lock.unlock();
    try {
      background_sgemm(gemm);
    } catch (...) {
      lock.lock();
      if (!error) error = std::current_exception();
      lock.unlock();
    }
    ++finished;
    if (waiters > 0) wake_helpers();
  }

  const unsigned forks_at_birth = fork_count();
  std::atomic<Ticket> submitted{0}, finished{0};
  std::atomic<int> waiters{0};
  std::mutex mutex;
  std::vector<Gemm> pending;  // Short, and unlike a deque it keeps its memory.
  std::exception_ptr error;
  // Last, so that its destructor waits for the work while the rest is alive.
  SerialExecutor executor{[](void* state) { static_cast<State*>(state)->run_next(); }, this};
};

GemmQueue::GemmQueue() : state_(std::make_unique<State>()) {}

GemmQueue::~GemmQueue() {
  if (state_->inherited()) static_cast<void>(state_.release());  // There is no thread to join.
}

GemmQueue::Ticket GemmQueue::submit(const Gemm& gemm) {
  State& state = *state_;
  if (state.inherited()) {
    state.require_nothing_lost();
    parallel_sgemm(gemm);
    ++state.finished;
    return ++state.submitted;
  }
  std::unique_lock lock(state.mutex);
  state.pending.push_back(gemm);
  const Ticket ticket = ++state.submitted;
  lock.unlock();
  state.executor.post();
  return ticket;
}

void GemmQueue::wait(Ticket ticket) {
  State& state = *state_;
  if (ticket < 0 || ticket > state.submitted) {
    throw std::invalid_argument("this queue has not issued ticket " + std::to_string(ticket));
  }
  if (state.inherited()) return state.require_nothing_lost();
  ++state.waiters;
  help_until([&] { return state.finished >= ticket; });
  --state.waiters;
  const std::lock_guard lock(state.mutex);
  if (state.error) std::rethrow_exception(std::exchange(state.error, nullptr));
}

GemmQueue::Ticket GemmQueue::submitted() const { return state_->submitted; }

GemmQueue::Ticket GemmQueue::finished() const { return state_->finished; }

}  // namespace ane_train
