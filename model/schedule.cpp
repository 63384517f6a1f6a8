#include "model/schedule.h"

#include <algorithm>
#include <numbers>

namespace trestle {
namespace {

class Constant final : public LearningRateScheduler {
  Property<double> rate_{this, "learning_rate", required, "The rate.", kinds::number(0)};

  Scalar rate(Scalar /*step*/) const override { return *rate_; }
};

class Exponential final : public LearningRateScheduler {
  Property<double> rate_{this, "learning_rate", required, "The rate at step 0.", kinds::number(0)};
  Property<double> decay_{this, "decay_rate", required, "The factor per decay_steps.",
                          kinds::number(0, kinds::unbounded, kinds::Ends::high)};
  Property<int64_t> steps_{this, "decay_steps", required, "Steps per factor.", kinds::integer(1)};

  Scalar rate(Scalar step) const override { return exponentialRate(*rate_, *decay_, *steps_, step); }
};

class Stepwise final : public LearningRateScheduler {
  Property<std::vector<double>> rates_{this, "learning_rate", required,
                                       "One more rate than there are iterations.",
                                       kinds::listOf(kinds::number(0))};
  Property<std::vector<int64_t>> ends_{this, "iteration", required,
                                       "The last step at which each rate applies.",
                                       kinds::listOf(kinds::integer(0))};

  Scalar rate(Scalar step) const override {
    if (rates_->size() != ends_->size() + 1)
      throw rates_.error(
          fmt::format("expected {} rates, one more than there are iterations", ends_->size() + 1));
    if (std::ranges::adjacent_find(*ends_, std::greater_equal()) != ends_->end())
      throw ends_.error("each must be larger than the one before");
    Scalar rate = Scalar(rates_->back()).to(DType::f32);
    for (size_t i = ends_->size(); i-- > 0;)
      rate = select(step <= static_cast<double>((*ends_)[i]), (*rates_)[i], rate);
    return rate;
  }
};

class Descent : public LearningRateScheduler {
  Property<double> high_{this, "max_learning_rate", required, "The rate at step 0.", kinds::number(0)};
  Property<double> low_{this, "min_learning_rate", required, "The rate it falls to.", kinds::number(0)};
  Property<int64_t> steps_{this, "decay_steps", required, "The steps that takes.", kinds::integer(1)};

  /// From 1 down to 0.
  virtual Scalar height(Scalar step, double steps) const = 0;

  Scalar rate(Scalar step) const override {
    if (*low_ > *high_) throw low_.error("it is above max_learning_rate");
    return *low_ + (*high_ - *low_) * height(step, static_cast<double>(*steps_));
  }
};

class Cosine final : public Descent {
  Scalar height(Scalar step, double steps) const override {
    return (1 + cos((step % steps).to(DType::f32) * (std::numbers::pi / steps))) / 2;
  }
};

class Linear final : public Descent {
  Scalar height(Scalar step, double steps) const override {
    return maximum(steps - step, 0).to(DType::f32) / steps;
  }
};

const bool registered =
    schedulerTypes().add<Constant>("constant", "One rate throughout.") &&
    schedulerTypes().add<Exponential>("exponential",
                                      "learning_rate times decay_rate to the power step / decay_steps.") &&
    schedulerTypes().add<Stepwise>("step", "A rate for each range of steps.") &&
    schedulerTypes().add<Cosine>(
        "cosine", "Half a cosine from the maximum to the minimum. It restarts every decay_steps.") &&
    schedulerTypes().add<Linear>("linear",
                                 "A straight line from the maximum to the minimum, where it stays.");

}  // namespace

Scalar exponentialRate(double rate, double decay, int64_t steps, Scalar step) {
  return rate * exp(step.to(DType::f32) * (std::log(decay) / static_cast<double>(steps)));
}

Registry<LearningRateScheduler>& schedulerTypes() {
  static Registry<LearningRateScheduler> types("scheduler");
  return types;
}

std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(
    const std::string& type, const std::vector<std::string>& properties) {
  std::unique_ptr<LearningRateScheduler> scheduler = schedulerTypes().create(type);
  scheduler->setProperty(properties);
  return scheduler;
}

}  // namespace trestle
