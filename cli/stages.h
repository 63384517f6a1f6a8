// What `prune` and `quantize` share: a model's size, speed and score at each stage, and fine-tuning.
#pragma once

#include "cli/models.h"

namespace trestle::cli {

struct Stage {
  std::string name;
  int64_t parameters = 0;
  int64_t nonzero = 0;
  int64_t bytes = 0;
  double seconds = 0;
  std::optional<RunStats> score;
  /// Without a score: how far its outputs are from the first stage's, as a share of their size.
  std::optional<double> distance;
};

Stage measure(const std::string& name, Model& model, const Options& options);
/// Throws unless OUT is a new checkpoint.
void checkResult(const std::string& command, const Options& options);
/// Throws if there are epochs to train and no samples.
void checkEpochs(const Model& model, int64_t epochs);
void fineTune(Model& model, int64_t epochs);
/// Saves the last stage's model as OUT, and prints them all.
void finish(Model& model, const std::vector<Stage>& stages, const Options& options);

}  // namespace trestle::cli
