#pragma once

#include <cstdint>
#include <memory>

#include "host/blas.h"

namespace ane_train {

// Runs products in the background, in order. The destructor waits for them. In a forked child, which has no
// background thread, an inherited queue runs each product as it is submitted.
class GemmQueue {
 public:
  using Ticket = std::int64_t;  // Counts from 1; waiting for 0 returns at once.

  GemmQueue();
  ~GemmQueue();

  Ticket submit(const Gemm& gemm);
  // Takes a share of the work until this product and all before it are done.
  void wait(Ticket ticket);

  Ticket submitted() const;
  Ticket finished() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ane_train
