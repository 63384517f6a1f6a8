#include "stream.h"

namespace trestle::opencl {

Stream::Stream(Device& device, const TrestleOptions& options)
    : device(device),
      options(options),
      programs(device),
      queue_(create("a queue", clCreateCommandQueue, device.context.get(), device.id, 0)) {}

Stream::~Stream() { clFinish(queue()); }

void Stream::upload(TrestleMemory to, const void* host, int64_t bytes) {
  // These bound the memory held, and how far the host can run ahead of the device.
  constexpr size_t mostStaged = 8;
  constexpr int64_t largestStaged = int64_t{16} << 20;
  if (bytes == 0) return;
  const auto write = [&](cl_bool waits, const void* from, cl_event* done) {
    check(clEnqueueWriteBuffer(queue(), static_cast<cl_mem>(to.buffer), waits, to.offset, bytes, from, 0,
                               nullptr, done),
          "an upload");
  };
  if (bytes > largestStaged) {
    write(CL_TRUE, host, nullptr);
    return;
  }
  if (staged_.size() == mostStaged) {
    const Staged oldest = std::move(staged_.front());
    staged_.pop_front();
    cl_event done = oldest.done.get();
    check(clWaitForEvents(1, &done), "queued work");
  }
  std::vector<char> copy(static_cast<const char*>(host), static_cast<const char*>(host) + bytes);
  cl_event done = nullptr;
  write(CL_FALSE, copy.data(), &done);
  staged_.push_back({std::move(copy), decltype(Staged::done)(done)});
}

void Stream::download(void* host, TrestleMemory from, int64_t bytes) {
  if (bytes == 0) return;
  check(clEnqueueReadBuffer(queue(), static_cast<cl_mem>(from.buffer), CL_TRUE, from.offset, bytes, host, 0,
                            nullptr, nullptr),
        "a download");
  staged_.clear();
}

void Stream::synchronize() {
  check(clFinish(queue()), "queued work");
  staged_.clear();
}

cl_mem Stream::scratch(size_t bytes) {
  if (bytes > scratchBytes_) {
    // OpenCL keeps the old one until the work that uses it is done.
    scratch_.reset(
        create("a buffer", clCreateBuffer, device.context.get(), CL_MEM_READ_WRITE, bytes, nullptr));
    scratchBytes_ = bytes;
  }
  return scratch_.get();
}

}  // namespace trestle::opencl
