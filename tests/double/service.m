// The line to the daemon, the system calls that describe the Mac, and the tests' controls.
#import "service.h"

#include <dlfcn.h>
#include <objc/runtime.h>
#include <string.h>

// Takes a property list and gives one that was allocated with malloc.
typedef void* (*Daemon)(const void* question, size_t length, size_t* answerLength);

static Daemon daemon_;
static int (*holdsGil)(void);
static char temporaryDirectory[4096];

void double_connect(Daemon newDaemon, const char* directory) {
  GSDebugAllocationActive(YES);
  holdsGil = dlsym(RTLD_DEFAULT, "PyGILState_Check");
  daemon_ = newDaemon;
  snprintf(temporaryDirectory, sizeof temporaryDirectory, "%s/", directory);
}

NSString* NSTemporaryDirectory(void) { return [NSString stringWithUTF8String:temporaryDirectory]; }

static NSError* ErrorFrom(NSDictionary* answer) {
  NSMutableDictionary* info = [NSMutableDictionary dictionaryWithObject:[answer objectForKey:@"error"]
                                                                 forKey:NSLocalizedDescriptionKey];
  NSDictionary* cause = [answer objectForKey:@"cause"];
  if (cause) [info setObject:ErrorFrom(cause) forKey:@"NSUnderlyingError"];
  return [NSError errorWithDomain:[answer objectForKey:@"domain"]
                             code:[[answer objectForKey:@"code"] integerValue]
                         userInfo:info];
}

id Ask(NSString* call, NSDictionary* arguments, NSError** error) {
  NSMutableDictionary* question = [NSMutableDictionary dictionaryWithDictionary:arguments];
  [question setObject:call forKey:@"call"];
  [question setObject:[NSNumber numberWithBool:[NSAutoreleasePool currentPool] != nil] forKey:@"has_pool"];
  [question setObject:[NSNumber numberWithBool:holdsGil()] forKey:@"holds_gil"];
  NSData* sent = [NSPropertyListSerialization dataWithPropertyList:question
                                                            format:NSPropertyListXMLFormat_v1_0
                                                           options:0
                                                             error:NULL];
  size_t length = 0;
  void* bytes = daemon_([sent bytes], [sent length], &length);
  if (length == 0) [NSException raise:@"DoubleFailure" format:@"the daemon gave no answer to %@", call];
  NSDictionary* answer = [NSPropertyListSerialization propertyListWithData:[NSData dataWithBytes:bytes
                                                                                          length:length]
                                                                   options:0
                                                                    format:NULL
                                                                     error:NULL];
  free(bytes);
  NSString* reason = [answer objectForKey:@"exception"];
  if (reason) [NSException raise:NSInternalInconsistencyException format:@"%@", reason];
  if (error && [answer objectForKey:@"error"]) *error = ErrorFrom(answer);
  return [answer objectForKey:@"value"];
}

int sysctlbyname(const char* name, void* value, size_t* length, void* replacement, size_t replacementLength) {
  NSAutoreleasePool* pool = [NSAutoreleasePool new];
  NSString* key = [NSString stringWithUTF8String:name];
  NSData* answer = Ask(@"sysctl", [NSDictionary dictionaryWithObject:key forKey:@"name"], NULL);
  BOOL fits = answer && [answer length] <= *length && !replacement && !replacementLength;
  if (fits) {
    *length = [answer length];
    memcpy(value, [answer bytes], *length);
  }
  [pool drain];
  return fits ? 0 : -1;
}

// Writes a line "class count" for each class with living instances.
void double_live_objects(char* text, size_t capacity) {
  Class* classes = GSDebugAllocationClassList();
  size_t used = 0;
  text[0] = 0;
  for (Class* each = classes; *each && used < capacity; ++each)
    used += snprintf(text + used, capacity - used, "%s %d\n", class_getName(*each),
                     GSDebugAllocationCount(*each));
  free(classes);
}

// How GCC's runtime lays out a method.
struct MethodEntry {
  SEL name;
  const char* types;
  IMP implementation;
};

void* double_find_method(const char* owner, const char* selector) {
  SEL name = sel_registerName(selector + 1);
  Class class = objc_getClass(owner);
  return selector[0] == '+' ? class_getClassMethod(class, name) : class_getInstanceMethod(class, name);
}

// Changes only what introspection reports; the daemon's record shows whether the method was still called.
void double_redeclare_method(struct MethodEntry* method, const char* name, const char* types) {
  method->name = sel_registerName(name);
  method->types = types;
}

const char* double_method_types(struct MethodEntry* method) { return method->types; }
