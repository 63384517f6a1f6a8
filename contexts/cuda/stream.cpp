#include "contexts/cuda/stream.h"

#include <cstring>

#include "contexts/cuda/replay.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

Queue createQueue() {
  cudaStream_t queue = nullptr;
  check(cudaStreamCreateWithFlags(&queue, cudaStreamNonBlocking), "creating a stream");
  return Queue(queue);
}

}  // namespace

Event createEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

CudaStream::CudaStream(const Device& device, const RunOptions& options)
    : Stream(options), device(device), queue_(createQueue()), bus_(createQueue()) {}

CudaStream::~CudaStream() {
  const DeviceScope scope(device);
  cudaStreamSynchronize(queue());
  const std::scoped_lock lock(captureMutex());  // The libraries free memory.
  cudnn_.reset();
  cublas_.reset();
}

void CudaStream::freePinned(void* memory) noexcept {
  const std::scoped_lock lock(captureMutex());
  cudaFreeHost(memory);
}

CudaStream::Slot& CudaStream::nextSlot(int64_t bytes) {
  Slot& slot = slots_[uploads_++ % slots_.size()];
  if (!slot.delivered) {
    slot.landed = createEvent(cudaEventDisableTiming);
    slot.delivered = createEvent(cudaEventDisableTiming);
  }
  check(cudaEventSynchronize(slot.delivered.get()), "an earlier step");
  if (slot.bytes < bytes) {
    const auto capacity = static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes));
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, capacity), "allocating pinned memory");
    slot.pinned.reset(pinned);
    slot.landing = allocateDeviceMemory(capacity);
    slot.bytes = capacity;
  }
  return slot;
}

void CudaStream::upload(void* to, const void* host, int64_t bytes) {
  const DeviceScope scope(device);
  constexpr int64_t largestPiece = int64_t{16} << 20;
  for (int64_t done = 0; done < bytes; done += largestPiece) {
    const int64_t piece = std::min(bytes - done, largestPiece);
    Slot& slot = nextSlot(piece);
    std::memcpy(slot.pinned.get(), static_cast<const std::byte*>(host) + done, piece);
    check(cudaMemcpyAsync(slot.landing.get(), slot.pinned.get(), piece, cudaMemcpyHostToDevice, bus_.get()),
          "an upload");
    check(cudaEventRecord(slot.landed.get(), bus_.get()), "an upload");
    check(cudaStreamWaitEvent(queue(), slot.landed.get()), "an upload");
    check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, slot.landing.get(), piece,
                          cudaMemcpyDeviceToDevice, queue()),
          "an upload");
    check(cudaEventRecord(slot.delivered.get(), queue()), "an upload");
  }
}

void CudaStream::download(void* host, const void* from, int64_t bytes) {
  const DeviceScope scope(device);
  check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, queue()), "a download");
  synchronize();
}

void CudaStream::synchronize() { check(cudaStreamSynchronize(queue()), "a step"); }

std::unique_ptr<Replay> CudaStream::record(std::vector<Launch> launches) {
  const DeviceScope scope(device);
  return recordGraph(*this, std::move(launches));
}

void CudaStream::run(const std::vector<Launch>& launches) {
  const DeviceScope scope(device);
  Stream::run(launches);
}

cublasLtHandle_t CudaStream::cublas() {
  if (!cublas_) {
    const std::scoped_lock lock(captureMutex());
    cublasLtHandle_t handle = nullptr;
    if (const cublasStatus_t status = cublasLtCreate(&handle); status != CUBLAS_STATUS_SUCCESS)
      throw Error("cuBLASLt does not start: {}", cublasLtGetStatusString(status));
    cublas_.reset(handle);
  }
  return cublas_.get();
}

cudnnHandle_t CudaStream::cudnn() {
  if (!cudnn_) {
    const std::scoped_lock lock(captureMutex());
    cudnnHandle_t handle = nullptr;
    cudnnStatus_t status = cudnnCreate(&handle);
    Owned<cudnnHandle_t, cudnnDestroy> created(handle);
    if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, queue());
    if (status != CUDNN_STATUS_SUCCESS) throw Error("cuDNN does not start: {}", cudnnGetErrorString(status));
    cudnn_ = std::move(created);
  }
  return cudnn_.get();
}

}  // namespace trestle::cuda
