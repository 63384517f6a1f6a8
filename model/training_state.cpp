#include "model/training_state.h"

#include "engine/variable.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

Array scalar(double value) { return {{}, std::vector{value}}; }

}  // namespace

TrainingState::TrainingState(const Network& network)
    : training(network, 1), evaluation(network, Sums::count), home_(network.home()) {
  const SiteScope scope(home_);
  groupSamples = std::make_shared<Variable>("the samples of a step", TensorType{DType::i64, {}});
  groupLoss = std::make_shared<Variable>("the loss of a step", TensorType{DType::f32, {}});
  groupRows = std::make_shared<Variable>("the rows of a step", TensorType{DType::f32, {}});
  history =
      std::make_shared<Variable>("the last steps", TensorType{DType::f32, {historyRows, historyColumns}});
}

const std::shared_ptr<Variable>& TrainingState::slot(const Weight& weight, const std::string& name) {
  const std::string fullName = weight.variable->name + ":" + name;
  std::shared_ptr<Variable>& slot = entries_[fullName].variable;
  const SiteScope scope(weight.variable->site);
  if (!slot) slot = std::make_shared<Variable>(fullName, weight.variable->type);
  return slot;
}

const std::shared_ptr<Variable>& TrainingState::shard(const Weight& weight, const std::string& name,
                                                      int64_t length) {
  const std::string fullName = fmt::format("a shard of {}:{}", weight.variable->name, name);
  std::shared_ptr<Variable>& shard = entries_[fullName].variable;
  if (shard) return shard;
  const SiteScope scope(weight.variable->site);
  shard = std::make_shared<Variable>(fullName, TensorType{weight.variable->type.dtype, {length}});
  shards_.push_back({&weight, name, shard});
  return shard;
}

void TrainingState::dropSlot(const Weight& weight, const std::string& name) {
  entries_.erase(weight.variable->name + ":" + name);
}

const std::shared_ptr<Variable>& TrainingState::number(const std::string& owner, const std::string& name,
                                                       DType dtype, double first) {
  const std::string fullName = fmt::format("run:{}:{}", owner, name);
  Entry& entry = entries_[fullName];
  const SiteScope scope(home_);
  const auto initialize = [=](std::byte* to) { std::ranges::copy(scalar(first).to(dtype).bytes(), to); };
  if (!entry.variable)
    entry = {std::make_shared<Variable>(fullName, TensorType{dtype, {}}, initialize), first};
  return entry.variable;
}

std::vector<Variable*> TrainingState::numbersOf(const std::string& owner) const {
  std::vector<Variable*> numbers;
  for (const auto& [name, entry] : entries_) {
    if (name.starts_with("run:" + owner + ":")) numbers.push_back(entry.variable.get());
  }
  return numbers;
}

void TrainingState::restart(Runtime& runtime) {
  for (const auto& [name, entry] : entries_) {
    Variable& variable = *entry.variable;
    entry.first == 0 ? variable.clear(runtime.stream(variable.context))
                     : write(runtime, variable, scalar(entry.first));
  }
}

}  // namespace trestle
