#include "model/datasets.h"

#include "model/runner.h"

namespace trestle {

bool hasSamples(const Model& model, DatasetMode mode) { return model.dataset(mode) != nullptr; }

std::unique_ptr<Samples> openSamples(Model& model, DatasetMode mode) {
  const Network& network = model.runner().network;
  if (network.heads().empty()) throw model.error("has no loss; set loss = cross or mse");
  if (!hasSamples(model, mode))
    throw InputError("the model has no [{}]; give it one, with a type and a path", sectionName(mode));
  std::vector<Field> fields = network.inputFields();
  for (const Field& label : network.labelFields()) fields.push_back(label);
  model.dataset(mode)->checkRequired();
  return model.dataset(mode)->open(fields, *model.seed + static_cast<uint64_t>(mode));
}

LoaderOptions loaderOptions(const Model& model, DatasetMode mode, bool training) {
  const Dataset& dataset = *model.dataset(mode);
  return {.batchSize = *model.batchSize,
          .shuffle = dataset.shuffle.valueOr(training),
          .seed = static_cast<uint64_t>(*model.seed),
          .prefetch = *dataset.bufferSize};
}

}  // namespace trestle
