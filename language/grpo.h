// Reinforcement learning by group relative policy optimisation.
#pragma once

#include "language/generator.h"

namespace trestle {

/// A round samples as many answers as the model has samples in a step: `batch_size` times
/// `accumulate_batches`.
struct GrpoSettings {
  int64_t rounds = 100;
  /// Answers to each prompt. It must divide those of a round.
  int64_t groupSize = 8;
  /// Of an answer.
  int64_t maxTokens = 256;
  /// For sampling, and for every probability in the loss.
  double temperature = 1;
  /// Steps of the optimizer on each round's answers.
  int64_t passes = 1;
  /// In later passes a token gains nothing once its probability has changed by more than this share.
  double clip = 0.2;
  /// Weighs the KL divergence from `reference`: a second model with the same input and output, which is not
  /// trained.
  double klPenalty = 0;
  Model* reference = nullptr;
};

struct GrpoStats {
  int64_t round = 0;  ///< From 1.
  /// Means over its answers.
  double reward = 0;
  double tokens = 0;
  /// Of its last pass.
  double loss = 0;
  double gradientNorm = 0;
  double seconds = 0;
};

struct GrpoCallbacks {
  std::function<void(const GrpoStats&)> round;
  /// Asked after each round. If it says yes, the run is saved where it stands and returns.
  std::function<bool()> stop;
};

/// How good an answer to prompt number `prompt` is. Only the differences within a group count.
using Reward = std::function<double(size_t prompt, const Completion& answer)>;

/// Trains the model with its own optimizer, and follows its `seed`, `save_path`, `save_steps` and
/// `continue_train`. Throws Error if the loss or a weight stops being finite; the last checkpoint is then
/// still good.
std::vector<GrpoStats> trainGrpo(const LanguageModel& language, const std::vector<Tokens>& prompts,
                                 const Reward& reward, const GrpoSettings& settings = {},
                                 const GrpoCallbacks& callbacks = {});

}  // namespace trestle
