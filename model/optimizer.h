#pragma once

#include "graph/tensor.h"
#include "model/schedule.h"

namespace trestle {

/// An update rule in ops. The planner fuses the updates of all weights into one pass.
class Optimizer : public Configurable {
 public:
  struct Step {
    Tensor weight;
    Tensor gradient;
    /// As slots() names them.
    Tensors slots;
    /// f32 and i64, with no axes. The count is of the updates before this one.
    Tensor rate;
    Tensor count;
  };

  explicit Optimizer(const char* defaultRate)
      : learningRate{this, "learning_rate", defaultRate, "The rate, unless there is a scheduler.",
                     kinds::number(0)} {}

  /// The state that it keeps for each weight, shaped like the weight and starting at 0.
  virtual std::vector<std::string> slots() const { return {}; }
  /// The new weight, then the new value of each slot.
  virtual Tensors update(const Step& step) const = 0;
  /// Whether it decays weights itself, in place of the layers' weight_decay and bias_decay.
  virtual bool decays() const { return false; }

  /// Returns 0, as in nntrainer.
  int setLearningRateScheduler(std::shared_ptr<LearningRateScheduler> scheduler) {
    scheduler_ = std::move(scheduler);
    return 0;
  }
  const LearningRateScheduler* scheduler() const { return scheduler_.get(); }
  /// The same scheduler if the host works out its rate, and otherwise null.
  const HostScheduler* hostScheduler() const { return dynamic_cast<const HostScheduler*>(scheduler()); }
  /// Has another optimizer update the weights that its `weights` key matches, unless an earlier group does.
  void addGroup(const std::string& name, std::shared_ptr<Optimizer> group);
  const std::vector<std::pair<std::string, std::shared_ptr<Optimizer>>>& groups() const { return groups_; }
  /// The group that updates the weight "layer:weight", or else this one.
  const Optimizer& inChargeOf(const std::string& weight) const;
  /// Throws if a group is in charge of none of them.
  void checkGroups(const std::vector<std::string>& trained) const;
  /// What the rate is multiplied by for a group, so that it starts at its own and follows this one's
  /// schedule.
  double factorFor(const Optimizer& group) const;

  /// The rate at an i64 step, warm-up included. `given` is the host scheduler's rate, and 1 without one.
  Scalar rate(Scalar step, Scalar given) const;
  /// The same, worked out on the host.
  double rateAt(int64_t step, double given) const;

  Property<double> learningRate;
  Property<double> decayRate{this, "decay_rate", unset, "With decay_steps, selects the exponential schedule.",
                             kinds::number(0, kinds::unbounded, kinds::Ends::high)};
  Property<int64_t> decaySteps{this, "decay_steps", unset, "Steps per factor of decay_rate.",
                               kinds::integer(1)};

  Property<int64_t> warmupSteps{
      this, "warmup_steps", "0",
      "The rate rises in a straight line over this many steps, whatever the schedule.", kinds::integer(0)};

  Property<std::vector<std::string>> weights{this, "weights", unset,
                                             "In a group such as [optimizer/name]: the weights that it "
                                             "updates, as layer:weight, where * stands for any text.",
                                             patterns()};

 private:
  static Kind<std::vector<std::string>> patterns();

  std::shared_ptr<LearningRateScheduler> scheduler_;
  std::vector<std::pair<std::string, std::shared_ptr<Optimizer>>> groups_;
};

Registry<Optimizer>& optimizerTypes();
std::unique_ptr<Optimizer> createOptimizer(const std::string& type,
                                           const std::vector<std::string>& properties = {});

}  // namespace trestle
