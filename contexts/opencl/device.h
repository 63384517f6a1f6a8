#pragma once

#include "api.h"
#include "trestle_codegen.h"
#include "trestle_plugin.hpp"

namespace trestle::opencl {

/// The devices of all platforms are numbered together, GPUs first.
class Device final : public plugin::Device {
 public:
  Device(const TrestleHost& host, int number);

  void* allocate(int64_t bytes) noexcept override;
  void release(void* buffer) noexcept override;
  std::unique_ptr<plugin::Stream> createStream(const TrestleOptions& options) override;

  template <class T>
  T property(cl_device_info name) const {
    return number<T>(clGetDeviceInfo, id, name);
  }

  const TrestleCodegen* codegen;
  cl_device_id id = nullptr;
  Owned<cl_context, clReleaseContext> context;
  TrestleTarget target{};
  bool cachesBinaries = true;
};

}  // namespace trestle::opencl
