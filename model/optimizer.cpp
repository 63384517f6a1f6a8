#include "model/optimizer.h"

#include "engine/system.h"

namespace trestle {

Scalar Optimizer::rate(Scalar step, Scalar given) const {
  const bool decaying = decayRate.has() || decaySteps.has();
  if (scheduler_ && decaying)
    throw error("has decay_rate or decay_steps, but there is a scheduler too; keep one of the two");
  Scalar rate = scheduler_ ? scheduler_->rate(step) : *learningRate;
  if (decaying) rate = exponentialRate(*learningRate, *decayRate, *decaySteps, step);
  if (*warmupSteps > 0)
    rate = rate * minimum((step + 1).to(DType::f32) / static_cast<double>(*warmupSteps), 1);
  return rate * given;
}

double Optimizer::rateAt(int64_t step, double given) const {
  const ExprBuilder folding;
  return folding.constantOf(rate(Scalar(static_cast<double>(step)).to(DType::i64), given)).value_or(NAN);
}

Kind<std::vector<std::string>> Optimizer::patterns() {
  return kinds::listOf(Kind<std::string>{
      "a pattern", [](const Setting& setting) { return std::optional(toLower(setting.value)); }});
}

void Optimizer::addGroup(const std::string& name, std::shared_ptr<Optimizer> group) {
  if (!group) throw error("needs an optimizer for the group " + name);
  if (!group->weights.has()) group->weights.throwMissing();
  if (group->scheduler() != nullptr || group->decayRate.has() || group->decaySteps.has() ||
      *group->warmupSteps > 0 || !group->groups_.empty())
    throw group->error(
        "is a group, so it follows the schedule and warm-up of [optimizer], and can have none of its own");
  groups_.emplace_back(name, std::move(group));
}

const Optimizer& Optimizer::inChargeOf(const std::string& weight) const {
  const auto matches = [&](const std::string& pattern) { return os::matches(pattern, weight); };
  for (const auto& [name, group] : groups_) {
    if (std::ranges::any_of(*group->weights, matches)) return *group;
  }
  return *this;
}

void Optimizer::checkGroups(const std::vector<std::string>& trained) const {
  if (weights.has()) throw weights.error("only a group, such as [optimizer/name], chooses weights");
  for (const auto& entry : groups_) {
    const Optimizer& group = *entry.second;
    if (std::ranges::none_of(trained,
                             [&](const std::string& weight) { return &inChargeOf(weight) == &group; })) {
      throw group.weights.error(
          fmt::format("it matches no trained weight that is still free{}",
                      trained.empty() ? "" : "; they have names such as " + trained.back()));
    }
  }
}

double Optimizer::factorFor(const Optimizer& group) const {
  if (&group == this || (group.learningRate.given() == nullptr && group.getType() == getType())) return 1;
  const double given =
      hostScheduler() != nullptr ? hostScheduler()->rateAt(0, hostScheduler()->firstState()) : 1;
  const double first = rateAt(0, given) * static_cast<double>(std::max<int64_t>(*warmupSteps, 1));
  if (!(first > 0))
    throw group.error("follows the rate of [optimizer] in proportion, so that must not start at 0");
  return *group.learningRate / first;
}

Registry<Optimizer>& optimizerTypes() {
  static Registry<Optimizer> types("optimizer");
  return types;
}

std::unique_ptr<Optimizer> createOptimizer(const std::string& type,
                                           const std::vector<std::string>& properties) {
  std::unique_ptr<Optimizer> optimizer = optimizerTypes().create(type);
  optimizer->setProperty(properties);
  return optimizer;
}

}  // namespace trestle
