#include "contexts/cuda/device.h"

#include <cstdlib>
#include <map>

#include "engine/ranks.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

/// Every card with clusters takes 8. Those for data centres take 16, unless they have been partitioned small.
int largestCluster(const cudaDeviceProp& properties) {
  if (properties.clusterLaunch == 0) return 0;
  return properties.major <= 10 && properties.multiProcessorCount >= 100 ? 16 : 8;
}

int architectureOf(const cudaDeviceProp& properties) { return (properties.major * 10) + properties.minor; }

}  // namespace

codegen::Target targetOf(const cudaDeviceProp& properties) {
  return {
      .processors = properties.multiProcessorCount,
      .cluster = largestCluster(properties),
      .largestShared = properties.major >= 8 ? static_cast<int64_t>(properties.sharedMemPerBlockOptin) : 0,
      .warpgroups = properties.major == 9,
      .fp8 = architectureOf(properties) >= 89};
}

cudaDeviceProp imitating(cudaDeviceProp properties, std::string_view capability) {
  const std::map<std::string_view, size_t> sharedKib{{"7.5", 64}, {"8.0", 163}, {"8.6", 99}, {"8.9", 99}};
  const std::string own = fmt::format("{}.{}", properties.major, properties.minor);
  if (capability == own) return properties;
  const auto older = sharedKib.find(capability);
  if (older == sharedKib.end())
    throw InputError("TRESTLE_CUDA_CAPABILITY is '{}'; it must be 7.5, 8.0, 8.6 or 8.9", capability);
  const int newest = architectureOf(properties);
  properties.major = capability[0] - '0';
  properties.minor = capability[2] - '0';
  if (architectureOf(properties) > newest)
    throw InputError("TRESTLE_CUDA_CAPABILITY is {}, but the card has only {}", capability, own);
  properties.sharedMemPerBlockOptin = std::min(properties.sharedMemPerBlockOptin, older->second << 10);
  properties.clusterLaunch = 0;
  return properties;
}

Device Device::open(int number) {
  cudaDeviceProp own{};
  check(cudaGetDeviceProperties(&own, number), "opening the GPU");
  if (architectureOf(own) < 75)
    throw Error("{} has compute capability {}.{}, and 7.5 or more is needed", own.name, own.major, own.minor);
  const char* forced = std::getenv("TRESTLE_CUDA_CAPABILITY");
  const cudaDeviceProp used = forced != nullptr && *forced != 0 ? imitating(own, forced) : own;
  Device device{.number = number,
                .name = own.name,
                .architecture = architectureOf(used),
                .trueArchitecture = architectureOf(own),
                .memoryBytes = static_cast<int64_t>(own.totalGlobalMem),
                .sharedLimit = static_cast<int64_t>(used.sharedMemPerBlockOptin),
                .target = targetOf(used)};
  if (device.imitates()) device.name += " as an older card";  // Its timings are then cached apart.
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
