#pragma once

#include "graph/scalar.h"
#include "layers/property.h"

namespace trestle {

/// A learning rate as a formula of the step. It is computed on the device, so a replayed step stays valid.
class LearningRateScheduler : public Configurable {
 public:
  /// `step` is an i64 that counts batches from 0, across epochs.
  virtual Scalar rate(Scalar step) const = 0;
};

Registry<LearningRateScheduler>& schedulerTypes();
std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(
    const std::string& type, const std::vector<std::string>& properties = {});

/// rate * decay ^ (step / steps), with real division.
Scalar exponentialRate(double rate, double decay, int64_t steps, Scalar step);

}  // namespace trestle
