// Opens the system's frameworks and tells what is in them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace ane {

// Libraries stay open for the life of the process. Opening one again does nothing.
void open_libraries(const std::vector<std::string>& paths);

// The address of a function or constant in one of the open libraries.
void* symbol(const char* name);

// `selector` starts with + or -. Empty if the class or the method is missing.
std::optional<std::string> method_encoding(const std::string& owner, const std::string& selector);

// Class -> selector -> encoding, for the classes whose names start with `prefix`.
std::map<std::string, std::map<std::string, std::string>> list_classes(const std::string& prefix);

std::string temporary_directory();

bool has_ane();
bool is_virtual();
unsigned core_count();
std::string architecture();

}  // namespace ane
