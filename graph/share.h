#pragma once

#include <algorithm>
#include <cstdint>

namespace trestle {

/// One rank's part of a batch that several divide between them, in order and as evenly as can be.
struct Share {
  int64_t rank = 0;
  int64_t ranks = 1;
  /// Of the whole batch.
  int64_t samples = 0;

  int64_t count() const { return (samples / ranks) + (rank < samples % ranks ? 1 : 0); }
  /// A rank with no samples must still take part in the step, so it runs the first one, with no weight.
  int64_t held() const { return std::max<int64_t>(count(), 1); }
  int64_t first() const {
    return count() == 0 ? 0 : (rank * (samples / ranks)) + std::min(rank, samples % ranks);
  }
};

}  // namespace trestle
