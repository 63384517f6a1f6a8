#include "model/surgery.h"

#include "engine/variable.h"

namespace trestle {

std::vector<Dims> unflattenedShapes(Network& network) {
  const SiteScope scope(network.home());
  std::vector<Dims> shapes;
  for (const Tensor& raw : network.trace(network.inputsFor(1), false).raw)
    shapes.push_back(raw.shape().slice(1, 4));
  return shapes;
}

Array pickSlices(const Array& values, int axis, const std::vector<int64_t>& places) {
  const Dims& shape = values.shape();
  const int64_t inner = shape.slice(axis + 1, shape.size()).count();
  const std::span<const float> from = values.values<float>();
  Array picked(DType::f32, shape.with(axis, std::ssize(places)));
  float* to = picked.values<float>().data();
  for (int64_t outer = 0; outer < shape.slice(0, axis).count(); ++outer) {
    for (const int64_t place : places)
      to = std::copy_n(&from[((outer * shape[axis]) + place) * inner], inner, to);
  }
  return picked;
}

bool isOn(const Layer& layer, const std::string& key) {
  return std::ranges::count(layer.properties(), key, &PropertyBase::key) > 0 &&
         kinds::boolean().parse({key, layer.getProperty(key)}).value_or(false);
}

bool isMatrix(const WeightSpec& spec) {
  return spec.name == "filter" || spec.name.find("weight") != std::string::npos;
}

void warnOfFrozen(const Network& network, const std::vector<std::string>& fresh) {
  std::vector<std::string> frozen;
  for (const Weight* weight : network.weights()) {
    if (weight->spec.hasGradient && !weight->trained && std::ranges::count(fresh, weight->variable->name) > 0)
      frozen.push_back(weight->variable->name);
  }
  if (!frozen.empty()) warn("these weights are neither loaded nor trained: " + join(frozen));
}

}  // namespace trestle
