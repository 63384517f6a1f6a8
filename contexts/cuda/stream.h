// A model's queue on the GPU.
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include <array>

#include "contexts/cuda/device.h"
#include "engine/context.h"

namespace trestle::cuda {

using Queue = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
Event createEvent(unsigned flags);

class CudaStream final : public Stream {
 public:
  CudaStream(const Device& device, const RunOptions& options);
  ~CudaStream() override;

  void upload(void* to, const void* host, int64_t bytes) override;
  void download(void* host, const void* from, int64_t bytes) override;
  void synchronize() override;
  std::unique_ptr<Replay> record(std::vector<Launch> launches) override;
  void run(const std::vector<Launch>& launches) override;
  void* native() override { return queue(); }

  cudaStream_t queue() const { return queue_.get(); }
  /// The libraries are slow to start, so each does on first use.
  cublasLtHandle_t cublas();
  cudnnHandle_t cudnn();

  const Device& device;

 private:
  static void freePinned(void* memory) noexcept;

  /// An upload's way to the device. Its destination may be in use until the queue gets to it, so it crosses
  /// the bus early, on a queue of its own, and waits in `landing`.
  struct Slot {
    Owned<void*, freePinned> pinned;
    DeviceMemory landing;
    int64_t bytes = 0;
    Event landed;
    Event delivered;
  };
  Slot& nextSlot(int64_t bytes);

  Queue queue_;
  Queue bus_;
  std::array<Slot, 8> slots_;
  size_t uploads_ = 0;
  Owned<cublasLtHandle_t, cublasLtDestroy> cublas_;
  Owned<cudnnHandle_t, cudnnDestroy> cudnn_;
};

}  // namespace trestle::cuda
