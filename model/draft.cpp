#include "model/draft.h"

#include "engine/variable.h"
#include "model/runner.h"

namespace trestle {

Draft::Draft(Model& model) : model_(model), sections_(model.description()) {
  for (const auto& layer : model.layers()) layer->checkRegistered();
  std::erase_if(settings().settings, [](const Setting& setting) {
    return setting.key.starts_with("save_") || setting.key == "continue_train";
  });
  model.exchangeWeights();
  for (const Weight* weight : model.runner().network.weights()) {
    const Array& own = values[weight] = model.runner().read(*weight->variable);
    if (!std::ranges::all_of(own.values<float>(), [](float value) { return std::isfinite(value); }))
      throw InputError("the model has weights that are not finite, in {}", weight->variable->name);
  }
}

std::unique_ptr<Model> Draft::build() {
  std::unique_ptr<Model> made = createModel();
  made->apply(sections_);
  for (const DatasetMode mode : {DatasetMode::train, DatasetMode::valid, DatasetMode::test})
    made->setDataset(mode, model_.dataset(mode));
  Runner& runner = made->runner();
  for (size_t i = 0; const Weight* weight : model_.runner().network.weights()) {
    if (codes.contains(weight)) {
      runner.write(*runner.network.weights()[i], codes.at(weight));
    } else {
      made->setWeight(weight->variable->name, values.at(weight));
    }
    ++i;
  }
  runner.copyRanges(model_.runner());
  runner.profile = model_.runner().profile;
  return made;
}

}  // namespace trestle
