#include "layers/layer.h"

#include "graph/ops/elementwise.h"
#include "layers/activation.h"

namespace trestle {

Tensor Pass::uniform(const Dims& shape) {
  return mapRandom([](Scalar /*x*/, Scalar uniform) { return uniform; }, full({DType::f32, shape}, 0));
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
  static Registry<Layer> types("layer");
  return types;
}

std::unique_ptr<Layer> createLayer(const std::string& type, const std::vector<std::string>& properties) {
  std::unique_ptr<Layer> layer = layerTypes().create(type);
  layer->setProperty(properties);
  return layer;
}

}  // namespace trestle
