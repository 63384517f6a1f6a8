// Optimizers in a hand-written loop.
#pragma once

#include "layers/module.h"
#include "model/optimizer.h"

namespace trestle {

/// An optimizer with its state. Copies share that. One thread uses it at a time.
class Descent {
 public:
  Descent(const std::string& type, const std::vector<std::string>& properties = {})
      : Descent(createOptimizer(type, properties)) {}
  explicit Descent(std::shared_ptr<Optimizer> optimizer);

  /// Updates those that have a `grad`, all in one pass, and clears it. They are on one engine, and are
  /// leaves or frozen. For f16 and bf16 it keeps f32 copies, so that small updates add up.
  void step(const Parameters& parameters) const;
  /// Multiplies the optimizer's rate from now on, in compiled steps too: for a schedule of your own.
  void setRateFactor(double factor) const;
  /// The count of steps, the factor, and what it keeps for each parameter. Use `assign` to load them.
  Tensors state(const Parameters& parameters) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace trestle
