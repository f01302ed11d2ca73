#include "model.h"

#include <mutex>

#include "methods.h"

namespace ane {
namespace {

namespace memory = method::memory;
namespace file = method::file;

template <class Call>
void checked(const char* step, Call call) {
  guarded(step, [&] {
    id error = nil;
    const BOOL succeeded = call(&error);
    require(succeeded, error, step);
  });
}

}  // namespace

void Model::compile(unsigned qos) {
  std::unique_lock lock(in_use_);
  checked("compile", [&](id* error) { return send_compile(qos, error); });
}

void Model::load(unsigned qos) {
  std::unique_lock lock(in_use_);
  if (loaded_) return;
  checked("load", [&](id* error) { return send_load(qos, error); });
  loaded_ = true;
}

void Model::unload(unsigned qos) {
  std::unique_lock lock(in_use_);
  if (!loaded_) return;
  checked("unload", [&](id* error) { return send_unload(qos, error); });
  loaded_ = false;
}

void Model::evaluate(id request, unsigned qos) {
  std::shared_lock lock(in_use_);
  if (!loaded_) throw Failure("the program is not loaded");
  checked("evaluate", [&](id* error) { return send_evaluate(request, qos, error); });
}

bool Model::is_cached() {
  return ask("cache lookup", [&] { return send_is_cached() != 0; });
}

void Model::purge() {
  guarded("purge", [&] { send_purge(); });
}

Value Model::attributes() {
  return ask("modelAttributes", [&] { return value_of(send_attributes()); });
}

MemoryModel::MemoryModel(std::string_view text, const std::map<std::string, std::string_view>& blobs) {
  guarded("making the model", [&] {
    std::vector<std::pair<id, id>> weights;
    for (const auto& [path, bytes] : blobs) {
      // The framework saves only the entry that this dictionary lists first, so it gets no other key.
      id entry =
          make_dictionary({{make_string("offset"), make_number(0)}, {make_string("data"), make_data(bytes)}});
      weights.emplace_back(make_string(path), entry);
    }
    id descriptor = require(memory::describe.on_class(make_data(text), make_dictionary(weights), nil),
                            "making the descriptor");
    model_.hold(require(memory::make.on_class(descriptor), "making the model"));
  });
}

std::string MemoryModel::identifier() {
  return ask("hexStringIdentifier", [&] { return text_of(memory::identifier.on(model_.get())); });
}

std::string MemoryModel::path() {
  return ask("localModelPath", [&] { return text_of(memory::path.on(model_.get())); });
}

BOOL MemoryModel::send_compile(unsigned qos, id* error) {
  return memory::compile.on(model_.get(), qos, make_dictionary(), error);
}

BOOL MemoryModel::send_load(unsigned qos, id* error) {
  return memory::load.on(model_.get(), qos, make_dictionary(), error);
}

BOOL MemoryModel::send_unload(unsigned qos, id* error) { return memory::unload.on(model_.get(), qos, error); }

BOOL MemoryModel::send_evaluate(id request, unsigned qos, id* error) {
  return memory::evaluate.on(model_.get(), qos, make_dictionary(), request, error);
}

BOOL MemoryModel::send_is_cached() { return memory::is_cached.on(model_.get()); }

void MemoryModel::send_purge() { memory::purge.on(model_.get()); }

id MemoryModel::send_attributes() { return memory::attributes.on(model_.get()); }

FileModel::FileModel(const std::string& directory, const std::string& key) {
  guarded("making the model", [&] {
    client_.hold(require(file::client.on_class(), "connecting to the Neural Engine's daemon"));
    id url =
        require(send(class_named("NSURL"), "fileURLWithPath:isDirectory:", make_string(directory), BOOL{YES}),
                "making a URL");
    model_.hold(require(file::make.on_class(url, make_string(key)), "making the model"));
  });
}

BOOL FileModel::send_compile(unsigned qos, id* error) {
  id options = make_dictionary({{make_string("kANEFModelType"), make_string("kANEFModelMIL")},
                                {make_string("kANEFNetPlistFilenameKey"), make_string("model.mil")}});
  return file::compile.on(client_.get(), model_.get(), options, qos, error);
}

BOOL FileModel::send_load(unsigned qos, id* error) {
  return file::load.on(client_.get(), model_.get(), make_dictionary(), qos, error);
}

BOOL FileModel::send_unload(unsigned qos, id* error) {
  return file::unload.on(client_.get(), model_.get(), make_dictionary(), qos, error);
}

BOOL FileModel::send_evaluate(id request, unsigned qos, id* error) {
  return file::evaluate.on(client_.get(), model_.get(), make_dictionary(), request, qos, error);
}

BOOL FileModel::send_is_cached() { return file::is_cached.on(client_.get(), model_.get()); }

void FileModel::send_purge() { file::purge.on(client_.get(), model_.get()); }

id FileModel::send_attributes() { return file::attributes.on(model_.get()); }

}  // namespace ane
