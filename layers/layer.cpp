#include "layers/layer.h"

#include "formats/ini.h"
#include "graph/ops/elementwise.h"
#include "layers/activation.h"

namespace trestle {

Tensor Pass::uniform(const Dims& shape) {
  return mapRandom([](Scalar /*x*/, Scalar uniform) { return uniform; }, full({DType::f32, shape}, 0));
}

std::string toString(const Connection& connection) {
  return connection.output == 0 ? connection.layer
                                : fmt::format("{}({})", connection.layer, connection.output);
}

void Layer::checkRegistered() const {
  if (getType().empty()) throw error("has no type; register its class, and make it with createLayer");
}

std::shared_ptr<WeightStore> Layer::weightStore() const {
  if (auto store = weightStore_.lock()) return store;
  throw error("has no weights, because it is not in a compiled model");
}

std::vector<std::string> Layer::weightNames() const {
  std::vector<std::string> names;
  for (const WeightStore::Entry& weight : weightStore()->list(*this)) names.push_back(weight.name);
  return names;
}

std::string Layer::getWeightName(unsigned int number) const {
  const std::vector<std::string> names = weightNames();
  if (number >= names.size()) throw error(fmt::format("has no weight {}; they count from 0", number));
  return names[number];
}

std::vector<float*> Layer::getWeights() {
  std::vector<float*> values;
  std::vector<TensorDim> shapes;
  getWeights(values, shapes);
  return values;
}

void Layer::getWeights(std::vector<float*>& values, std::vector<TensorDim>& shapes) {
  const std::shared_ptr<WeightStore> store = weightStore();
  values.clear();
  shapes.clear();
  for (const WeightStore::Entry& weight : store->list(*this)) {
    values.push_back(store->lend(weight.name));
    shapes.push_back(TensorDim::of(weight.shape));
  }
}

void Layer::setWeights(const std::vector<float*>& values) {
  const std::shared_ptr<WeightStore> store = weightStore();
  const std::vector<WeightStore::Entry> weights = store->list(*this);
  if (values.size() != weights.size() || std::ranges::count(values, nullptr) > 0)
    throw error(fmt::format("has {} weights, and setWeights needs a pointer to each", weights.size()));
  for (size_t i = 0; i < weights.size(); ++i) store->write(weights[i], values[i]);
}

Kind<std::string> Layer::nameKind() {
  return {"a layer name", [](const Setting& setting) {
            if (setting.value.find_first_of(",:()") != std::string::npos)
              throw InputError("a layer's name cannot hold , : ( or )");
            return kinds::name().parse(setting);
          }};
}

Kind<Connection> Layer::connectionKind() {
  return {"a layer name, or name(n) for its output n",
          [](const Setting& setting) -> std::optional<Connection> {
            const std::string text = kinds::name().parse(setting).value_or("");
            const size_t open = text.find('(');
            if (text.empty() || open == 0) return std::nullopt;
            if (open == std::string::npos) return Connection{text};
            const auto output =
                kinds::integer(0, INT32_MAX)
                    .parse({"", std::string(trim(text.substr(open + 1, text.size() - open - 2)))});
            if (!output || text.back() != ')') return std::nullopt;
            return Connection{std::string(trim(text.substr(0, open))), static_cast<int>(*output)};
          }};
}

Kind<std::string> Layer::activationKind() { return kinds::oneOf(activationNames()); }

Registry<Layer>& layerTypes() {
  static Registry<Layer> types("layer",
                               {{"backbone_tflite", noForeignModels},
                                {"backbone_nnstreamer", noForeignModels},
                                {"time_dist", "set distribute = true on the layer that it would wrap"}});
  return types;
}

std::unique_ptr<Layer> createLayer(const std::string& type, const std::vector<std::string>& properties) {
  std::unique_ptr<Layer> layer = layerTypes().create(type);
  layer->setProperty(properties);
  return layer;
}

}  // namespace trestle
