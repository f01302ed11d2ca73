#pragma once

#include <cstddef>

#if defined(__APPLE__) && !defined(ANE_TRAIN_GCD)
#define ANE_TRAIN_GCD
#endif

#if defined(ANE_TRAIN_GCD)
#include <dispatch/dispatch.h>
#else
#include <condition_variable>
#include <mutex>
#include <thread>
#endif

namespace ane_train {

// Calls work(context) in the background once for each post(), one call at a time. The destructor waits for
// them.
class SerialExecutor {
 public:
  using Work = void (*)(void*);

  SerialExecutor(Work work, void* context);
  ~SerialExecutor();
  SerialExecutor(const SerialExecutor&) = delete;
  SerialExecutor& operator=(const SerialExecutor&) = delete;

  void post();

  static const char* const kind;

 private:
  const Work work_;
  void* const context_;
#if defined(ANE_TRAIN_GCD)
  dispatch_queue_t queue_;
#else
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t posted_ = 0;
  bool closing_ = false;
  std::thread thread_;
#endif
};

}  // namespace ane_train
