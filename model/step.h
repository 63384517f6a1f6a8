// The whole of one step, from raw batch to updated weights, as a program for the planner.
#pragma once

#include "model/network.h"
#include "model/optimizer.h"

namespace trestle {

/// What training keeps on the device besides the weights.
class TrainingState {
 public:
  explicit TrainingState(const Network& network);

  /// An optimizer's state for one weight, named "layer:weight:slot". It starts as zeros.
  const std::shared_ptr<Variable>& slot(const Weight& weight, const std::string& name);
  const std::map<std::string, std::shared_ptr<Variable>>& slots() const { return slots_; }

  /// f32 sums over samples, which steps add to until the host takes them.
  std::shared_ptr<Variable> loss;
  std::shared_ptr<Variable> correct;

 private:
  std::map<std::string, std::shared_ptr<Variable>> slots_;
};

/// How a batch arrives: a column for each input, then for each label.
struct BatchType {
  int64_t size = 0;
  std::vector<Column> columns;
};

Program inferenceStep(Network& network, const BatchType& batch);
/// Adds the batch's loss, and its right answers if the model has an accuracy, to the state's sums.
Program evaluationStep(Network& network, TrainingState& state, const BatchType& batch);
/// Forward, loss, backward, clipping, decay and update. Adds the batch's loss to the state's sum.
Program trainingStep(Network& network, TrainingState& state, const Optimizer& optimizer,
                     const BatchType& batch);
/// No inputs. Its one output is 0 if every weight is finite.
Program weightCheck(const Network& network);

/// False for a single output that is not a probability, which has no right or wrong answer.
bool hasAccuracy(const Network& network);

}  // namespace trestle
