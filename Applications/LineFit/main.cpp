// Fits y = 2x + 1 to noisy points, with tensors and their gradients alone.
#include <iostream>

#include "tensor/tensor.h"

using namespace trestle;

int main(int argc, char** argv) try {
  const EngineScope engine(argc > 1 ? argv[1] : "cpu");
  const Random random(1);
  const Tensor x = 4 * random.uniform({1000}) - 2;
  const Tensor y = 2 * x + 1 + 0.01 * random.normal({1000});

  const Tensor slope = zeros({}).requireGrad();
  const Tensor offset = zeros({}).requireGrad();
  for (int step = 0; step < 100; ++step) {
    square(slope * x + offset - y).mean().backward();
    const NoGrad noGrad;
    for (const Tensor& parameter : {slope, offset}) {
      parameter -= 0.1 * parameter.grad();
      parameter.zeroGrad();
    }
  }
  fmt::print("y = {:.2f} x + {:.2f}\n", slope.item(), offset.item());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
