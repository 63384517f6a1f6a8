// What a run reports, and how a program follows it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

namespace trestle {

/// One pass over a data set.
struct RunStats {
  /// The mean over samples.
  double loss = 0;
  /// Of the first label, and not in training. If it holds classes there is an accuracy, from 0 to 1;
  /// otherwise there are the two errors.
  std::optional<double> accuracy;
  std::optional<double> meanAbsoluteError;
  std::optional<double> rootMeanSquaredError;
  int64_t samples = 0;
  double seconds = 0;
};

struct EpochStats {
  int64_t epoch = 0;  ///< From 1.
  RunStats train;
  std::optional<RunStats> valid;
};

struct TrainCallbacks {
  /// About ten times a second, with the epoch so far and how many samples it will have.
  std::function<void(const EpochStats& soFar, int64_t samples)> progress;
  /// After each epoch has been saved and validated.
  std::function<void(const EpochStats&)> epoch;
  /// Asked after each step. If it says yes, the run is saved where it stands and `train` returns.
  std::function<bool()> stop;
};

}  // namespace trestle
