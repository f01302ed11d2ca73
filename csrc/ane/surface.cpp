#include "surface.h"

#include <cstdio>
#include <cstring>

#include "framework.h"
#include "messaging.h"

namespace ane {
namespace {

constexpr size_t kPage = 16384;  // the Neural Engine maps whole pages
constexpr size_t kLargestSurface = (size_t{1} << 32) - kPage;
constexpr uint32_t kLockReadOnly = 1;

template <class Function>
Function* function(const char* name) {
  return reinterpret_cast<Function*>(symbol(name));
}

using Locking = int(void*, uint32_t, uint32_t*);

struct Functions {
  void* (*create)(id) = function<void*(id)>("IOSurfaceCreate");
  Locking* lock = function<Locking>("IOSurfaceLock");
  Locking* unlock = function<Locking>("IOSurfaceUnlock");
  void* (*base_address)(void*) = function<void*(void*)>("IOSurfaceGetBaseAddress");
  size_t (*allocated)(void*) = function<size_t(void*)>("IOSurfaceGetAllocSize");
  void (*release)(void*) = function<void(void*)>("CFRelease");
};

const Functions& io() {
  static const Functions functions;
  return functions;
}

std::pair<id, id> property(const char* key, uint64_t value) {
  return {*static_cast<id*>(symbol(key)), make_number(value)};
}

void change_lock(Locking* change, const char* step, void* reference, bool write) {
  guarded(step, [&] {
    if (const int status = change(reference, write ? 0 : kLockReadOnly, nullptr)) {
      char text[64];
      std::snprintf(text, sizeof text, "%s failed with status %#x", step, static_cast<unsigned>(status));
      throw Failure(text);
    }
  });
}

}  // namespace

Surface::Surface(size_t bytes) : size_(bytes) {
  if (bytes == 0 || bytes > kLargestSurface) throw Failure("a surface holds at least 1 byte and under 4 GiB");
  const size_t rounded = (bytes + kPage - 1) / kPage * kPage;
  guarded("IOSurfaceCreate", [&] {
    reference_.reset(io().create(make_dictionary({
        property("kIOSurfaceWidth", rounded),
        property("kIOSurfaceHeight", 1),
        property("kIOSurfaceBytesPerElement", 1),
        property("kIOSurfaceBytesPerRow", rounded),
        property("kIOSurfaceAllocSize", rounded),
        property("kIOSurfacePixelFormat", 0),
    })));
    if (!reference_) throw Failure("IOSurfaceCreate gave NULL");
    if (io().allocated(reference()) < rounded) throw Failure("IOSurfaceCreate gave too small a surface");
    lock(true);
    data_ = static_cast<uint8_t*>(io().base_address(reference()));
    if (data_) std::memset(data_, 0, rounded);
    unlock(true);
    if (!data_) throw Failure("IOSurfaceGetBaseAddress gave NULL");
  });
}

void Surface::lock(bool write) { change_lock(io().lock, "IOSurfaceLock", reference(), write); }

void Surface::unlock(bool write) { change_lock(io().unlock, "IOSurfaceUnlock", reference(), write); }

void Surface::Release::operator()(void* reference) const {
  guarded_quietly([reference] { io().release(reference); });
}

}  // namespace ane
