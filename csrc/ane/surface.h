// An IOSurface used as a flat run of bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ane {

class Surface {
 public:
  explicit Surface(size_t bytes);

  void lock(bool write);
  void unlock(bool write);

  void* reference() const { return reference_.get(); }
  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  struct Release {
    void operator()(void* reference) const;
  };

  std::unique_ptr<void, Release> reference_;
  uint8_t* data_ = nullptr;
  size_t size_;
};

}  // namespace ane
