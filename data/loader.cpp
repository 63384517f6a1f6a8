#include "data/loader.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <mutex>
#include <thread>

#include "data/hash.h"
#include "engine/ranks.h"
#include "graph/error.h"
#include "graph/share.h"

namespace trestle {
namespace {

/// A random order of 0 to size-1 that needs no table, so an epoch of any length starts at once. A Feistel
/// network permutes the next power of two; a result that is too large is fed back in until it fits.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t seed, int64_t epoch) : size_(size) {
    // With halves of under four bits, some orders would be much likelier than others.
    const auto bits = std::max<unsigned>(8, std::bit_width(size_ - 1) % 64);
    lowBits_ = bits / 2;
    highBits_ = bits - lowBits_;
    for (size_t round = 0; round < keys_.size(); ++round)
      keys_[round] = randomBits(randomBits(seed, epoch), round);
  }

  int64_t operator()(int64_t position) const {
    uint64_t value = encipher(position);
    while (value >= size_) value = encipher(value);
    return static_cast<int64_t>(value);
  }

 private:
  uint64_t encipher(uint64_t value) const {
    uint64_t high = value >> lowBits_;
    uint64_t low = value - (high << lowBits_);
    for (size_t round = 0; round < keys_.size(); round += 2) {
      high ^= randomBits(keys_[round], low) >> (64 - highBits_);
      low ^= randomBits(keys_[round + 1], high) >> (64 - lowBits_);
    }
    return (high << lowBits_) | low;
  }

  uint64_t size_;
  unsigned lowBits_;
  unsigned highBits_;
  std::array<uint64_t, 6> keys_{};
};

/// A ring of chunks, each of as many batches as fill about a megabyte. The workers fill them in order, a
/// slice at a time, and meet the caller once per chunk. Positions count the samples that are delivered,
/// which are this rank's share of each batch.
class Queue final : public Batches {
 public:
  Queue(const Samples& samples, const LoaderOptions& options)
      : samples_(samples),
        shuffle_(options.shuffle),
        takesTurns_(options.sharesCores && samples.isSlow()),
        order_(samples.size(), options.seed, options.epoch),
        full_{options.rank, options.ranks, std::clamp<int64_t>(samples.size(), 1, options.batchSize)},
        short_{options.rank, options.ranks, samples.size() % full_.samples},
        batchSize_(full_.held()),
        firstBatch_(std::min(options.firstBatch, divideUp(samples.size(), full_.samples))),
        fullBatches_((samples.size() / full_.samples) - firstBatch_),
        size_(fullBatches_ < 0 ? 0 : (fullBatches_ * batchSize_) + (short_.samples > 0 ? short_.held() : 0)) {
    batch_.columns.resize(samples.columns().size());
    if (size_ == 0) return;

    int64_t batchBytes = 0;
    for (const Column& column : samples.columns()) {
      sampleBytes_.push_back(column.sampleBytes());
      batchBytes += byteSize(column.dtype, Dims{batchSize_, column.shape.count()}.count());
    }
    batchBytes = std::max<int64_t>(batchBytes, 1);
    // Slow samples are handed over sooner, so that the first step does not wait for a thousand of them.
    const int64_t batches = std::min(divideUp(chunkBytes, batchBytes),
                                     divideUp(samples.isSlow() ? slowChunk : size_, batchSize_));
    perChunk_ = std::min(batches * batchSize_, size_);
    const int64_t most = std::max<int64_t>(prefetchLimit / (batches * batchBytes), 1);
    ahead_ = std::min(std::max<int64_t>(divideUp(options.prefetch, batches), 2), most);
    // Decoding a little at a time would keep emptying the caches of the threads that train.
    const int64_t burst = samples.isSlow() ? std::min(burstBytes / (batches * batchBytes), burstChunks) : 0;
    ring_.resize(std::min(ahead_ + 1 + burst, divideUp(size_, perChunk_)));

    const int64_t usual =
        samples.isSlow() ? std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 8) : 1;
    const int64_t workers = options.workers > 0 ? options.workers : usual;
    perSlice_ = divideUp(perChunk_, workers > 1 ? 2 * workers : 1);
    if (perSlice_ == size_) {
      work();  // There is nothing to overlap it with.
      return;
    }
    try {
      while (std::ssize(threads_) < workers) threads_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      if (threads_.empty()) throw;  // Otherwise fewer will do.
    }
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() override {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    hasRoom_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  const Batch* next() override {
    if (taken_ == size_) return nullptr;
    if (taken_ % perChunk_ == 0) {
      std::unique_lock lock(mutex_);
      released_ = taken_ / perChunk_;
      if ((claimed_ / perChunk_) - released_ <= ahead_) {
        hasRoom_.notify_all();
        if (takesTurns_) awaitBurst(lock);
      }
      const int64_t end = endOfChunk(taken_);
      hasChunk_.wait(lock, [&] { return claimed_ >= std::min(end, failedAt_) && chunkOf(taken_).busy == 0; });
      if (failedAt_ < end) std::rethrow_exception(failure_);
    }
    const Share& share = shareAt(taken_);
    batch_.size = share.samples;
    for (size_t column = 0; column < batch_.columns.size(); ++column)
      batch_.columns[column] = {bytesOf(taken_, column),
                                static_cast<size_t>(share.held() * sampleBytes_[column])};
    taken_ += share.held();
    batch_.last = taken_ == size_;
    return &batch_;
  }

 private:
  static constexpr int64_t slowChunk = 256;
  static constexpr int64_t burstBytes = int64_t{64} << 20;
  static constexpr int64_t burstChunks = 16;

  struct Chunk {
    /// One for each column.
    std::vector<std::unique_ptr<std::byte[]>> buffers;
    /// Slices that are being filled.
    int64_t busy = 0;
  };

  const Share& shareAt(int64_t position) const {
    return position < fullBatches_ * batchSize_ ? full_ : short_;
  }
  Chunk& chunkOf(int64_t position) { return ring_[position / perChunk_ % ring_.size()]; }
  int64_t endOfChunk(int64_t position) const {
    return std::min((position / perChunk_ + 1) * perChunk_, size_);
  }
  std::byte* bytesOf(int64_t position, size_t column) {
    return &chunkOf(position).buffers[column][position % perChunk_ * sampleBytes_[column]];
  }

  bool isDone() const { return stopping_ || failure_ || claimed_ == size_; }
  bool hasRoom() const { return (claimed_ / perChunk_) - released_ < std::ssize(ring_); }

  /// Stands back while the workers keep the cores busy, and not if they wait for a disk or leave cores free.
  /// Threads that train in step lose more to each interruption than the interruption takes.
  void awaitBurst(std::unique_lock<std::mutex>& lock) {
    constexpr std::chrono::duration<double> period{0.01};
    constexpr int mostPeriods = 10;
    const double busy = 0.6 * std::thread::hardware_concurrency() * period.count() * CLOCKS_PER_SEC;
    for (int i = 0; i < mostPeriods; ++i) {
      const std::clock_t began = std::clock();
      if (isIdle_.wait_for(lock, period, [&] { return isDone() || !hasRoom(); })) return;
      if (static_cast<double>(std::clock() - began) < busy) return;
    }
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      if (isDone() || !hasRoom()) isIdle_.notify_one();
      hasRoom_.wait(lock, [&] { return isDone() || hasRoom(); });
      if (isDone()) return;
      const int64_t first = claimed_;
      const int64_t end = claimed_ = std::min(first + perSlice_, endOfChunk(first));
      Chunk& chunk = chunkOf(first);
      ++chunk.busy;
      try {
        while (chunk.buffers.size() < sampleBytes_.size())
          chunk.buffers.push_back(
              std::make_unique_for_overwrite<std::byte[]>(perChunk_ * sampleBytes_[chunk.buffers.size()]));
        lock.unlock();
        fill(first, end);
        lock.lock();
      } catch (...) {
        if (!lock) lock.lock();
        // The earliest is reported, so the message does not depend on which thread was faster.
        if (first < failedAt_) std::tie(failedAt_, failure_) = std::pair(first, std::current_exception());
      }
      if (--chunk.busy == 0) hasChunk_.notify_one();
    }
  }

  void fill(int64_t first, int64_t end) {
    std::array<int64_t, 64> buffer{};
    const int64_t step = samples_.isSlow() ? 1 : std::ssize(buffer);
    for (; first < end && !stopping_; first += step) {
      const std::span indices = std::span(buffer).first(std::min(step, end - first));
      for (int64_t position = first; int64_t& index : indices) {
        const int64_t batch = firstBatch_ + (position / batchSize_);
        const int64_t place = (batch * full_.samples) + shareAt(position).first() + (position % batchSize_);
        index = shuffle_ ? order_(place) : place;
        ++position;
      }
      for (size_t column = 0; column < sampleBytes_.size(); ++column)
        samples_.gather(indices, column, bytesOf(first, column));
    }
  }

  const Samples& samples_;
  bool shuffle_;
  bool takesTurns_;
  Permutation order_;
  Share full_;
  /// Of the last batch, if that is short; otherwise it has no samples.
  Share short_;
  int64_t batchSize_;
  int64_t firstBatch_;
  int64_t fullBatches_;
  int64_t size_;
  int64_t perChunk_ = 1;
  int64_t perSlice_ = 1;
  /// Workers that found the ring full rest until only this many chunks are left.
  int64_t ahead_ = 0;
  std::vector<int64_t> sampleBytes_;

  // The caller's.
  int64_t taken_ = 0;
  Batch batch_;

  // Changed under the mutex. Chunks before number `released_` may be filled again.
  std::mutex mutex_;
  std::condition_variable hasRoom_;
  std::condition_variable hasChunk_;
  std::condition_variable isIdle_;
  std::vector<Chunk> ring_;
  int64_t released_ = 0;
  int64_t claimed_ = 0;
  int64_t failedAt_ = INT64_MAX;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;

  std::vector<std::thread> threads_;
};

/// Samples that come only in their own order are all read on every rank, which keeps its share.
class Shares final : public Batches {
 public:
  Shares(std::unique_ptr<Batches> whole, const LoaderOptions& options)
      : whole_(std::move(whole)), share_{options.rank, options.ranks} {}

  const Batch* next() override {
    const Batch* whole = whole_->next();
    if (whole == nullptr) return nullptr;
    std::string fact = fmt::format("{} batch of {}", whole->last ? "a last" : "a", whole->size);
    const bool isFirst = share_.samples == 0;
    share_.samples = whole->size;
    batch_ = *whole;
    for (std::span<const std::byte>& column : batch_.columns) {
      if (isFirst) fact += ", " + checksum(column);
      const size_t bytes = column.size() / whole->size;
      column = column.subspan(share_.first() * bytes, share_.held() * bytes);
    }
    Ranks::world().agree("the generator's samples", {fact});
    return &batch_;
  }

 private:
  std::unique_ptr<Batches> whole_;
  Share share_;
  Batch batch_;
};

}  // namespace

Loader::Loader(const Samples& samples, const LoaderOptions& options) {
  if (options.batchSize < 1) throw InputError("the batch size must be at least 1, not {}", options.batchSize);
  if (options.firstBatch < 0)
    throw InputError("the first batch must be at least 0, not {}", options.firstBatch);
  if (options.rank < 0 || options.rank >= options.ranks)
    throw InputError("there is no rank {} among {}", options.rank, options.ranks);
  batches_ = samples.inOwnOrder(options);
  if (batches_ && options.ranks > 1) batches_ = std::make_unique<Shares>(std::move(batches_), options);
  if (!batches_) batches_ = std::make_unique<Queue>(samples, options);
}

}  // namespace trestle
