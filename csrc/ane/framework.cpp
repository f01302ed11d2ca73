#include "framework.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "methods.h"

namespace ane {
namespace {

std::mutex libraries_mutex;
std::vector<void*> libraries;

std::string encoding_text(Method method) {
  const char* encoding = method_getTypeEncoding(method);
  return encoding ? encoding : "";
}

void add_methods(Class owner, const std::string& sign, std::map<std::string, std::string>& found) {
  unsigned count = 0;
  std::unique_ptr<Method, void (*)(void*)> methods(class_copyMethodList(owner, &count), std::free);
  for (unsigned index = 0; index < count; ++index) {
    Method method = methods.get()[index];
    found[sign + sel_getName(method_getName(method))] = encoding_text(method);
  }
}

}  // namespace

void open_libraries(const std::vector<std::string>& paths) {
  std::lock_guard lock(libraries_mutex);
  for (const std::string& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) {
      const char* reason = dlerror();
      throw Failure("cannot open " + path + ": " + (reason ? reason : "no reason given"));
    }
    if (libraries.empty()) claim_process();
    if (std::find(libraries.begin(), libraries.end(), library) == libraries.end())
      libraries.push_back(library);
  }
}

void* symbol(const char* name) {
  std::lock_guard lock(libraries_mutex);
  for (void* library : libraries)
    if (void* address = dlsym(library, name)) return address;
  throw Failure(std::string("this system's frameworks have no ") + name);
}

std::optional<std::string> method_encoding(const std::string& owner, const std::string& selector) {
  if (selector.size() < 2) throw std::invalid_argument("a selector starts with + or -");
  return ask("looking up a method", [&]() -> std::optional<std::string> {
    Class found = objc_lookUpClass(owner.c_str());
    if (!found) return std::nullopt;
    SEL name = sel_registerName(selector.c_str() + 1);
    Method method =
        selector[0] == '+' ? class_getClassMethod(found, name) : class_getInstanceMethod(found, name);
    if (!method) return std::nullopt;
    return encoding_text(method);
  });
}

std::map<std::string, std::map<std::string, std::string>> list_classes(const std::string& prefix) {
  std::map<std::string, std::map<std::string, std::string>> found;
  guarded("listing classes", [&] {
    const int capacity = objc_getClassList(nullptr, 0);
    std::vector<Class> classes(capacity);
    classes.resize(std::min(capacity, objc_getClassList(classes.data(), capacity)));
    for (Class owner : classes) {
      const std::string name = class_getName(owner);
      if (name.compare(0, prefix.size(), prefix) != 0) continue;
      add_methods(object_getClass(reinterpret_cast<id>(owner)), "+", found[name]);
      add_methods(owner, "-", found[name]);
    }
  });
  return found;
}

std::string temporary_directory() {
  constexpr const char* step = "NSTemporaryDirectory";
  return ask(step, [] { return text_of(require(reinterpret_cast<id (*)()>(symbol(step))(), step)); });
}

bool has_ane() {
  return ask("hasANE", [] { return method::has_ane.on_class() != 0; });
}

bool is_virtual() {
  return ask("isVirtualMachine", [] { return method::is_virtual.on_class() != 0; });
}

unsigned core_count() {
  return ask("numANECores", [] { return method::core_count.on_class(); });
}

std::string architecture() {
  return ask("aneArchitectureType", [] { return text_of(method::architecture.on_class()); });
}

}  // namespace ane
