// Fits a line with the core alone, and fails unless it finds the slope.
#include <cmath>
#include <iostream>

#include "tensor/tensor.h"

using namespace trestle;

int main() try {
  const EngineScope scope("reference");
  const Tensor x = arange(4.0);
  Tensor slope = zeros({1});
  for (int step = 0; step < 30; ++step) {
    const Tensor trial = copy(slope).requireGrad();
    square((trial * x) - (3 * x)).mean().backward();
    slope -= 0.1 * trial.grad();
  }
  std::cout << slope << '\n';
  return std::abs(slope.item<float>() - 3) < 1e-4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
