#include "host/serial_executor.h"

namespace ane_train {

#if defined(ANE_TRAIN_GCD)

const char* const SerialExecutor::kind = "gcd";

static dispatch_queue_attr_t queue_attributes() {
#if defined(__APPLE__)
  // The step waits for this work, so it belongs on the performance cores.
  return dispatch_queue_attr_make_with_qos_class(DISPATCH_QUEUE_SERIAL, QOS_CLASS_USER_INITIATED, 0);
#else
  return DISPATCH_QUEUE_SERIAL;
#endif
}

SerialExecutor::SerialExecutor(Work work, void* context)
    : work_(work), context_(context), queue_(dispatch_queue_create("ane_train.gemm", queue_attributes())) {}

SerialExecutor::~SerialExecutor() {
  dispatch_sync_f(queue_, nullptr, [](void*) {});
  dispatch_release(queue_);
}

void SerialExecutor::post() { dispatch_async_f(queue_, context_, work_); }

#else

const char* const SerialExecutor::kind = "thread";

SerialExecutor::SerialExecutor(Work work, void* context)
    : work_(work), context_(context), thread_([this] { serve(); }) {}

SerialExecutor::~SerialExecutor() {
  std::unique_lock lock(mutex_);
  closing_ = true;
  lock.unlock();
  changed_.notify_one();
  thread_.join();
}

void SerialExecutor::post() {
  std::unique_lock lock(mutex_);
  ++posted_;
  lock.unlock();
  changed_.notify_one();
}

void SerialExecutor::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return posted_ > 0 || closing_; });
    if (posted_ == 0) return;
    --posted_;
    lock.unlock();
    work_(context_);
  }
}

#endif

}  // namespace ane_train
