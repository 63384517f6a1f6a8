// Writing an engine plugin in C++: classes and exceptions in place of function pointers and statuses.
// It is header-only, and only the C interface crosses into the host.
//
//   struct Stream : trestle::plugin::Stream { ...upload, download... };
//   struct Device : trestle::plugin::Device { Device(const TrestleHost&, int number); ... };
//   struct Matmul : trestle::plugin::Kernel { Matmul(Stream&, const TrestleCall&); ...run... };
//
//   const TrestlePlugin* trestle_plugin() {
//     static const std::array rules{trestle::plugin::rule<Matmul, Stream>("matmul"), ...};
//     static const TrestlePlugin table = trestle::plugin::table<Device>("mine", rules);
//     return &table;
//   }
#pragma once

#include <exception>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "trestle_plugin.h"

namespace trestle::plugin {

class Object {
 public:
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;
};

class Replay : public Object {
 public:
  virtual void run() = 0;
};

class Stream : public Object {
 public:
  virtual void upload(TrestleMemory to, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, TrestleMemory from, int64_t bytes) = 0;
  virtual void synchronize() {}
  /// Null lets the host run the launches one by one. Pass each to plugin::run to capture it.
  virtual std::unique_ptr<Replay> record(std::span<const TrestleLaunch* const> /*launches*/) {
    return nullptr;
  }
};

/// Constructed from the host's table and the device's number. Throw, with the reason, if it cannot be used.
class Device : public Object {
 public:
  virtual void* allocate(int64_t bytes) noexcept = 0;
  virtual void release(void* buffer) noexcept = 0;
  virtual std::unique_ptr<Stream> createStream(const TrestleOptions& options) = 0;

  // As in TrestleDevice.
  std::string detail;
  int64_t count = 1;
  uint64_t flags = 0;
  uint64_t lacks = 0;
  std::vector<TrestleRule> rules;
};

/// Constructed from the stream and the call. It may also have `static bool claim(Device&, TrestleCall&)`.
class Kernel : public Object {
 public:
  virtual void prepare(const TrestleLaunch& /*launch*/) {}
  virtual void run(const TrestleLaunch& launch) = 0;

  std::string name;
  int64_t workspaceBytes = 0;
};

inline void run(const TrestleLaunch& launch) { static_cast<Kernel*>(launch.kernel)->run(launch); }

inline const TrestleAttribute& attribute(const TrestleCall& call, const char* name) {
  const TrestleAttribute* found = trestle_attribute(&call, name);
  if (found == nullptr) throw std::runtime_error(std::string(call.op) + " has no attribute " + name);
  return *found;
}

/// No exception may cross into the host.
template <class Action>
TrestleStatus guarded(TrestleError* error, const Action& action) noexcept {
  try {
    action();
    return TRESTLE_OK;
  } catch (const std::exception& problem) {
    return trestle_fail(error, problem.what());
  } catch (...) {
    return trestle_fail(error, "an exception of an unknown type");
  }
}

/// The rule that runs `op` with the kernel class K, on streams of the class S.
template <class K, class S>
TrestleRule rule(const char* op, uint64_t flags = 0) {
  TrestleRule made{};
  made.op = op;
  made.flags = flags;
  made.run = [](const TrestleLaunch* launch, TrestleError* error) {
    return guarded(error, [&] { run(*launch); });
  };
  made.prepare = [](const TrestleLaunch* launch, TrestleError* error) {
    return guarded(error, [&] { static_cast<Kernel*>(launch->kernel)->prepare(*launch); });
  };
  made.create = [](void* stream, const TrestleCall* call, TrestleKernel* out, TrestleError* error) {
    return guarded(error, [&] {
      Kernel* kernel = new K(static_cast<S&>(*static_cast<Stream*>(stream)), *call);
      *out = {kernel, kernel->workspaceBytes, kernel->name.c_str()};
    });
  };
  made.destroy = [](void* /*stream*/, void* state) { delete static_cast<Kernel*>(state); };
  if constexpr (requires { &K::claim; }) {
    made.claim = [](void* device, TrestleCall* call) -> int32_t {
      TrestleError ignored;
      bool claimed = false;
      guarded(&ignored, [&] { claimed = K::claim(*static_cast<Device*>(device), *call); });
      return claimed ? 1 : 0;
    };
  }
  return made;
}

inline TrestlePlugin emptyTable() {
  TrestlePlugin made{};
  made.size = sizeof made;
  made.major = TRESTLE_ABI_MAJOR;
  made.minor = TRESTLE_ABI_MINOR;
  return made;
}

/// The table of an engine whose devices are of the class D. The name and the rules must outlast it.
template <class D>
TrestlePlugin table(const char* engine, std::span<const TrestleRule> rules) {
  TrestlePlugin made = emptyTable();
  made.engine = engine;
  made.rules = rules.data();
  made.rule_count = static_cast<uint32_t>(rules.size());
  made.rule_size = sizeof(TrestleRule);
  made.open = [](const TrestleHost* host, int32_t number, TrestleDevice* out, TrestleError* error) {
    return guarded(error, [&] {
      Device* device = new D(*host, number);
      out->state = device;
      device->detail.copy(out->detail, sizeof out->detail - 1);
      out->count = device->count;
      out->flags = device->flags;
      out->lacks = device->lacks;
      out->rules = device->rules.data();
      out->rule_count = device->rules.size();
    });
  };
  made.allocate = [](void* device, int64_t bytes) { return static_cast<Device*>(device)->allocate(bytes); };
  made.release = [](void* device, void* buffer) { static_cast<Device*>(device)->release(buffer); };
  made.create_stream = [](void* device, const TrestleOptions* options, void** stream, TrestleError* error) {
    return guarded(error, [&] { *stream = static_cast<Device*>(device)->createStream(*options).release(); });
  };
  made.destroy_stream = [](void* stream) { delete static_cast<Stream*>(stream); };
  made.upload = [](void* stream, TrestleMemory to, const void* host, int64_t bytes, TrestleError* error) {
    return guarded(error, [&] { static_cast<Stream*>(stream)->upload(to, host, bytes); });
  };
  made.download = [](void* stream, void* host, TrestleMemory from, int64_t bytes, TrestleError* error) {
    return guarded(error, [&] { static_cast<Stream*>(stream)->download(host, from, bytes); });
  };
  made.synchronize = [](void* stream, TrestleError* error) {
    return guarded(error, [&] { static_cast<Stream*>(stream)->synchronize(); });
  };
  made.record = [](void* stream, const TrestleLaunch* const* launches, int64_t count, void** replay,
                   TrestleError* error) {
    return guarded(error, [&] {
      *replay = static_cast<Stream*>(stream)->record({launches, static_cast<size_t>(count)}).release();
    });
  };
  made.replay = [](void* /*stream*/, void* replay, TrestleError* error) {
    return guarded(error, [&] { static_cast<Replay*>(replay)->run(); });
  };
  made.destroy_replay = [](void* /*stream*/, void* replay) { delete static_cast<Replay*>(replay); };
  return made;
}

}  // namespace trestle::plugin
