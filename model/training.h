// What a run reports, and how a program follows it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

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
  /// Steps finished, across epochs, and the rate of the last.
  int64_t step = 0;
  double learningRate = 0;
};

struct StepStats {
  int64_t step = 0;  ///< From 1, across epochs.
  double loss = 0;
  double learningRate = 0;
  /// Of all gradients together, before clipping and decay. Not finite in an fp16 step that was skipped.
  double gradientNorm = 0;
  /// Only in fp16.
  std::optional<double> lossScale;
};

struct TrainCallbacks {
  /// About ten times a second, with the epoch so far and how many samples it will have; 0 if that is not
  /// known.
  std::function<void(const EpochStats& soFar, int64_t samples)> progress;
  /// After each epoch has been saved and validated.
  std::function<void(const EpochStats&)> epoch;
  /// Asked after each step. If it says yes, the run is saved where it stands and `train` returns.
  std::function<bool()> stop;
  /// Gets every step once, in order, a bunch at a time: when the host waits for the device anyway.
  std::function<void(const std::vector<StepStats>&)> steps;
};

}  // namespace trestle
