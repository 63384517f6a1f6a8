// What a model is made of, and how fast it runs.
#pragma once

#include "engine/plan.h"
#include "model/model.h"

namespace trestle {

struct Summary {
  struct Row {
    std::string name;
    std::string type;
    std::string engine;
    Dims shape;  ///< B:C:H:W.
    int64_t parameters = 0;
    /// The rows that it reads.
    std::vector<size_t> inputs;
  };

  /// In execution order.
  std::vector<Row> layers;
  /// Every value in a weights file, and those of them that training changes by gradient.
  int64_t parameters = 0;
  int64_t trainable = 0;
  /// For a training step, or for inference if the model has no loss or no optimizer.
  bool training = false;
  int64_t memoryBytes = 0;
};

/// Plans a step, but does not run it or allocate its memory.
Summary summarize(Model& model);

/// The layers as a graph in Graphviz's language, coloured by engine.
std::string toDot(const Summary& summary);

struct Benchmark {
  /// The median of seven windows.
  double stepSeconds = 0;
  /// Planning, making kernels, and the first step.
  double setupSeconds = 0;
  int64_t kernels = 0;
  /// Under a launcher: how many of them are collectives, and the bytes of the whole tensors in those.
  int64_t collectives = 0;
  int64_t exchangedBytes = 0;
  int64_t memoryBytes = 0;
  /// Whether every kernel ran on the host.
  bool onHost = true;
  /// Each kernel's median, in launch order, if asked for.
  std::vector<Plan::Timing> profile;
};

/// The median of seven windows, each about as long as `windowSeconds`, after warming up.
double secondsPerRun(Plan& plan, Runtime& runtime, double windowSeconds);

/// Times steps on one batch of random data that is already on the device. Training changes the weights.
Benchmark benchmark(Model& model, bool training, bool profile, double seconds = 1.4);

}  // namespace trestle
