// The only @try. GCC's runtime cannot mix Objective-C and C++ exceptions in one function, so this file
// holds no C++ and also compiles as plain Objective-C.
#include <objc/objc.h>

#ifdef __cplusplus
extern "C"
#endif
    id ane_catch_exception(void (*body)(void*), void* context) {
  @try {
    body(context);
  } @catch (id exception) {
    return exception;
  }
  return nil;
}
