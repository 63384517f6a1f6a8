// Tells two spirals apart, with a model built in C++ and a layer of its own.
#include <cmath>
#include <iostream>

#include "graph/ops/elementwise.h"
#include "model/model.h"

using namespace trestle;

namespace {

/// A whole layer: its gradient, and its kernels for every engine, follow from `forward`.
class Sine final : public Layer {
  Property<double> frequency_{this, "frequency", "1", "Multiplies the input.", kinds::number()};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {map([&](Scalar x) { return sin(*frequency_ * x); }, inputs[0])};
  }
};

std::unique_ptr<Dataset> spirals(int count) {
  std::vector<float> points;
  std::vector<int32_t> arms;
  for (int i = 0; i < count; ++i) {
    const double radius = 0.1 + 0.9 * i / count;
    const double side = i % 2 == 0 ? 1 : -1;
    points.push_back(static_cast<float>(side * radius * std::cos(9 * radius)));
    points.push_back(static_cast<float>(side * radius * std::sin(9 * radius)));
    arms.push_back(i % 2);
  }
  return createDataset({Array({count, 2}, points)}, {Array({count}, arms)});
}

void run() {
  layerTypes().add<Sine>("sine", "The sine of each value.");

  const auto model = createModel({"loss=cross", "batch_size=32", "engine=auto"});
  model->addLayer(createLayer("fully_connected", {"input_shape=2", "unit=64"}));
  model->addLayer(createLayer("sine", {"frequency=12"}));
  model->addLayer(createLayer("fully_connected", {"unit=2", "activation=softmax"}));
  model->setOptimizer(createOptimizer("adam", {"learning_rate=0.01"}));
  model->setDataset(DatasetMode::train, spirals(1000));
  model->setDataset(DatasetMode::test, spirals(333));

  model->train({"epochs=20"});
  std::cout << "accuracy " << model->evaluate(DatasetMode::test).accuracy.value_or(0) << "\n";

  const Array answer = model->inference({Array({1, 2}, std::vector{0.7F, 0.0F})})[0];
  std::cout << "(0.7, 0) is on the first arm with probability " << answer.values<float>()[0] << "\n";
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
