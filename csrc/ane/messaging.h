// Objective-C and Foundation from plain C++, without any framework header.
#pragma once

#include <objc/message.h>
#include <objc/runtime.h>

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace ane {

// Reaches Python as a DeviceError.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class Result = id, class... Arguments>
Result send(id receiver, const char* name, Arguments... arguments) {
  SEL selector = sel_registerName(name);
#ifdef __APPLE__
  auto entry = reinterpret_cast<void (*)()>(objc_msgSend);
#else
  auto entry = reinterpret_cast<void (*)()>(objc_msg_lookup(receiver, selector));
#endif
  return reinterpret_cast<Result (*)(id, SEL, Arguments...)>(entry)(receiver, selector, arguments...);
}

// Runs `body` inside an autorelease pool, and turns an NSException into a Failure that names `step`.
// Everything else in this header, except Strong's destructor, is for use inside such a body.
void guarded(const char* step, const std::function<void()>& body);

// The same for a body that gives a result.
template <class Body>
auto ask(const char* step, Body body) {
  decltype(body()) answer{};
  guarded(step, [&] { answer = body(); });
  return answer;
}

// For destructors, which have nobody to report to.
void guarded_quietly(const std::function<void()>& body) noexcept;

// The frameworks talk to a daemon over connections that a forked child does not inherit.
void claim_process();
void require_same_process();

id class_named(const char* name);
id require(id object, const char* step);
void require(BOOL succeeded, id error, const char* step);

// Keeps an object alive beyond its pool.
class Strong {
 public:
  Strong() = default;
  Strong(const Strong&) = delete;
  Strong& operator=(const Strong&) = delete;
  ~Strong();

  void hold(id object);
  id get() const { return object_; }

 private:
  id object_ = nil;
};

// These give autoreleased objects, never nil.
id make_string(const std::string& text);
id make_number(uint64_t value);
id make_data(std::string_view bytes);
id make_array(const std::vector<id>& items);
id make_dictionary(const std::vector<std::pair<id, id>>& entries = {});

// An NSString's text, the description of any other object, and nothing for nil.
std::string text_of(id object);

// A copy of a tree of Foundation objects.
struct Value;
struct List {
  std::vector<Value> items;
};
struct Table {
  std::vector<std::string> keys;
  std::vector<Value> values;
};
struct Value {
  std::variant<std::monostate, int64_t, double, std::string, List, Table> content;
};

Value value_of(id object, int depth = 0);

}  // namespace ane
