// Memory that is kept for reuse: what eager tensors and their temporaries live in.
#pragma once

#include "engine/context.h"

namespace trestle {

struct MemoryStats {
  /// In bytes, rounded up as the pool hands them out: by at most an eighth, to a multiple of 256.
  int64_t inUse = 0;
  int64_t peak = 0;
  /// What is in use, and what waits to be used again.
  int64_t reserved = 0;
};

class Pool;

/// A block from its engine's pool. It may be released as soon as the work on it is in the engine's Queue.
class Pooled {
 public:
  Pooled() = default;
  /// Throws Error if there is not enough, even after the pool has given back all that it keeps.
  Pooled(Context& context, int64_t bytes);
  Pooled(Pooled&& other) noexcept { *this = std::move(other); }
  Pooled& operator=(Pooled&& other) noexcept;
  ~Pooled();

  /// At bufferAlignment. Null for no bytes.
  std::byte* data() const { return data_; }

 private:
  Pool* pool_ = nullptr;
  std::byte* data_ = nullptr;
  int sizeClass_ = 0;
};

MemoryStats memoryStats(const std::string& engine = "cpu");
void resetPeakMemory(const std::string& engine = "cpu");
/// Gives what the pool keeps back to the device.
void releaseUnusedMemory(const std::string& engine = "cpu");

}  // namespace trestle
