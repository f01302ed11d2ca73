#include "host/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace ane_train {
namespace {

using Lock = std::unique_lock<std::mutex>;

// About what a sleep and a wake-up cost: enough to bridge the gap between two calls from Python.
constexpr std::chrono::microseconds kPollTime{40};

std::size_t available_cores() {
#if defined(__APPLE__)
  // A task left to an efficiency core would hold up the whole call. M5 Pro and Max have two quicker kinds.
  std::size_t quick_cores = 0;
  for (int level = 0;; ++level) {
    const std::string prefix = "hw.perflevel" + std::to_string(level);
    int cores = 0;
    std::size_t size = sizeof cores;
    if (sysctlbyname((prefix + ".logicalcpu").c_str(), &cores, &size, nullptr, 0) != 0 || cores <= 0) break;
    char name[64] = {};
    size = sizeof name - 1;
    const bool named = sysctlbyname((prefix + ".name").c_str(), name, &size, nullptr, 0) == 0;
    if (level == 0 || (named && std::string(name) != "Efficiency")) quick_cores += std::size_t(cores);
  }
  if (quick_cores > 0) return quick_cores;
#elif defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return std::size_t(CPU_COUNT(&allowed));
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// It does not yield: on a busy machine that gives away a whole time slice, which a sleeper would not lose.
template <class Condition>
void poll_briefly(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// Lives on its caller's stack.
struct Job {
  Job(Task task, std::size_t tasks) : task(task), tasks(tasks) {}

  bool has_tasks() const { return next_task.load(std::memory_order_relaxed) < tasks; }

  bool run_one() {
    const std::size_t index = next_task.fetch_add(1, std::memory_order_relaxed);
    if (index >= tasks) return false;
    try {
      task(index);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
    return true;
  }

  const Task task;
  const std::size_t tasks;
  std::atomic<std::size_t> next_task{0};
  std::atomic<std::size_t> visitors{0};  // Other threads inside the job; changes under the pool's mutex.
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  std::condition_variable finished;
  bool background = false;
  Job* next = nullptr;
};

class Pool {
 public:
  explicit Pool(std::size_t threads) : threads_(threads) {}

  std::size_t threads() const { return threads_; }

  void run(Job& job) {
    Lock lock(mutex_);
    if (!started_) start_workers();
    Job** link = &jobs_;
    while (*link) link = &(*link)->next;
    *link = &job;
    ++posted_;
    const bool take_part = !job.background || workers_ == 0;
    lock.unlock();
    changed_.notify_all();

    if (take_part) {
      while (job.run_one()) {
      }
      poll_briefly([&] { return job.visitors == 0; });
    }

    lock.lock();
    job.finished.wait(lock, [&] { return !job.has_tasks() && job.visitors == 0; });
    for (link = &jobs_; *link != &job;) link = &(*link)->next;
    *link = job.next;
  }

  void work_until(FunctionRef<bool()> done) {
    Lock lock(mutex_);
    bool last_was_background = true;
    while (!done()) {
      if (Job* job = most_urgent_job()) {
        last_was_background = job->background;
        visit(*job, lock);
        continue;
      }
      const std::size_t seen = posted_;
      const auto has_news = [&] { return posted_ != seen; };
      // Background work comes from one more thread than there are cores, and polling would keep it off one.
      if (!last_was_background) {
        lock.unlock();
        poll_briefly(has_news);
        lock.lock();
      }
      changed_.wait(lock, has_news);
    }
  }

  void wake() {
    Lock lock(mutex_);
    ++posted_;
    lock.unlock();
    changed_.notify_all();
  }

 private:
  void start_workers() {
    started_ = true;
    try {
      for (; workers_ + 1 < threads_; ++workers_) {
        std::thread([this] {
#if defined(__APPLE__)
          pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
          work_until([] { return false; });
        }).detach();
      }
    } catch (const std::system_error&) {
      // The system allows no more threads. Callers take part in their jobs, so fewer will do.
    }
  }

  Job* most_urgent_job() const {
    Job* background = nullptr;
    for (Job* job = jobs_; job; job = job->next) {
      if (!job->has_tasks()) continue;
      if (!job->background) return job;
      if (!background) background = job;
    }
    return background;
  }

  // Leaves a background job after each task, to look for something more urgent.
  static void visit(Job& job, Lock& lock) {
    ++job.visitors;
    lock.unlock();
    while (job.run_one() && !job.background) {
    }
    lock.lock();
    if (--job.visitors == 0 && !job.has_tasks()) job.finished.notify_one();
  }

  const std::size_t threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::size_t> posted_{0};
  Job* jobs_ = nullptr;
  std::size_t workers_ = 0;
  bool started_ = false;
};

std::atomic<std::size_t> requested_threads{0};
std::atomic<Pool*> current_pool{nullptr};

// A pool is never destroyed, so its workers may sleep through the exit. A forked child makes its own.
Pool& pool() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
  Pool* existing = current_pool;
  if (existing) return *existing;
  const std::size_t requested = requested_threads;
  Pool* made = new Pool(requested ? requested : available_cores());
  if (current_pool.compare_exchange_strong(existing, made)) return *made;
  delete made;
  return *existing;
}

void run_job(std::size_t tasks, Task task, bool background) {
  Job job(task, tasks);
  job.background = background;
  pool().run(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace

std::size_t thread_count() { return pool().threads(); }

void set_thread_count(std::size_t count) { requested_threads = count; }

void parallel_for(std::size_t tasks, Task task) {
  if (tasks > 1 && thread_count() > 1) return run_job(tasks, task, false);
  for (std::size_t index = 0; index < tasks; ++index) task(index);
}

void background_for(std::size_t tasks, Task task) { run_job(tasks, task, true); }

void help_until(FunctionRef<bool()> done) { pool().work_until(done); }

void wake_helpers() { pool().wake(); }

}  // namespace ane_train
