#include "model/lent_weights.h"

#include <cstring>

#include "engine/variable.h"
#include "model/runner.h"

namespace trestle {

std::vector<WeightStore::Entry> LentWeights::list(const Layer& layer) {
  const Network& network = model_.runner().network;
  const int owner = network.ownerOfWeights(network.graph().find(layer.getName(), layer.name));
  std::vector<Entry> entries;
  for (const Weight* weight : network.weights()) {
    if (weight->layer == owner) entries.push_back({weight->variable->name, weight->spec.shape});
  }
  return entries;
}

float* LentWeights::lend(const std::string& name) {
  if (!mirrors_.contains(name)) {
    Array values = model_.getWeight(name);
    mirrors_.emplace(name, Mirror{values.toVector(), std::move(values)});
  }
  exchange();
  return mirrors_.at(name).lent.data();
}

void LentWeights::write(const Entry& weight, const float* values) {
  model_.setWeight(weight.name, Array(weight.shape, std::vector(values, values + weight.shape.count())));
}

void LentWeights::exchange() {
  if (mirrors_.empty()) return;
  Runner& runner = model_.runner();
  for (const Weight* weight : runner.network.weights()) {
    Variable& variable = *weight->variable;
    const auto found = mirrors_.find(variable.name);
    if (found == mirrors_.end()) continue;
    auto& [lent, agreed, version] = found->second;
    // By their bytes, so that a NaN equals itself.
    if (std::memcmp(agreed.bytes().data(), lent.data(), agreed.bytes().size()) != 0) {
      std::ranges::copy(lent, agreed.values<float>().begin());
      runner.write(variable, agreed);
    } else if (version != variable.version) {
      agreed = runner.read(variable);
      std::ranges::copy(agreed.values<float>(), lent.begin());
    }
    version = variable.version;
  }
}

}  // namespace trestle
