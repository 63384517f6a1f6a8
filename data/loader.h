#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "data/samples.h"

namespace trestle {

struct Batch {
  int64_t size = 0;
  /// Whether the epoch ends with it.
  bool last = false;
  /// For each column of the samples, `size` of them one after another; or this rank's Share::held of them.
  std::vector<std::span<const std::byte>> columns;
};

struct LoaderOptions {
  int64_t batchSize = 1;
  bool shuffle = false;
  /// The order depends only on the seed, the epoch and the number of samples, on every platform.
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// Earlier batches are skipped without being read, to resume within an epoch.
  int64_t firstBatch = 0;
  /// At least this many batches are read ahead, as long as they fit in 1 GiB.
  int64_t prefetch = 1;
  /// Threads that read; 0 leaves it to the loader.
  int64_t workers = 0;
  /// Whether the caller's work needs all the host's cores too.
  bool sharesCores = false;
  /// Whose Share of each batch is read. The ranks of a generator must take their batches together.
  int64_t rank = 0;
  int64_t ranks = 1;
};

/// How much a loader tries to hand over at once: waking a thread can take as long as a small training step.
constexpr int64_t chunkBytes = int64_t{1} << 20;
constexpr int64_t prefetchLimit = int64_t{1} << 30;

/// What a Loader draws on.
class Batches {
 public:
  Batches() = default;
  Batches(const Batches&) = delete;
  Batches& operator=(const Batches&) = delete;
  virtual ~Batches() = default;

  virtual const Batch* next() = 0;
};

/// One epoch of batches, read ahead by threads of its own. Every sample comes once, so the last batch may
/// be short. The samples must outlive the loader.
class Loader {
 public:
  Loader(const Samples& samples, const LoaderOptions& options);

  /// Null at the end. The batch is valid until the next call. Rethrows what reading the samples threw.
  const Batch* next() { return batches_->next(); }

 private:
  std::unique_ptr<Batches> batches_;
};

}  // namespace trestle
