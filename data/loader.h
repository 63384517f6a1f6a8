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
  /// For each column of the samples, `size` of them one after another.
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
};

/// One epoch of batches, read ahead by a thread of its own. Every sample comes once, so the last batch may
/// be short. The samples must outlive the loader.
class Loader {
 public:
  Loader(const Samples& samples, const LoaderOptions& options);
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  /// Null at the end. The batch is valid until the next call. Rethrows what reading the samples threw.
  const Batch* next();

 private:
  class Queue;
  std::unique_ptr<Queue> queue_;
};

}  // namespace trestle
