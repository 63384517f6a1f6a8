// Trestle's side of layer_steps.py: `trestle bench` for many models in one process, so that a GPU is opened
// once. Each line in, "training|inference SECONDS PATH", gets a line of JSON out.
#include <iostream>
#include <nlohmann/json.hpp>

#include "model/inspect.h"

namespace trestle {
namespace {

nlohmann::json measure(const std::string& path, bool training, double seconds) {
  Model model;
  model.loadFromConfig(path);
  const Benchmark result = benchmark(model, training, /*profile=*/true, seconds);
  nlohmann::json kernels = nlohmann::json::array();
  for (const Plan::Timing& timing : result.profile) kernels.push_back({timing.kernel, timing.seconds * 1e3});
  const Summary summary = summarize(model);
  return {{"ms", result.stepSeconds * 1e3},
          {"parameters", summary.trainable},
          {"values", summary.layers.back().shape.count()},
          {"kernels", kernels}};
}

}  // namespace
}  // namespace trestle

int main() {
  try {
    std::string task;
    std::string path;
    double seconds = 0;
    while (std::getline(std::cin >> task >> seconds >> std::ws, path))
      std::cout << trestle::measure(path, task == "training", seconds) << '\n' << std::flush;
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << '\n';
    return 1;
  }
}
