// IOSurface, which accepts only the properties that are proven on hardware.
#import "service.h"

#include <string.h>

#define ADD(counter, amount) __atomic_add_fetch(&(counter), amount, __ATOMIC_SEQ_CST)

struct __IOSurface {
  int references, readers, writers;
  size_t size;
  void* memory;
};

enum { kReadOnly = 1, kNotPermitted = (int)0xe00002e2, kNotLocked = (int)0xe00002c2 };

NSString* const kIOSurfaceWidth = @"IOSurfaceWidth";
NSString* const kIOSurfaceHeight = @"IOSurfaceHeight";
NSString* const kIOSurfaceBytesPerElement = @"IOSurfaceBytesPerElement";
NSString* const kIOSurfaceBytesPerRow = @"IOSurfaceBytesPerRow";
NSString* const kIOSurfaceAllocSize = @"IOSurfaceAllocSize";
NSString* const kIOSurfacePixelFormat = @"IOSurfacePixelFormat";

static int living;

int double_live_surfaces(void) { return living; }

IOSurfaceRef IOSurfaceCreate(NSDictionary* properties) {
  if (!Ask(@"surface", [NSDictionary dictionaryWithObject:properties forKey:@"properties"], NULL))
    return NULL;
  IOSurfaceRef surface = calloc(1, sizeof *surface);
  surface->references = 1;
  surface->size = [[properties objectForKey:kIOSurfaceAllocSize] unsignedLongLongValue];
  if (posix_memalign(&surface->memory, 16384, surface->size)) abort();
  memset(surface->memory, 0xA5, surface->size);  // nothing promises zeros
  ADD(living, 1);
  return surface;
}

void SurfaceRetain(IOSurfaceRef surface) { ADD(surface->references, 1); }

void CFRelease(void* reference) {
  IOSurfaceRef surface = reference;
  if (ADD(surface->references, -1) > 0) return;
  free(surface->memory);
  free(surface);
  ADD(living, -1);
}

void* IOSurfaceGetBaseAddress(IOSurfaceRef surface) { return surface->memory; }

size_t IOSurfaceGetAllocSize(IOSurfaceRef surface) { return surface->size; }

static int* Holders(IOSurfaceRef surface, uint32_t options) {
  return options & kReadOnly ? &surface->readers : &surface->writers;
}

int IOSurfaceLock(IOSurfaceRef surface, uint32_t options, uint32_t* seed) {
  if (seed || !Ask(@"lock", [NSDictionary dictionary], NULL)) return kNotPermitted;
  ADD(*Holders(surface, options), 1);
  return 0;
}

int IOSurfaceUnlock(IOSurfaceRef surface, uint32_t options, uint32_t* seed) {
  if (*Holders(surface, options) == 0) return kNotLocked;
  ADD(*Holders(surface, options), -1);
  return seed || !Ask(@"unlock", [NSDictionary dictionary], NULL) ? kNotPermitted : 0;
}

NSDictionary* SurfaceState(IOSurfaceRef surface) {
  return [NSDictionary dictionaryWithObjectsAndKeys:[NSString stringWithFormat:@"%p", surface->memory],
                                                    @"address", [NSNumber numberWithLongLong:surface->size],
                                                    @"size", [NSNumber numberWithInt:surface->readers],
                                                    @"readers", [NSNumber numberWithInt:surface->writers],
                                                    @"writers", nil];
}
