// Every private method that is called. The encoding that a method must have comes from the same C++
// type through which it is called, so the check and the call cannot disagree.
//
// These interfaces are left alone, because of what others found (all on github.com):
// - _ANEChainingRequest ends in error 15 or does nothing (maderix/ANE, issue 40).
// - A request's weightsBuffer changes no output, nor does rewriting the weight file (maderix/ANE, issue 23).
// - _ANEPerformanceStats reads 0, completion handlers are 40 to 120% slower than a blocking call, and the
//   real-time path is slower beside other queues (colonelpanichacks/neural-engine, benchmarks.md).
// - doEvaluateDirectWithModel: saves at most 34 microseconds, and slowed one Mac down after 100,000 calls
//   (ncdrone/rustane, issue 9).
// - _ANESharedEvents has only worked on the file route, with Metal (incoai/splash).
// - _ANEVirtualClient is for guests, and hosted runners have no usable Neural Engine
//   (pitsianis/AppleNeuralEngine.jl).
// - Espresso's e5rt reaches the same hardware with far slower compiles (sbryngelson/ANEForge).
// - Working trainers do without mapIOSurfacesWithRequest:, and nobody has published a check of the numbers
//   that objectWithIOSurface:startOffset: gives.
#pragma once

#include <type_traits>

#include "messaging.h"

namespace ane {

struct Signature {
  const char* feature;  // what stops working without it
  const char* owner;
  const char* selector;  // with + for a class method, - for an instance method
  std::string encoding;
};

inline std::vector<Signature>& signatures() {
  static std::vector<Signature> all;
  return all;
}

template <class Type>
constexpr const char* encoding_of() {
  if constexpr (std::is_void_v<Type>)
    return "v";
  else if constexpr (std::is_same_v<Type, BOOL>)
    return "B";
  else if constexpr (std::is_same_v<Type, unsigned>)
    return "I";
  else if constexpr (std::is_same_v<Type, id>)
    return "@";
  else if constexpr (std::is_same_v<Type, id*>)
    return "^@";
  else {
    static_assert(std::is_same_v<Type, void*>);
    return "^v";
  }
}

template <class Function>
class PrivateMethod;

template <class Result, class... Arguments>
class PrivateMethod<Result(Arguments...)> {
 public:
  PrivateMethod(const char* feature, const char* owner, const char* selector)
      : owner_(owner), name_(selector + 1) {
    std::string encoding = std::string(encoding_of<Result>()) + "@:";
    (encoding.append(encoding_of<Arguments>()), ...);
    signatures().push_back({feature, owner, selector, encoding});
  }

  Result on(id receiver, Arguments... arguments) const { return send<Result>(receiver, name_, arguments...); }
  Result on_class(Arguments... arguments) const { return on(class_named(owner_), arguments...); }

 private:
  const char* owner_;
  const char* name_;
};

namespace method {

inline const PrivateMethod<BOOL()> has_ane{"has_ane", "_ANEDeviceInfo", "+hasANE"};
inline const PrivateMethod<BOOL()> is_virtual{"is_virtual", "_ANEDeviceInfo", "+isVirtualMachine"};
inline const PrivateMethod<unsigned()> core_count{"core_count", "_ANEDeviceInfo", "+numANECores"};
inline const PrivateMethod<id()> architecture{"architecture", "_ANEDeviceInfo", "+aneArchitectureType"};

inline const PrivateMethod<id(void*)> wrap_surface{"requests", "_ANEIOSurfaceObject",
                                                   "+objectWithIOSurface:"};
inline const PrivateMethod<id(id, id, id, id, id, id, id)> make_request{
    "requests", "_ANERequest",
    "+requestWithInputs:inputIndices:outputs:outputIndices:weightsBuffer:perfStats:procedureIndex:"};

namespace memory {
constexpr const char* kModel = "_ANEInMemoryModel";
inline const PrivateMethod<id(id, id, id)> describe{"memory", "_ANEInMemoryModelDescriptor",
                                                    "+modelWithMILText:weights:optionsPlist:"};
inline const PrivateMethod<id(id)> make{"memory", kModel, "+inMemoryModelWithDescriptor:"};
inline const PrivateMethod<id()> identifier{"memory", kModel, "-hexStringIdentifier"};
inline const PrivateMethod<BOOL(unsigned, id, id*)> compile{"memory", kModel,
                                                            "-compileWithQoS:options:error:"};
inline const PrivateMethod<BOOL(unsigned, id, id*)> load{"memory", kModel, "-loadWithQoS:options:error:"};
inline const PrivateMethod<BOOL(unsigned, id, id, id*)> evaluate{"memory", kModel,
                                                                 "-evaluateWithQoS:options:request:error:"};
inline const PrivateMethod<BOOL(unsigned, id*)> unload{"memory", kModel, "-unloadWithQoS:error:"};
inline const PrivateMethod<BOOL()> is_cached{"memory cache", kModel, "-compiledModelExists"};
inline const PrivateMethod<void()> purge{"memory cache", kModel, "-purgeCompiledModel"};
inline const PrivateMethod<id()> attributes{"memory attributes", kModel, "-modelAttributes"};
inline const PrivateMethod<id()> path{"memory path", kModel, "-localModelPath"};
}  // namespace memory

namespace file {
constexpr const char* kClient = "_ANEClient";
inline const PrivateMethod<id(id, id)> make{"file", "_ANEModel", "+modelAtURL:key:"};
inline const PrivateMethod<id()> client{"file", kClient, "+sharedConnection"};
inline const PrivateMethod<BOOL(id, id, unsigned, id*)> compile{"file", kClient,
                                                                "-compileModel:options:qos:error:"};
inline const PrivateMethod<BOOL(id, id, unsigned, id*)> load{"file", kClient,
                                                             "-loadModel:options:qos:error:"};
inline const PrivateMethod<BOOL(id, id, id, unsigned, id*)> evaluate{
    "file", kClient, "-evaluateWithModel:options:request:qos:error:"};
inline const PrivateMethod<BOOL(id, id, unsigned, id*)> unload{"file", kClient,
                                                               "-unloadModel:options:qos:error:"};
inline const PrivateMethod<BOOL(id)> is_cached{"file cache", kClient, "-compiledModelExistsFor:"};
inline const PrivateMethod<void(id)> purge{"file cache", kClient, "-purgeCompiledModel:"};
inline const PrivateMethod<id()> attributes{"file attributes", "_ANEModel", "-modelAttributes"};
}  // namespace file

}  // namespace method
}  // namespace ane
