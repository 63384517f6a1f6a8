// Figures for a pass over a data set, and the pass that only measures.
#pragma once

#include <chrono>

#include "model/runner.h"

namespace trestle {

/// The host's side of the sums over one pass.
class Tally {
 public:
  /// Clears the sums.
  Tally(Runner& runner, const Sums& sums);

  /// Counts a batch that has been queued. Now and then it waits for the device, and returns true.
  bool add(int64_t samples);
  /// Waits.
  RunStats soFar() const { return statsOf(total()); }
  /// The same where each rank has summed only its own samples.
  RunStats overRanks() const;

 private:
  RunStats statsOf(const Sums::Values& values) const;
  Sums::Values total() const;
  void clear();

  Runner& runner_;
  const Sums& sums_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  Sums::Values taken_{};
  int64_t batches_ = 0;
  int64_t samples_ = 0;
};

/// The test set, or the validation set if there is only that.
DatasetMode scoredSet(const Model& model);
RunStats evaluateOn(Model& model, DatasetMode mode, const Samples& samples);

}  // namespace trestle
