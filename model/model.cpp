#include "model/model.h"

#include "engine/variable.h"
#include "model/checkpoint.h"
#include "model/lent_weights.h"
#include "model/runner.h"

namespace trestle {
namespace {

Variable& findWeight(Model& model, const std::string& name) {
  for (const Weight* weight : model.runner().network.weights()) {
    if (weight->variable->name == toLower(name)) return *weight->variable;
  }
  throw InputError("there is no weight '{}'; {}", name, suggest(name, model.weightNames()));
}

/// Whether the inputs still have the shapes that the network was built for.
bool isCurrent(const Network& network) {
  size_t field = 0;
  while (field < network.inputFields().size()) {
    const int layer = network.inputLayers()[field];
    const std::vector<Dims>& shapes = *network.layerAt(layer).inputShape;
    if (std::ranges::count(network.inputLayers(), layer) != std::ssize(shapes)) return false;
    for (const Dims& shape : shapes) {
      if (network.inputFields()[field++].shape != shape) return false;
    }
  }
  return true;
}

}  // namespace

Model::Model() : lentWeights_(std::make_shared<LentWeights>(*this)) {}
Model::~Model() = default;

std::unique_ptr<Model> createModel(const std::vector<std::string>& properties) {
  auto model = std::make_unique<Model>();
  model->setProperty(properties);
  return model;
}

std::string sectionName(DatasetMode mode) {
  constexpr std::array names{"train_set", "valid_set", "test_set"};
  return names[static_cast<size_t>(mode)];
}

int Model::addLayer(std::shared_ptr<Layer> layer) {
  if (!layer) throw InputError("addLayer was given no layer");
  if (runner_) throw InputError("a layer cannot be added once the model is compiled");
  layers_.push_back(std::move(layer));
  return 0;
}

std::shared_ptr<Layer> Model::findLayer(const std::string& name) const {
  const auto found = std::ranges::find(layers_, toLower(name), &Layer::getName);
  return found == layers_.end() || name.empty() ? nullptr : *found;
}

int Model::setOptimizer(std::shared_ptr<Optimizer> optimizer) {
  optimizer_ = std::move(optimizer);
  return 0;
}

int Model::setDataset(DatasetMode mode, std::shared_ptr<Dataset> dataset) {
  datasets_.at(static_cast<size_t>(mode)) = std::move(dataset);
  return 0;
}

int Model::compile(ExecutionMode /*mode*/) {
  if (runner_) {
    if (!isCurrent(runner_->network)) throw InputError("an input_shape has changed; call reinitialize()");
    return 0;
  }
  runner_ = std::make_unique<Runner>(layers_, *this);
  try {
    if (!awaitedWeights_.empty()) load(awaitedWeights_);
  } catch (...) {
    runner_.reset();  // Or the next call would run with untrained weights.
    throw;
  }
  for (const LayerGraph::Vertex& vertex : runner_->network.graph().vertices) {
    vertex.layer->weightStore_ = lentWeights_;
    for (PropertyBase* property : vertex.layer->properties()) {
      if (property != &vertex.layer->inputShape || !vertex.inputs.empty()) property->lock();
    }
  }
  for (PropertyBase* property : std::initializer_list<PropertyBase*>{
           &loss, &engine, &precision, &seed, &deterministic, &recompute, &threads, &clipGradByNorm,
           &inputLayers, &labelLayers, &tensorType, &lossScale, &lossScaleSteps, &shardOptimizer,
           &syncBatchNorm, &bucketMib, &quantizeWeights, &quantizeActivations, &quantizePer}) {
    property->lock();
  }
  return 0;
}

int Model::reinitialize() {
  if (!runner_ || isCurrent(runner_->network)) return compile();
  auto fresh = std::make_unique<Runner>(layers_, *this);
  const std::vector<const Weight*>& weights = runner_->network.weights();
  if (fresh->network.weights().size() != weights.size())
    throw InputError("the new input shapes need other weights");
  for (size_t i = 0; i < weights.size(); ++i) {
    Variable& variable = *fresh->network.weights()[i]->variable;
    const Array values = runner_->read(*weights[i]->variable);
    checkFits(variable, values.type(), "with the new input shapes");
    fresh->write(variable, values);
    if (const CodedWeight* codes = runner_->network.codesOf(*weights[i]))
      fresh->write(*fresh->network.weights()[i], *codes);
  }
  fresh->copyRanges(*runner_);
  fresh->profile = runner_->profile;
  runner_ = std::move(fresh);
  sequences_ = {};
  exchangeWeights();
  return 0;
}

Runner& Model::runner() {
  compile();
  return *runner_;
}

void Model::exchangeWeights() { lentWeights_->exchange(); }

History Model::train(const std::vector<std::string>& properties, const TrainCallbacks& callbacks) {
  TrainCallbacks own = callbacks;
  own.epoch = [&](const EpochStats& stats) {
    lastEpoch_ = stats;
    lastLoss_ = stats.train.loss;
    exchangeWeights();
    if (callbacks.epoch) callbacks.epoch(stats);
    exchangeWeights();
  };
  exchangeWeights();
  History history{runEpochs(properties, own)};
  exchangeWeights();
  return history;
}

std::vector<std::string> Model::weightNames() {
  std::vector<std::string> names;
  for (const Weight* weight : runner().network.weights()) names.push_back(weight->variable->name);
  return names;
}

Array Model::getWeight(const std::string& name) {
  exchangeWeights();
  return runner().read(findWeight(*this, name));
}

void Model::setWeight(const std::string& name, const Array& values) {
  Variable& weight = findWeight(*this, name);
  checkFits(weight, values.type(), "setWeight");
  exchangeWeights();
  runner_->write(weight, values);
  exchangeWeights();
}

}  // namespace trestle
