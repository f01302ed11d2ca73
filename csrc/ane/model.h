// A program as the framework holds it, by either of its two routes.
#pragma once

#include <map>
#include <shared_mutex>

#include "messaging.h"

namespace ane {

// Dropping a model does not unload it: unloading deletes a directory that the caller must lock first.
class Model {
 public:
  virtual ~Model() = default;

  void compile(unsigned qos);
  void load(unsigned qos);
  void unload(unsigned qos);  // waits for evaluations that are under way
  void evaluate(id request, unsigned qos);
  bool is_cached();
  void purge();
  Value attributes();

 protected:
  virtual BOOL send_compile(unsigned qos, id* error) = 0;
  virtual BOOL send_load(unsigned qos, id* error) = 0;
  virtual BOOL send_unload(unsigned qos, id* error) = 0;
  virtual BOOL send_evaluate(id request, unsigned qos, id* error) = 0;
  virtual BOOL send_is_cached() = 0;
  virtual void send_purge() = 0;
  virtual id send_attributes() = 0;

  Strong model_;

 private:
  std::shared_mutex in_use_;
  bool loaded_ = false;
};

// _ANEInMemoryModel, which chooses the directory that it compiles from.
class MemoryModel final : public Model {
 public:
  MemoryModel(std::string_view text, const std::map<std::string, std::string_view>& blobs);

  std::string identifier();
  std::string path();

 private:
  BOOL send_compile(unsigned qos, id* error) override;
  BOOL send_load(unsigned qos, id* error) override;
  BOOL send_unload(unsigned qos, id* error) override;
  BOOL send_evaluate(id request, unsigned qos, id* error) override;
  BOOL send_is_cached() override;
  void send_purge() override;
  id send_attributes() override;
};

// _ANEModel through _ANEClient, on a directory that holds model.mil.
class FileModel final : public Model {
 public:
  FileModel(const std::string& directory, const std::string& key);

 private:
  BOOL send_compile(unsigned qos, id* error) override;
  BOOL send_load(unsigned qos, id* error) override;
  BOOL send_unload(unsigned qos, id* error) override;
  BOOL send_evaluate(id request, unsigned qos, id* error) override;
  BOOL send_is_cached() override;
  void send_purge() override;
  id send_attributes() override;

  Strong client_;
};

}  // namespace ane
