// Turns batches into training steps: it picks each batch's plan, and supplies what the host decides.
#pragma once

#include "model/runner.h"

namespace trestle {

/// For one pass over the data. Only its constructor and the functions that say so wait for the device.
/// Under a launcher every rank has one, and gives it its share of each batch.
class Stepper {
 public:
  /// `records` keeps each step's figures for takeHistory().
  Stepper(Model& model, std::vector<Column> columns, bool records = false, const OwnLoss* loss = nullptr);

  /// Queues a batch. Returns whether that ends a step, which the last batch always does.
  bool run(const Batch& batch);
  /// The plan for a batch that ends a step, or for one that only adds to it. All but its batch is fed.
  Plan& planFor(int64_t batchSize, bool updates);
  /// Call it after anything else has used the model, which may have dropped plans.
  void forgetPlans() { plans_ = {}; }

  /// Whether the next whole batch would only measure for fp8.
  bool measures() const { return toMeasure_ > 0; }
  /// Steps finished, across epochs.
  int64_t step() const { return step_; }
  /// The learning rate of the last of them.
  double rate() const;
  /// Waits. The steps since the last call, which must be at most TrainingState::historyRows.
  std::vector<StepStats> takeHistory();

 private:
  struct Cached {
    Plan* plan = nullptr;
    int64_t batchSize = 0;
    StepKind kind;
    std::optional<float> rate;
  };

  Runner& runner_;
  const Optimizer& optimizer_;
  std::vector<Column> columns_;
  bool records_;
  const OwnLoss* loss_;
  int64_t batchesPerStep_;
  HostScheduler::State scheduleState_;
  float hostRate_ = 1;
  /// The size of the batches that run in fp8, or 0. A short one is rare, and its units would be stale; and
  /// a caller's own loss may change its scale from one batch to the next.
  int64_t fp8Size_;
  int64_t toMeasure_ = 0;
  /// By whether they update.
  std::array<Cached, 2> plans_;
  int64_t batches_ = 0;
  int64_t step_;
  int64_t taken_;
};

/// Tells a schedule that depends on results how an epoch went.
void tellSchedule(Model& model, double validationLoss);

}  // namespace trestle
