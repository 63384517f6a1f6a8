#pragma once

#include <gmock/gmock.h>

#include <random>

#include "conformance/engine_check.h"
#include "model/model.h"
#include "test/support/files.h"

namespace trestle::test {

/// Each layer is "type|key=value|...".
inline std::unique_ptr<Model> modelOf(const std::vector<std::string>& settings,
                                      const std::vector<std::string>& layers) {
  auto model = createModel(settings);
  for (const std::string& layer : layers) model->addLayer(conformance::fromText(createLayer, layer));
  return model;
}

inline std::unique_ptr<Model> modelFromIni(const TempDir& folder, const std::string& text,
                                           const std::vector<std::string>& overrides = {}) {
  auto model = createModel();
  model->loadFromConfig(folder.write("model.ini", text), overrides);
  return model;
}

inline Array floats(const Dims& shape, const std::vector<float>& values) { return {shape, values}; }

inline Array randomFloats(const Dims& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(shape.count());
  for (float& value : values) value = static_cast<float>(random() % 2001) / 1000 - 1;
  return {shape, values};
}

/// Every weight, one after another.
inline std::vector<float> allWeights(Model& model) {
  std::vector<float> values;
  for (const std::string& name : model.weightNames()) {
    for (const float value : model.getWeight(name).toVector()) values.push_back(value);
  }
  return values;
}

inline auto isNear(const std::vector<float>& expected, float tolerance = 1e-5F) {
  return ::testing::Pointwise(::testing::FloatNear(tolerance), expected);
}

inline bool runsSlowTests() {
  const char* full = std::getenv("TRESTLE_FULL");
  return full != nullptr && std::string_view(full) == "1";
}

}  // namespace trestle::test
