#include "engine/pool.h"

#include <array>
#include <bit>

#include "engine/engine.h"
#include "engine/queue.h"
#include "graph/error.h"

namespace trestle {
namespace {

// Sizes are counted in bufferAlignment, and rounded up to four significant bits.
constexpr int classesPerOctave = 8;

int classOf(int64_t bytes) {
  const auto units = static_cast<uint64_t>((bytes - 1) / bufferAlignment);
  const int shift = std::max(static_cast<int>(std::bit_width(units)) - 4, 0);
  return (shift * classesPerOctave) + static_cast<int>(units >> shift);
}

int64_t bytesOf(int sizeClass) {
  const int shift = std::max((sizeClass / classesPerOctave) - 1, 0);
  return (int64_t{sizeClass - (shift * classesPerOctave) + 1} << shift) * bufferAlignment;
}

}  // namespace

class Pool {
 public:
  explicit Pool(Context& context) : context_(context) {}

  /// Never destroyed, since a static tensor may outlive everything else.
  static Pool& of(Context& context) {
    thread_local Pool* last = nullptr;
    if (last != nullptr && &last->context_ == &context) return *last;
    static std::mutex mutex;
    static auto& pools = *new std::map<Context*, Pool>;
    const std::scoped_lock lock(mutex);
    return *(last = &pools.try_emplace(&context, context).first->second);
  }
  static Pool& of(const std::string& engine) { return of(Engine::Global().getRegisteredContext(engine)); }

  std::byte* take(int sizeClass) {
    const int64_t bytes = bytesOf(sizeClass);
    std::unique_lock lock(mutex_);
    if (unused_[sizeClass].empty()) {
      // Sizes that keep changing would otherwise leave a block behind in every class.
      const bool hoards =
          stats_.reserved + bytes > std::max(2 * std::max(highest_, stats_.inUse + bytes), smallHoard);
      lock.unlock();
      std::byte* block = allocate(bytes, hoards);
      lock.lock();
      unused_[sizeClass].push_back(block);
      stats_.reserved += bytes;
    }
    std::byte* block = unused_[sizeClass].back();
    unused_[sizeClass].pop_back();
    stats_.inUse += bytes;
    stats_.peak = std::max(stats_.peak, stats_.inUse);
    highest_ = std::max(highest_, stats_.inUse);
    return block;
  }

  void give(std::byte* block, int sizeClass) {
    const std::scoped_lock lock(mutex_);
    unused_[sizeClass].push_back(block);
    stats_.inUse -= bytesOf(sizeClass);
  }

  void releaseUnused() {
    std::vector<std::byte*> blocks;
    {
      const std::scoped_lock lock(mutex_);
      for (std::vector<std::byte*>& some : unused_) {
        blocks.insert(blocks.end(), some.begin(), some.end());
        some.clear();
      }
      stats_.reserved = stats_.inUse;
    }
    // The host has nothing queued, and the caller may hold another thread's queue, which could deadlock.
    if (!context_.isHost()) Queue::of(context_)->synchronize();
    for (std::byte* block : blocks) context_.release(block);
  }

  MemoryStats stats(bool resetPeak = false) {
    const std::scoped_lock lock(mutex_);
    if (resetPeak) stats_.peak = stats_.inUse;
    return stats_;
  }

 private:
  static constexpr int64_t smallHoard = int64_t{64} << 20;

  std::byte* allocate(int64_t bytes, bool releaseFirst) {
    if (releaseFirst) releaseUnused();
    if (std::byte* block = tryToAllocate(context_, bytes)) return block;
    if (!releaseFirst) return allocate(bytes, true);
    throw Error(
        "out of memory on the engine '{}': a tensor needs {:.1f} MiB, and tensors hold {:.1f} MiB already",
        context_.name, static_cast<double>(bytes) / 0x1p20, static_cast<double>(stats().inUse) / 0x1p20);
  }

  Context& context_;
  std::mutex mutex_;
  std::array<std::vector<std::byte*>, size_t{56} * classesPerOctave> unused_;
  MemoryStats stats_;
  /// The peak, never reset.
  int64_t highest_ = 0;
};

Pooled::Pooled(Context& context, int64_t bytes) {
  if (bytes <= 0) return;
  pool_ = &Pool::of(context);
  sizeClass_ = classOf(bytes);
  data_ = pool_->take(sizeClass_);
}

Pooled& Pooled::operator=(Pooled&& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(data_, other.data_);
  std::swap(sizeClass_, other.sizeClass_);
  return *this;
}

Pooled::~Pooled() {
  if (data_ != nullptr) pool_->give(data_, sizeClass_);
}

MemoryStats memoryStats(const std::string& engine) { return Pool::of(engine).stats(); }
void resetPeakMemory(const std::string& engine) { Pool::of(engine).stats(true); }
void releaseUnusedMemory(const std::string& engine) { Pool::of(engine).releaseUnused(); }

}  // namespace trestle
