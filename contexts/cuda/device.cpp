#include "contexts/cuda/device.h"

#include "engine/ranks.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

/// Every card with clusters takes 8. Those for data centres take 16, unless they have been partitioned small.
int largestCluster(const cudaDeviceProp& properties) {
  if (properties.clusterLaunch == 0) return 0;
  return properties.major <= 10 && properties.multiProcessorCount >= 100 ? 16 : 8;
}

}  // namespace

Device Device::open(int number) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, number), "opening the GPU");
  Device device{
      number,
      properties.name,
      (properties.major * 10) + properties.minor,
      static_cast<int64_t>(properties.totalGlobalMem),
      {.processors = properties.multiProcessorCount,
       .cluster = largestCluster(properties),
       .largestShared = properties.major >= 8 ? static_cast<int64_t>(properties.sharedMemPerBlockOptin) : 0,
       .warpgroups = properties.major == 9,
       .fp8 = properties.major > 8 || (properties.major == 8 && properties.minor == 9)}};
  if (device.architecture < 75) {
    throw Error("{} has compute capability {}.{}, and 7.5 or more is needed", device.name, properties.major,
                properties.minor);
  }
  return device;
}

// A failure here shows in the call that follows.
DeviceScope::DeviceScope(const Device& device) noexcept : own_(device.number) {
  cudaGetDevice(&outer_);
  if (outer_ != own_) cudaSetDevice(own_);
}

// A thread starts on GPU 0. Going back there would have every rank of the host take memory on it.
DeviceScope::~DeviceScope() {
  if (outer_ != own_ && !Ranks::areLaunched()) cudaSetDevice(outer_);
}

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a library would take it for its own.
  throw Error("CUDA failed in {}: {}", action, cudaGetErrorString(status));
}

std::recursive_mutex& captureMutex() {
  static auto* const mutex = new std::recursive_mutex;  // A model in a static variable may outlive it.
  return *mutex;
}

void freeDeviceMemory(void* memory) noexcept {
  const std::scoped_lock lock(captureMutex());
  cudaFree(memory);
}

DeviceMemory allocateDeviceMemory(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), fmt::format("allocating {} bytes", bytes));
  return DeviceMemory(memory);
}

}  // namespace trestle::cuda
