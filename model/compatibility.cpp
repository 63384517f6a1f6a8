// nntrainer's calls on a Model, in terms of the others.
#include <cmath>

#include "model/datasets.h"
#include "model/runner.h"

namespace trestle {
namespace {

TensorDim dimensionOf(const Model& model, const Dims& sample) {
  return TensorDim::of(batched(*model.batchSize, sample));
}

}  // namespace

int Model::getLayer(const char* name, std::shared_ptr<Layer>* layer) const {
  if (name == nullptr || layer == nullptr) throw InputError("getLayer was given a null pointer");
  if (std::shared_ptr<Layer> found = findLayer(name)) {
    *layer = std::move(found);
    return 0;
  }
  Strings names;
  for (const auto& known : layers_) names.push_back(known->getName());
  std::erase(names, "");
  throw InputError("there is no layer '{}'; {}", name, suggest(toLower(name), names));
}

void Model::forEachLayer(const std::function<void(Layer&, NoLayerContext&, void*)>& visit, void* data) {
  NoLayerContext context;
  const std::vector<int> order = runner().network.graph().order;
  for (const int number : order) visit(*layers_[number], context, data);
}

std::vector<TensorDim> Model::getInputDimension() {
  std::vector<TensorDim> shapes;
  for (const Field& field : runner().network.inputFields()) shapes.push_back(dimensionOf(*this, field.shape));
  return shapes;
}

std::vector<TensorDim> Model::getOutputDimension() {
  const Network& network = runner().network;
  std::vector<TensorDim> shapes;
  for (const Field& field : network.labelFields()) shapes.push_back(dimensionOf(*this, field.shape));
  if (!shapes.empty()) return shapes;
  for (const Dims& shape : network.resultShapes()) shapes.push_back(dimensionOf(*this, shape));
  return shapes;
}

void Model::resetInputDimension(const std::vector<TensorDim>& shapes) {
  const std::vector<int> fed = runner().network.inputLayers();
  if (shapes.size() != fed.size())
    throw InputError("the model has {} inputs, and resetInputDimension was given {}", fed.size(),
                     shapes.size());
  std::map<int, Strings> texts;
  for (size_t i = 0; i < fed.size(); ++i) texts[fed[i]].push_back(toColonString(shapes[i].dims()));
  std::map<int, Setting> before;
  try {
    for (const auto& [number, text] : texts) {
      Property<std::vector<Dims>>& key = layers_[number]->inputShape;
      before.emplace(number, *key.given());
      key.set({key.key, join(text)});
    }
    reinitialize();
  } catch (const InputError&) {
    for (const auto& [number, setting] : before) layers_[number]->set(setting);
    throw;
  }
}

int Model::trainUntil(const std::vector<std::string>& properties, const std::function<bool()>& stop,
                      const std::function<void()>& epoch) {
  // A run asks `stop` only after a step. One that the epoch's callback has decided on must not wait for that,
  // and by then the epoch is saved.
  struct Stopped : std::exception {};
  const auto afterEpoch = [&](const EpochStats& /*stats*/) {
    epoch();
    if (stop()) throw Stopped();
  };
  try {
    return train(properties, {.epoch = afterEpoch, .stop = stop});
  } catch (const Stopped&) {
    return 0;
  }
}

void Model::exports(ExportMethods /*method*/, const std::string& path) {
  throw InputError("{}: Trestle does not export to tflite or flatbuffers; save a .safetensors or .bin file",
                   path);
}

unsigned int Model::getCurrentEpoch() const { return runner_ ? runner_->epoch : 0; }

PercentStats Model::getTestStats() {
  return hasSamples(*this, DatasetMode::test) ? inPercent(evaluate(DatasetMode::test)) : PercentStats{};
}

PercentStats Model::inPercent(const RunStats& stats) const {
  const double accuracy = stats.accuracy.value_or(0);
  return {.accuracy = static_cast<float>(100 * accuracy),
          .loss = static_cast<float>(stats.loss),
          .num_iterations = static_cast<int>(divideUp(stats.samples, *batchSize)),
          .max_epoch = static_cast<int>(*epochs),
          .epoch_idx = static_cast<int>(lastEpoch_.epoch),
          .num_correct_predictions =
              static_cast<unsigned int>(std::llround(accuracy * static_cast<double>(stats.samples)))};
}

}  // namespace trestle
