#include "data/loader.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "data/hash.h"
#include "graph/error.h"

namespace trestle {
namespace {

int64_t divideUp(int64_t a, int64_t b) { return (a / b) + (a % b != 0 ? 1 : 0); }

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

/// A ring of chunks, each of as many batches as fill about a megabyte. The two threads meet once per chunk.
class Queue final : public Batches {
 public:
  Queue(const Samples& samples, const LoaderOptions& options)
      : samples_(samples),
        shuffle_(options.shuffle),
        order_(samples.size(), options.seed, options.epoch),
        batchSize_(std::clamp<int64_t>(samples.size(), 1, options.batchSize)) {
    const int64_t all = divideUp(samples.size(), batchSize_);
    firstBatch_ = std::min(options.firstBatch, all);
    batches_ = all - firstBatch_;
    batch_.columns.resize(samples.columns().size());
    if (batches_ == 0) return;

    int64_t batchBytes = 0;
    for (const Column& column : samples.columns()) {
      sampleBytes_.push_back(column.sampleBytes());
      batchBytes += byteSize(column.dtype, Dims{batchSize_, column.shape.count()}.count());
    }
    batchBytes = std::max<int64_t>(batchBytes, 1);
    perChunk_ = std::min(divideUp(chunkBytes, batchBytes), batches_);
    const int64_t most = std::max<int64_t>(prefetchLimit / (perChunk_ * batchBytes), 1);
    const int64_t ahead = std::min(std::max<int64_t>(divideUp(options.prefetch, perChunk_), 2), most);
    ring_.resize(std::min(ahead + 1, divideUp(batches_, perChunk_)));
    thread_ = std::thread([this] { produce(); });
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() override {
    publish([&] { stopping_ = true; });
    if (thread_.joinable()) thread_.join();
  }

  const Batch* next() override {
    if (taken_ == batches_) return nullptr;
    if (taken_ % perChunk_ == 0) {
      const int64_t chunk = taken_ / perChunk_;
      publish([&] { released_ = chunk; });
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return filled_ > chunk || failure_; });
      if (filled_ <= chunk) std::rethrow_exception(failure_);
    }
    batch_.size = sizeOf(taken_);
    for (size_t column = 0; column < batch_.columns.size(); ++column)
      batch_.columns[column] = bytesOf(taken_, column);
    batch_.last = ++taken_ == batches_;
    return &batch_;
  }

 private:
  /// A buffer for each column.
  using Chunk = std::vector<std::vector<std::byte>>;

  // Batches and chunks are counted from the first one that is delivered.
  int64_t startOf(int64_t batch) const { return (firstBatch_ + batch) * batchSize_; }
  int64_t sizeOf(int64_t batch) const { return std::min(batchSize_, samples_.size() - startOf(batch)); }

  std::span<std::byte> bytesOf(int64_t batch, size_t column) {
    const int64_t bytes = sampleBytes_[column];
    return std::span(ring_[batch / perChunk_ % ring_.size()][column])
        .subspan(batch % perChunk_ * batchSize_ * bytes, sizeOf(batch) * bytes);
  }

  template <class Change>
  void publish(const Change& change) {
    {
      const std::scoped_lock lock(mutex_);
      change();
    }
    changed_.notify_one();
  }

  void produce() {
    try {
      for (int64_t chunk = 0; chunk * perChunk_ < batches_; ++chunk) {
        {
          std::unique_lock lock(mutex_);
          changed_.wait(lock, [&] { return stopping_ || chunk - released_ < std::ssize(ring_); });
        }
        if (stopping_) return;
        fill(chunk);
        publish([&] { filled_ = chunk + 1; });
      }
    } catch (...) {
      publish([&] { failure_ = std::current_exception(); });
    }
  }

  void fill(int64_t chunk) {
    if (chunk < std::ssize(ring_)) {
      for (const int64_t bytes : sampleBytes_) ring_[chunk].emplace_back(perChunk_ * batchSize_ * bytes);
    }
    const int64_t end = std::min((chunk + 1) * perChunk_, batches_);
    for (int64_t batch = chunk * perChunk_; batch < end && !stopping_; ++batch) {
      indices_.resize(sizeOf(batch));
      for (int64_t position = startOf(batch); int64_t& index : indices_) {
        index = shuffle_ ? order_(position) : position;
        ++position;
      }
      for (size_t column = 0; column < sampleBytes_.size(); ++column) {
        samples_.gather(indices_, column, bytesOf(batch, column).data());
      }
    }
  }

  const Samples& samples_;
  bool shuffle_;
  Permutation order_;
  int64_t batchSize_;
  int64_t firstBatch_ = 0;
  int64_t batches_ = 0;
  int64_t perChunk_ = 1;
  std::vector<int64_t> sampleBytes_;
  std::vector<Chunk> ring_;

  // The caller's.
  int64_t taken_ = 0;
  Batch batch_;
  // The reading thread's.
  std::vector<int64_t> indices_;

  // Changed under the mutex. The chunks from `released_` up to `filled_` belong to the caller.
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t released_ = 0;
  int64_t filled_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;

  std::thread thread_;
};

}  // namespace

Loader::Loader(const Samples& samples, const LoaderOptions& options) {
  if (options.batchSize < 1) throw InputError("the batch size must be at least 1, not {}", options.batchSize);
  if (options.firstBatch < 0)
    throw InputError("the first batch must be at least 0, not {}", options.firstBatch);
  batches_ = samples.inOwnOrder(options);
  if (!batches_) batches_ = std::make_unique<Queue>(samples, options);
}

}  // namespace trestle
