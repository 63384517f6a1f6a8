#pragma once

#include "graph/lists.h"
#include "test/support/models.h"

namespace trestle::test {

/// Gives every weight values that are not small, so that each part of a model matters.
inline std::unique_ptr<Model> randomized(std::unique_ptr<Model> model) {
  for (unsigned seed = 0; const std::string& name : model->weightNames()) {
    Array values = randomFloats(model->getWeight(name).shape(), ++seed);
    for (float& value : values.values<float>()) value = name.ends_with("gamma") ? 1 + (value / 2) : value / 2;
    model->setWeight(name, values);
  }
  return model;
}

/// One of the two models in Applications/Transformer, cut down to bytes and a width of 16.
inline std::unique_ptr<Model> smallModel(const std::string& name,
                                         const std::vector<std::string>& changes = {}) {
  auto model = createModel();
  model->loadFromConfig(
      sourceDir() / "Applications/Transformer" / (name + ".ini"),
      joined<std::string>({"block.repeat=2", "tokens.input_shape=40", "tokens.in_dim=259",
                           "tokens.out_dim=16", "head.unit=259", "block/attention.num_heads=4"},
                          changes));
  return randomized(std::move(model));
}

}  // namespace trestle::test
