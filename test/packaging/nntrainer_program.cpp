// A program as it would be written for nntrainer: nothing in it names Trestle.
#include <dataset.h>
#include <layer.h>
#include <model.h>
#include <optimizer.h>

#include <iostream>
#include <random>

using LayerHandle = std::shared_ptr<ml::train::Layer>;
using ModelHandle = std::unique_ptr<ml::train::Model>;

namespace {

constexpr int side = 6;

struct Stripes {
  unsigned int size;
  unsigned int count = 0;
  std::mt19937 random{size};
};

/// A bright row is class 0, and a bright column class 1.
int getSample(float** input, float** label, bool* last, void* userData) {
  auto* stripes = static_cast<Stripes*>(userData);
  const bool upright = stripes->random() % 2 == 1;
  const int place = static_cast<int>(stripes->random() % side);
  for (int i = 0; i < side * side; ++i) input[0][i] = (upright ? i % side : i / side) == place ? 1 : 0;
  label[0][0] = upright ? 0 : 1;
  label[0][1] = upright ? 1 : 0;
  stripes->count = (stripes->count + 1) % stripes->size;
  *last = stripes->count == 0;
  return ML_ERROR_NONE;
}

ModelHandle createNetwork() {
  using ml::train::createLayer;
  const std::vector<LayerHandle> layers{
      ml::train::layer::Input({"name=input0", "input_shape=1:6:6"}),
      createLayer("conv2d", {"name=conv", "filters=4", "kernel_size=3, 3", "padding=same"}),
      createLayer(ml::train::LayerType::LAYER_BN, {"momentum=0.9"}),
      ml::train::layer::ReLU(),
      ml::train::layer::Pooling2D({"pooling=global_max", "flatten=true"}),
      ml::train::layer::FullyConnected({"name=output", "Unit = 2", "activation=softmax"})};
  ModelHandle model = ml::train::createModel(ml::train::ModelType::NEURAL_NET, {"loss=cross", "fsu=false"});
  for (const auto& layer : layers) model->addLayer(layer);
  return model;
}

int run() {
  const ModelHandle model = createNetwork();
  model->setProperty({"batch_size=16", "epochs=20", "save_path=stripes.bin"});
  auto optimizer = ml::train::createOptimizer(ml::train::OptimizerType::ADAM, {"beta1=0.9"});
  int status = optimizer->setLearningRateScheduler(
      ml::train::optimizer::learning_rate::Step({"learning_rate=0.02, 0.005", "iteration=100"}));
  if (status != ML_ERROR_NONE) return status;
  model->setOptimizer(std::move(optimizer));
  if (status = model->compile(); status != ML_ERROR_NONE) return status;
  if (status = model->initialize(); status != ML_ERROR_NONE) return status;

  Stripes training{256};
  Stripes validation{64};
  const std::shared_ptr<ml::train::Dataset> trainSet =
      createDataset(ml::train::DatasetType::GENERATOR, getSample, &training, {"buffer_size=4"});
  model->setDataset(ml::train::DatasetModeType::MODE_TRAIN, trainSet);
  model->setDataset(ml::train::DatasetModeType::MODE_VALID,
                    createDataset(ml::train::DatasetType::GENERATOR, getSample, &validation));
  model->summarize(std::cout, ML_TRAIN_SUMMARY_MODEL);
  if (status = model->train(); status != ML_ERROR_NONE) return status;
  const ml::train::RunStats stats = model->getValidStats();
  std::cout << "epoch " << model->getCurrentEpoch() << ", accuracy " << stats.accuracy << "\n";

  const ModelHandle deployed = createNetwork();
  deployed->compile(ml::train::ExecutionMode::INFERENCE);
  deployed->initialize(ml::train::ExecutionMode::INFERENCE);
  deployed->load("stripes.bin", ml::train::ModelFormat::MODEL_FORMAT_BIN);
  std::vector<float> image(deployed->getInputDimension()[0].getFeatureLen());
  for (size_t row = 0; row < side; ++row) image[row * side + 2] = 1;
  const std::vector<float*> in{image.data()};
  const std::vector<float*> answer = deployed->inference(1, in, std::vector<float*>());
  std::cout << (answer[0][1] > answer[0][0] ? "a column" : "a row") << "\n";
  return ML_ERROR_NONE;
}

}  // namespace

int main() {
  try {
    return run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
