// The double's line to its daemon, which is written in Python (support/double_daemon.py).
#import <Foundation/Foundation.h>

// Gives the daemon's answer, or nil after setting *error if it names one. Raises if the daemon says so.
id Ask(NSString* call, NSDictionary* arguments, NSError** error);

typedef struct __IOSurface* IOSurfaceRef;

void SurfaceRetain(IOSurfaceRef surface);
void CFRelease(void* surface);
NSDictionary* SurfaceState(IOSurfaceRef surface);
