#include "host/fp16.h"

#include "host/loops.h"

namespace ane_train {

void half_to_float(const Half* source, float* destination, std::size_t count) {
  loops().unstage({source, 1, count, 0}, {destination, 1, count, 0}, 1.f, {});
}

void float_to_half(const float* source, Half* destination, std::size_t count) {
  loops().stage({source, 1, count, 0}, {destination, 1, count, 0}, 1.f);
}

}  // namespace ane_train
