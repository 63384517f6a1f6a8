// Dynamic loss scaling, which keeps fp16 gradients in range. The device decides everything, within the step.
#pragma once

#include "model/training_state.h"

namespace trestle {

class LossScale {
 public:
  /// A gradient that is not finite even at this scale has not merely overflowed.
  static constexpr double lowest = 0x1p-14;

  /// Nothing unless the precision needs it.
  static std::optional<LossScale> of(const ModelSettings& settings, TrainingState& state);

  Tensor unscaled(const Tensor& gradient) const;
  /// Of the steps so far, those that were not skipped.
  Tensor updatesAmong(const Tensor& steps) const;
  /// Has the program halve the scale unless `good` is set, and double it after a run of good steps.
  void adapt(Program& program, const Tensor& good) const;

  /// All f32. The good steps are those since the scale last changed.
  std::shared_ptr<Variable> scale;
  std::shared_ptr<Variable> goodSteps;
  std::shared_ptr<Variable> skippedSteps;
  int64_t stepsToDouble = 0;
};

}  // namespace trestle
