#include "model/model.h"

#include "engine/variable.h"
#include "model/checkpoint.h"
#include "model/runner.h"

namespace trestle {
namespace {

Variable& findWeight(Model& model, const std::string& name) {
  for (const Weight* weight : model.runner().network.weights()) {
    if (weight->variable->name == toLower(name)) return *weight->variable;
  }
  throw InputError("there is no weight '{}'; {}", name, suggest(name, model.weightNames()));
}

}  // namespace

Model::Model() = default;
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

void Model::addLayer(std::shared_ptr<Layer> layer) {
  if (!layer) throw InputError("addLayer was given no layer");
  if (runner_) throw InputError("a layer cannot be added once the model is compiled");
  layers_.push_back(std::move(layer));
}

void Model::setOptimizer(std::shared_ptr<Optimizer> optimizer) { optimizer_ = std::move(optimizer); }

void Model::setDataset(DatasetMode mode, std::shared_ptr<Dataset> dataset) {
  datasets_[static_cast<size_t>(mode)] = std::move(dataset);
}

void Model::compile() {
  if (runner_) return;
  runner_ = std::make_unique<Runner>(layers_, *this);
  for (const auto& layer : layers_) {
    for (PropertyBase* property : layer->properties()) property->lock();
  }
  for (PropertyBase* property : std::initializer_list<PropertyBase*>{
           &loss, &engine, &precision, &seed, &deterministic, &threads, &clipGradByNorm, &inputLayers,
           &labelLayers, &tensorType, &lossScale, &lossScaleSteps}) {
    property->lock();
  }
}

Runner& Model::runner() {
  compile();
  return *runner_;
}

void Model::save(const std::filesystem::path& path) { saveCheckpoint(*this, path); }

void Model::load(const std::filesystem::path& path) {
  loadCheckpoint(*this, path);
  ownFiles_ = {path};
}

std::vector<std::string> Model::weightNames() {
  std::vector<std::string> names;
  for (const Weight* weight : runner().network.weights()) names.push_back(weight->variable->name);
  return names;
}

Array Model::getWeight(const std::string& name) { return runner().read(findWeight(*this, name)); }

void Model::setWeight(const std::string& name, const Array& values) {
  Variable& weight = findWeight(*this, name);
  checkFits(weight, values, "setWeight");
  runner_->write(weight, values);
}

}  // namespace trestle
