#include "messaging.h"

#include <unistd.h>

#include <atomic>
#include <exception>

extern "C" id ane_catch_exception(void (*body)(void*), void* context);

namespace ane {
namespace {

using Count = unsigned long;  // NSUInteger

constexpr int kDeepestValue = 16, kDeepestCause = 8;

std::atomic<pid_t> owner{0};

class Pool {
 public:
  Pool() : pool_(send(class_named("NSAutoreleasePool"), "new")) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { send<void>(pool_, "drain"); }

 private:
  id pool_;
};

struct Attempt {
  const std::function<void()>& body;
  std::exception_ptr thrown;
};

// A C++ exception must not reach the @catch, and `catch (...)` would swallow an NSException.
void run_attempt(void* context) {
  auto& attempt = *static_cast<Attempt*>(context);
  try {
    attempt.body();
  } catch (const std::exception&) {
    attempt.thrown = std::current_exception();
  }
}

bool is_a(id object, const char* class_name) {
  return object && send<BOOL>(object, "isKindOfClass:", class_named(class_name));
}

std::string describe_exception(id exception) {
  if (!is_a(exception, "NSException")) return text_of(exception);
  return text_of(send(exception, "name")) + ": " + text_of(send(exception, "reason"));
}

std::string domain_and_code(id error) {
  return text_of(send(error, "domain")) + " error " + std::to_string(send<long>(error, "code")) + ": ";
}

id cause_of(id error) {
  id cause = send(send(error, "userInfo"), "objectForKey:", make_string("NSUnderlyingError"));
  return is_a(cause, "NSError") ? cause : nil;
}

// The compiler gives its real reason in a nested error, which a description need not include.
std::string describe_error(id error) {
  if (!error) return "the framework gave no reason";
  if (!is_a(error, "NSError")) return text_of(error);
  std::string text = domain_and_code(error) + text_of(error);
  for (int depth = 0; depth < kDeepestCause && (error = cause_of(error)); ++depth) {
    const std::string reason = text_of(send(error, "localizedDescription"));
    if (text.find(reason) == std::string::npos) text += "; caused by " + domain_and_code(error) + reason;
  }
  return text;
}

}  // namespace

void claim_process() { owner = getpid(); }

void require_same_process() {
  if (owner == 0) throw Failure("the Neural Engine's framework is not open");
  if (owner != getpid())
    throw Failure("the Neural Engine cannot be used after fork(); start processes with 'spawn'");
}

void guarded(const char* step, const std::function<void()>& body) {
  require_same_process();
  Pool pool;
  Attempt attempt{body, nullptr};
  if (id exception = ane_catch_exception(run_attempt, &attempt))
    throw Failure(std::string(step) + " raised " + describe_exception(exception));
  if (attempt.thrown) std::rethrow_exception(attempt.thrown);
}

void guarded_quietly(const std::function<void()>& body) noexcept {
  try {
    guarded("release", body);
  } catch (const std::exception&) {
  }
}

id class_named(const char* name) {
  Class found = objc_lookUpClass(name);
  if (!found) throw Failure(std::string("this system has no class ") + name);
  return reinterpret_cast<id>(found);
}

id require(id object, const char* step) {
  if (!object) throw Failure(std::string(step) + " failed: the framework gave nil");
  return object;
}

void require(BOOL succeeded, id error, const char* step) {
  if (!succeeded) throw Failure(std::string(step) + " failed: " + describe_error(error));
}

Strong::~Strong() {
  if (object_) guarded_quietly([this] { send<void>(object_, "release"); });
}

void Strong::hold(id object) {
  if (id old = std::exchange(object_, send(object, "retain"))) send<void>(old, "release");
}

id make_string(const std::string& text) {
  return require(send(class_named("NSString"), "stringWithUTF8String:", text.c_str()), "making a string");
}

id make_number(uint64_t value) {
  return require(send(class_named("NSNumber"), "numberWithLongLong:", static_cast<long long>(value)),
                 "making a number");
}

id make_data(std::string_view bytes) {
  return require(send(class_named("NSData"), "dataWithBytes:length:", bytes.data(), Count{bytes.size()}),
                 "copying the program");
}

id make_array(const std::vector<id>& items) {
  return require(send(class_named("NSArray"), "arrayWithObjects:count:", items.data(), Count{items.size()}),
                 "making an array");
}

// The call that a @{...} literal makes. The framework depends on the order in which such a dictionary
// lists its keys, and a mutable one might list them differently.
id make_dictionary(const std::vector<std::pair<id, id>>& entries) {
  std::vector<id> keys, values;
  for (const auto& [key, value] : entries) {
    keys.push_back(key);
    values.push_back(value);
  }
  return require(send(class_named("NSDictionary"), "dictionaryWithObjects:forKeys:count:", values.data(),
                      keys.data(), Count{keys.size()}),
                 "making a dictionary");
}

std::string text_of(id object) {
  if (!object) return {};
  id string = is_a(object, "NSString") ? object : send(object, "description");
  const char* text = string ? send<const char*>(string, "UTF8String") : nullptr;
  return text ? text : "";
}

Value value_of(id object, int depth) {
  if (!object || depth > kDeepestValue) return {};
  if (is_a(object, "NSNumber")) {
    const char type = *send<const char*>(object, "objCType");
    if (type == 'f' || type == 'd') return {send<double>(object, "doubleValue")};
    return {int64_t{send<long long>(object, "longLongValue")}};
  }
  if (is_a(object, "NSArray")) {
    List list;
    for (Count index = 0, count = send<Count>(object, "count"); index < count; ++index)
      list.items.push_back(value_of(send(object, "objectAtIndex:", index), depth + 1));
    return {std::move(list)};
  }
  if (is_a(object, "NSDictionary")) {
    Table table;
    id keys = send(object, "allKeys");
    for (Count index = 0, count = send<Count>(keys, "count"); index < count; ++index) {
      id key = send(keys, "objectAtIndex:", index);
      table.keys.push_back(text_of(key));
      table.values.push_back(value_of(send(object, "objectForKey:", key), depth + 1));
    }
    return {std::move(table)};
  }
  return {text_of(object)};
}

}  // namespace ane
