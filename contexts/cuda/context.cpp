#include "contexts/cuda/collectives.h"
#include "contexts/cuda/rules.h"
#include "contexts/cuda/stream.h"
#include "graph/error.h"
#include "graph/ops/collective.h"

namespace trestle::cuda {
namespace {

class CudaContext final : public Context {
 public:
  explicit CudaContext(int number) : device_(Device::open(number)) {
    check(cudaGetDeviceCount(&count_), "counting the GPUs");
    addRules(*this, device_.target);
    const KernelRule collectives = collectiveRule(device_);
    for (const Op* op : {&allReduceOp, &reduceScatterOp, &allGatherOp}) factory.add(*op, collectives);
  }

  std::string detail() const override {
    return fmt::format("{}, {:.0f} GiB, compute capability {}.{}", device_.name,
                       static_cast<double>(device_.memoryBytes) / 0x1p30, device_.architecture / 10,
                       device_.architecture % 10);
  }

  void* allocate(int64_t bytes) override {
    const DeviceScope scope(device_);
    void* memory = nullptr;
    // Kernels read quantised rows, which may end anywhere, in aligned pieces of 16 bytes.
    const cudaError_t status = cudaMalloc(&memory, (bytes + 15) / 16 * 16);
    if (status != cudaErrorMemoryAllocation) check(status, "allocating memory");
    cudaGetLastError();
    return memory;
  }
  void release(void* memory) noexcept override { freeDeviceMemory(memory); }

  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    const DeviceScope scope(device_);
    return std::make_unique<CudaStream>(device_, options);
  }
  int deviceCount() const override { return count_; }
  bool isHost() const override { return false; }
  bool isConcurrent() const override { return true; }

 private:
  Device device_;
  int count_ = 1;
};

}  // namespace
}  // namespace trestle::cuda

/// What register.cpp looks up.
extern "C" trestle::Context* trestleCreateCudaContext(int number) {
  return new trestle::cuda::CudaContext(number);
}
