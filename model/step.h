// The whole of one step, from raw batch to updated weights, as a program for the planner.
#pragma once

#include "model/batch.h"
#include "model/optimizer.h"
#include "model/training_state.h"

namespace trestle {

/// A loss in place of the heads'. It may add inputs to the program, which come after the model's.
struct OwnLoss {
  struct Mean {
    Tensor loss;
    /// How many rows it is the mean of.
    Tensor rows;
  };

  /// Differs between losses that need different plans.
  std::string key;
  std::function<Mean(Program&, const Trace&)> write;
};

/// The part that a batch plays in a training step.
struct StepKind {
  /// Whether the step has several batches, and if so whether this is its last.
  bool accumulates = false;
  bool updates = true;
  /// Whether the step writes a row of the state's history.
  bool records = false;
  const OwnLoss* loss = nullptr;
  /// See model/fp8.h. A batch that is measuring keeps its products in bf16.
  enum class Fp8 : uint8_t { off, measuring, on } fp8 = Fp8::off;

  bool operator==(const StepKind&) const = default;
};

Program inferenceStep(Network& network, const BatchType& batch);
/// Adds the batch's loss and scores to the state's sums.
Program evaluationStep(Network& network, TrainingState& state, const BatchType& batch);
/// Forward, loss, backward, clipping, decay and update. Adds the batch's loss to the state's sum.
/// If it updates under a HostScheduler, its last input is that scheduler's rate.
Program trainingStep(Network& network, TrainingState& state, const Optimizer& optimizer,
                     const BatchType& batch, const StepKind& kind);
/// No inputs. Its one output is 0 if every weight is finite.
Program weightCheck(const Network& network);

}  // namespace trestle
