// A compiled model: its network, its state on the devices, and a cache of plans.
#pragma once

#include <list>

#include "data/loader.h"
#include "data/profile.h"
#include "engine/plan.h"
#include "model/step.h"
#include "tensor/array.h"

namespace trestle {

/// The best validation result so far.
struct Best {
  double accuracy = -1;
  double loss = HUGE_VAL;
  int64_t epoch = 0;
};

class Runner {
 public:
  Runner(const std::vector<std::shared_ptr<Layer>>& layers, const ModelSettings& settings);

  /// Each is valid until the next is asked for.
  Plan& inferencePlan(const BatchType& batch);
  /// The same, even for a model that is not calibrated, whose outputs then mean nothing.
  Plan& timingPlan(const BatchType& batch);
  Plan& evaluationPlan(const BatchType& batch);
  Plan& trainingPlan(const BatchType& batch, const Optimizer& optimizer, const StepKind& kind = {});

  bool weightsAreFinite();
  /// Whether every activation that is rounded has a range. Plans for inference need that.
  bool isCalibrated();
  void checkCalibrated();
  /// Those that have the same name there.
  void copyRanges(Runner& from);
  /// Throws if a step since the last call has met bad data, such as an id that is out of range.
  void checkData();
  /// These wait for the device.
  Array read(Variable& variable);
  double readNumber(Variable& variable);
  int64_t stepsTaken();
  void write(Variable& variable, const Array& values);
  /// The weight is held as those codes if it can be, and otherwise gets their values.
  void write(const Weight& weight, const CodedWeight& codes);
  void clear(Variable& variable);
  /// Back to epoch 0, step 0 and no optimizer state. The weights stay.
  void restart();

  Network network;
  TrainingState state;
  /// Declared after the variables' owners and before the plans, which wait for it as they are destroyed.
  Runtime runtime;
  /// Epochs finished, and samples done of the next.
  int64_t epoch = 0;
  int64_t position = 0;
  Best best;
  DataProfile profile;
  /// Whether the loaded file had trained, but with no state for the model's optimizer.
  bool lacksOptimizerState = false;

 private:
  Plan& plan(std::string key, const BatchType& batch, const std::function<Program()>& build);

  /// The sum of the ranges' versions when they were last found to be measured.
  uint64_t calibratedStamp_ = 0;
  /// The most recently used comes first.
  std::list<std::pair<std::string, std::unique_ptr<Plan>>> plans_;
};

/// All that a run needs besides its weights and step count to go on exactly. Checkpoints keep them by name.
std::vector<Variable*> trainingVariables(Model& model);
/// Those of them that are the optimizer's slots, and those that hold a HostScheduler's state, by its names.
std::vector<Variable*> optimizerVariables(Model& model);
std::map<std::string, Variable*> scheduleVariables(Model& model);

}  // namespace trestle
