// The whole of one step, from raw batch to updated weights, as a program for the planner.
#pragma once

#include "model/batch.h"
#include "model/optimizer.h"
#include "model/scores.h"

namespace trestle {

/// What training keeps on the device besides the weights.
class TrainingState {
 public:
  explicit TrainingState(const Network& network) : training(network, 1), evaluation(network, Sums::count) {}

  /// An optimizer's state for one weight, named "layer:weight:slot". It starts as zeros.
  const std::shared_ptr<Variable>& slot(const Weight& weight, const std::string& name);
  const std::map<std::string, std::shared_ptr<Variable>>& slots() const { return slots_; }

  /// Apart, so that a callback can evaluate in the middle of an epoch.
  Sums training;
  Sums evaluation;

 private:
  std::map<std::string, std::shared_ptr<Variable>> slots_;
};

Program inferenceStep(Network& network, const BatchType& batch);
/// Adds the batch's loss and scores to the state's sums.
Program evaluationStep(Network& network, TrainingState& state, const BatchType& batch);
/// Forward, loss, backward, clipping, decay and update. Adds the batch's loss to the state's sum.
Program trainingStep(Network& network, TrainingState& state, const Optimizer& optimizer,
                     const BatchType& batch);
/// No inputs. Its one output is 0 if every weight is finite.
Program weightCheck(const Network& network);

}  // namespace trestle
