// The part of the NVIDIA driver that the engine uses. It is declared here and loaded at run time, so building
// needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trestle::ptx {

/// A context, stream, module, function, graph or node.
using Handle = void*;
using Address = uint64_t;

/// CUDA_KERNEL_NODE_PARAMS_v1.
struct KernelNode {
  Handle function;
  unsigned grid[3];
  unsigned block[3];
  unsigned sharedBytes;
  void** arguments;
  void** extra;
};

/// Throws if the library or the function is missing.
void* driverSymbol(const char* name);
/// Throws, with the driver's words, unless the status is 0.
void check(int status, const char* what);

template <class... Args>
class DriverFunction {
 public:
  DriverFunction(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Args...)>(driverSymbol(name))) {}

  void operator()(Args... args) const { check(function_(args...), name_); }
  int unchecked(Args... args) const noexcept { return function_(args...); }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Driver {
  DriverFunction<unsigned> init{"cuInit"};
  DriverFunction<int, const char**> errorString{"cuGetErrorString"};
  DriverFunction<int*> deviceCount{"cuDeviceGetCount"};
  DriverFunction<int*, int> device{"cuDeviceGet"};
  DriverFunction<char*, int, int> deviceName{"cuDeviceGetName"};
  DriverFunction<int*, int, int> deviceAttribute{"cuDeviceGetAttribute"};
  DriverFunction<Handle*, int> retainPrimaryContext{"cuDevicePrimaryCtxRetain"};
  DriverFunction<Handle> pushContext{"cuCtxPushCurrent_v2"};
  DriverFunction<Handle*> popContext{"cuCtxPopCurrent_v2"};

  DriverFunction<Address*, size_t> allocate{"cuMemAlloc_v2"};
  DriverFunction<Address> release{"cuMemFree_v2"};
  DriverFunction<Address, const void*, size_t, Handle> upload{"cuMemcpyHtoDAsync_v2"};
  DriverFunction<void*, Address, size_t, Handle> download{"cuMemcpyDtoHAsync_v2"};
  DriverFunction<Handle*, unsigned> createStream{"cuStreamCreate"};
  DriverFunction<Handle> synchronize{"cuStreamSynchronize"};
  DriverFunction<Handle> destroyStream{"cuStreamDestroy_v2"};

  DriverFunction<Handle*, const void*, unsigned, int*, void**> loadModule{"cuModuleLoadDataEx"};
  DriverFunction<Handle*, Handle, const char*> function{"cuModuleGetFunction"};
  DriverFunction<Handle> unloadModule{"cuModuleUnload"};
  DriverFunction<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
                 void**>
      launch{"cuLaunchKernel"};

  DriverFunction<Handle*, unsigned> createGraph{"cuGraphCreate"};
  DriverFunction<Handle*, Handle, const Handle*, size_t, const KernelNode*> addNode{"cuGraphAddKernelNode"};
  DriverFunction<Handle*, Handle, uint64_t> instantiate{"cuGraphInstantiateWithFlags"};
  DriverFunction<Handle, Handle> launchGraph{"cuGraphLaunch"};
  DriverFunction<Handle> destroyGraph{"cuGraphDestroy"};
  DriverFunction<Handle> destroyInstance{"cuGraphExecDestroy"};
};

/// The first call loads it, and throws if it cannot.
const Driver& driver();

}  // namespace trestle::ptx
