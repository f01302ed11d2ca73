// A procedure of a model bound to surfaces, evaluated on the caller's thread or on the worker.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>

#include "model.h"
#include "surface.h"

namespace ane {

// A surface, and the index of its port among the symbols of the whole model.
using Binding = std::pair<std::shared_ptr<Surface>, unsigned>;

class Request : public std::enable_shared_from_this<Request> {
 public:
  Request(std::shared_ptr<Model> model, std::vector<Binding> inputs, std::vector<Binding> outputs,
          unsigned procedure);

  // Comes after everything that was started. Different requests may run on several threads at once.
  void run(unsigned qos);
  void start(unsigned qos);
  void wait();

 private:
  void evaluate(unsigned qos);

  std::shared_ptr<Model> model_;
  std::vector<Binding> inputs_, outputs_;
  Strong request_;
  std::mutex evaluating_;  // nothing shows that the framework can take one request from two threads
  std::mutex reporting_;
  std::exception_ptr failure_;
  std::atomic<uint64_t> ticket_{0};
};

// Returns when every evaluation that was started is over.
void finish_started();

}  // namespace ane
