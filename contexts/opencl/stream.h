#pragma once

#include <deque>

#include "program.h"

namespace trestle::opencl {

/// An in-order queue.
class Stream final : public plugin::Stream {
 public:
  Stream(Device& device, const TrestleOptions& options);
  ~Stream() override;

  void upload(TrestleMemory to, const void* host, int64_t bytes) override;
  void download(void* host, TrestleMemory from, int64_t bytes) override;
  void synchronize() override;

  cl_command_queue queue() const { return queue_.get(); }
  /// A whole buffer of at least this size, for one call of a library.
  cl_mem scratch(size_t bytes);

  Device& device;
  const TrestleOptions options;
  Programs programs;

 private:
  /// The copy of an upload's bytes that the device reads when their turn comes.
  struct Staged {
    std::vector<char> bytes;
    Owned<cl_event, clReleaseEvent> done;
  };

  Owned<cl_command_queue, clReleaseCommandQueue> queue_;
  std::deque<Staged> staged_;
  Buffer scratch_;
  size_t scratchBytes_ = 0;
};

}  // namespace trestle::opencl
