#pragma once

#include "graph/scalar.h"
#include "layers/property.h"

namespace trestle {

/// A learning rate as a formula of the step. It is computed on the device, so a replayed step stays valid.
class LearningRateScheduler : public Configurable {
 public:
  /// `step` is an i64 that counts steps from 0, across epochs.
  virtual Scalar rate(Scalar step) const = 0;
};

/// A rate that ordinary code works out. It reaches the step as an input, so a change needs no new plan.
class HostScheduler : public LearningRateScheduler {
 public:
  /// What it remembers from epoch to epoch. The model holds this, and checkpoints keep it.
  using State = std::map<std::string, double>;

  /// Asked just before each step.
  virtual double rateAt(int64_t step, const State& state) const = 0;
  virtual State firstState() const { return {}; }
  /// After each epoch that has been validated.
  virtual void observe(double /*validationLoss*/, State& /*state*/) const {}
  /// Throws InputError if it cannot serve the run that is about to start.
  virtual void check(bool /*validates*/) const {}

  /// The host's rate multiplies this.
  Scalar rate(Scalar /*step*/) const final { return 1; }
};

Registry<LearningRateScheduler>& schedulerTypes();
std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(
    const std::string& type, const std::vector<std::string>& properties = {});
/// `rate` is called on the training thread, once before each step. Steps count from 0, across epochs.
std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(std::function<double(int64_t step)> rate);

/// rate * decay ^ (step / steps), with real division.
Scalar exponentialRate(double rate, double decay, int64_t steps, Scalar step);

}  // namespace trestle
