// The GPU and its memory.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

struct Device {
  /// Counted among those that CUDA_VISIBLE_DEVICES allows. Throws if it cannot be used.
  static Device open(int number);

  int number = 0;
  std::string name;
  /// The compute capability that kernels are made for: 90 for 9.0.
  int architecture = 0;
  /// The card's own, which the libraries go by. It is higher if TRESTLE_CUDA_CAPABILITY names an older one.
  int trueArchitecture = 0;
  int64_t memoryBytes = 0;
  /// The most shared memory that a block may have.
  int64_t sharedLimit = 0;
  codegen::Target target;

  bool imitates() const { return architecture != trueArchitecture; }
};

codegen::Target targetOf(const cudaDeviceProp& properties);
/// The card with the features and the shared memory of a capability such as "7.5". Throws InputError unless
/// it can stand in for that one.
cudaDeviceProp imitating(cudaDeviceProp properties, std::string_view capability);

/// The runtime allocates and launches on the thread's current device. This makes it ours for a while,
/// and every way in from the executor holds one.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device) noexcept;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int own_;
  int outer_ = 0;
};

/// Throws Error unless the status is success.
void check(cudaError_t status, std::string_view action);

/// A library's handle, destroyed with this object.
template <auto destroy>
struct Destroy {
  void operator()(auto* handle) const { destroy(handle); }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

/// Held while a graph is captured and while memory is freed. Freeing waits for the whole device, which must
/// not meet a capture in another thread.
std::recursive_mutex& captureMutex();
void freeDeviceMemory(void* memory) noexcept;

using DeviceMemory = Owned<void*, freeDeviceMemory>;
DeviceMemory allocateDeviceMemory(int64_t bytes);

}  // namespace trestle::cuda
