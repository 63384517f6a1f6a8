// Handwritten digits, with a training loop written out: layers, a loss, an optimizer and a compiled step.
#include <iostream>
#include <numbers>

#include "formats/idx.h"
#include "model/descent.h"
#include "tensor/tensor.h"

using namespace trestle;

namespace {

struct Digits {
  Digits(const std::string& folder, const std::string& name)
      : images(unsqueeze(tensor(readIdx(folder + "/" + name + "-images-idx3-ubyte.gz")), 1) / 255),
        labels(tensor(readIdx(folder + "/" + name + "-labels-idx1-ubyte.gz"))) {}

  Tensor images;  ///< [N, 1, 28, 28]
  Tensor labels;  ///< [N]
};

}  // namespace

int main(int argc, char** argv) try {
  const std::string folder = argc > 1 ? argv[1] : "Applications/MNIST/data";
  const EngineScope engine(argc > 2 ? argv[2] : "cpu");
  const Digits train(folder, "train");
  const Digits test(folder, "t10k");

  const std::vector<Module> layers{
      Module("conv2d", {"filters=16", "kernel_size=5,5", "padding=same", "activation=relu"}),
      Module("pooling2d", {"pooling=max", "pool_size=2,2", "stride=2,2"}),
      Module("conv2d", {"filters=32", "kernel_size=5,5", "padding=same", "activation=relu"}),
      Module("pooling2d", {"pooling=max", "pool_size=2,2", "stride=2,2", "flatten=true"}),
      Module("dropout", {"dropout_rate=0.3"}),
      Module("fully_connected", {"unit=10"}),
  };
  const auto scores = [&](Tensor x) {
    for (const Module& layer : layers) x = layer(x);
    return x;
  };
  const Module crossEntropy("cross_softmax");
  const Descent adam("adam", {"learning_rate=0.003"});

  // Without compile() around it, this does the same, one op at a time.
  const auto step = compile([&](const Tensor& batch) {
    const Tensor loss =
        crossEntropy.loss(scores(gather(train.images, batch, 0)), gather(train.labels, batch, 0));
    loss.backward();
    adam.step(parametersOf(layers));
    return loss;
  });

  constexpr int epochs = 6;
  constexpr int64_t batchSize = 32;
  const int64_t samples = train.labels.count();
  const Random random(1);
  for (int epoch = 0; epoch < epochs; ++epoch) {
    adam.setRateFactor((1 + std::cos(std::numbers::pi * epoch / epochs)) / 2);
    const Tensor order = random.permutation(samples);
    const Tensor total = zeros({});
    for (int64_t first = 0; first < samples; first += batchSize) {
      const Tensor batch = order[Slice{first, first + batchSize}];
      total += step(batch) * batch.count();
    }
    fmt::print("epoch {}  loss {:.4f}\n", epoch + 1, total.item() / static_cast<double>(samples));
  }

  const NoGrad noGrad;
  for (const Module& layer : layers) layer.setTraining(false);
  const Mask right = squeeze(argmax(scores(test.images)), 1) == test.labels;
  fmt::print("test accuracy {:.2f}%\n", 100 * right.mean().item());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
