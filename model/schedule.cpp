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

class Plateau final : public HostScheduler {
  Property<double> rate_{this, "learning_rate", required, "The first rate.", kinds::number(0)};
  Property<double> decay_{this, "decay_rate", "0.1", "The factor at each drop.",
                          kinds::number(0, 1, kinds::Ends::neither)};
  Property<int64_t> patience_{
      this, "patience", "10",
      "Epochs in a row with no improvement that are let pass. One more drops the rate.", kinds::integer(0)};
  Property<double> threshold_{this, "threshold", "0.0001",
                              "An improvement lowers the best loss by more than this share of it.",
                              kinds::number(0, 1, kinds::Ends::low)};
  Property<double> low_{this, "min_learning_rate", "0", "The rate drops no further.", kinds::number(0)};

  State firstState() const override { return {{"best_loss", HUGE_VAL}, {"bad_epochs", 0}, {"drops", 0}}; }

  double rateAt(int64_t /*step*/, const State& state) const override {
    return std::max(*rate_ * std::pow(*decay_, state.at("drops")), *low_);
  }

  void observe(double loss, State& state) const override {
    double& best = state["best_loss"];
    double& badEpochs = state["bad_epochs"];
    if (loss < best * (1 - std::copysign(*threshold_, best))) {
      best = loss;
      badEpochs = 0;
    } else if (++badEpochs > static_cast<double>(*patience_)) {
      ++state["drops"];
      badEpochs = 0;
    }
  }

  void check(bool validates) const override {
    if (!validates) throw error("follows the validation loss, so it needs a [valid_set]");
    if (*low_ > *rate_) throw low_.error("it is above learning_rate");
  }
};

class Function final : public HostScheduler {
 public:
  std::function<double(int64_t)> function;

 private:
  double rateAt(int64_t step, const State& /*state*/) const override { return function ? function(step) : 0; }

  void check(bool /*validates*/) const override {
    if (function) return;
    throw error(
        "stands for a C++ function, which no file holds; pass it to createLearningRateScheduler again, "
        "or choose another type");
  }
};

const bool registered =
    schedulerTypes().add<Plateau>("plateau", "Drops the rate when the validation loss stops falling.") &&
    schedulerTypes().add<Function>(
        "function",
        "What a checkpoint says when a C++ function gave the rate. Only a program can train with it.") &&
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

std::unique_ptr<LearningRateScheduler> createLearningRateScheduler(std::function<double(int64_t step)> rate) {
  std::unique_ptr<LearningRateScheduler> scheduler = schedulerTypes().create("function");
  dynamic_cast<Function&>(*scheduler).function = std::move(rate);
  return scheduler;
}

}  // namespace trestle
