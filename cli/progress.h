// The line that a terminal shows while a model trains.
#pragma once

#include <chrono>
#include <vector>

#include "model/training.h"

namespace trestle::cli {

class TrainingProgress {
 public:
  explicit TrainingProgress(int64_t epochs) : epochs_(epochs) {}

  /// As TrainCallbacks::progress. A resumed epoch has `samples` left of its `skipped + samples`.
  void show(const EpochStats& soFar, int64_t samples, int64_t skipped);

 private:
  struct Stretch {
    double lossSum = 0;
    int64_t samples = 0;
  };

  void extendCurve(const EpochStats& soFar);
  std::string curve() const;
  std::string timeLeft(double epochsDone);

  int64_t epochs_;
  EpochStats last_;
  /// The whole run in a few stretches. When there are too many, neighbours are joined.
  std::vector<Stretch> stretches_;
  int64_t reports_ = 0;
  int64_t reportsPerStretch_ = 1;
  /// At the first report, which leaves planning out of the pace.
  std::chrono::steady_clock::time_point began_;
  std::optional<double> epochsAtFirst_;
};

}  // namespace trestle::cli
