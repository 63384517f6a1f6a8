#include "model/inspect.h"

#include <chrono>

#include "engine/ranks.h"
#include "engine/variable.h"
#include "graph/ops/collective.h"
#include "model/replicas.h"
#include "model/stepper.h"

namespace trestle {
namespace {

constexpr int windows = 7;

template <class Action>
double timed(const Action& action) {
  const auto began = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

bool canTrain(Model& model) {
  return model.optimizer() != nullptr && !model.runner().network.heads().empty();
}

std::unique_ptr<Samples> randomSamples(Model& model, bool training) {
  const std::vector<Field> fields = model.runner().network.fields(training);
  return createDataset("random", {fmt::format("samples={}", *model.batchSize)})->open(fields, *model.seed);
}

Plan& planFor(Model& model, const Samples& samples, bool training) {
  const BatchType batch{samples.size(), samples.columns()};
  return training ? Stepper(model, batch.columns).planFor(batch.size, true)
                  : model.runner().timingPlan(batch);
}

std::vector<Plan::Timing> medianProfile(Plan& plan) {
  std::vector<std::vector<Plan::Timing>> runs(windows);
  for (auto& run : runs) run = plan.profile();
  std::vector<Plan::Timing> result = runs[0];
  for (size_t kernel = 0; kernel < result.size(); ++kernel) {
    std::vector<double> seconds;
    seconds.reserve(runs.size());
    for (const auto& run : runs) seconds.push_back(run[kernel].seconds);
    result[kernel].seconds = median(seconds);
  }
  return result;
}

/// For a quoted label, in which Graphviz reads backslash escapes and HTML entities.
std::string dotEscaped(const std::string& text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter;
    if (letter == '&') escaped += "amp;";
  }
  return escaped;
}

}  // namespace

Summary summarize(Model& model) {
  const Network& network = model.runner().network;
  Summary summary{.training = canTrain(model)};
  std::map<int, int64_t> parameters;
  for (const Weight* weight : network.weights()) {
    const int64_t count = weight->spec.shape.count();
    parameters[weight->layer] += count;
    summary.parameters += count;
    summary.trainable += weight->trained ? count : 0;
  }
  std::map<int, size_t> rows;
  for (const int layer : network.graph().order) {
    rows[layer] = summary.layers.size();
    summary.layers.push_back({network.site(layer)->layer, network.layerAt(layer).getType(),
                              network.site(layer)->engine, batched(*model.batchSize, network.shape(layer)),
                              parameters[layer]});
    for (const LayerGraph::Edge& edge : network.graph().vertices[layer].inputs)
      summary.layers.back().inputs.push_back(rows.at(edge.layer));
  }
  summary.memoryBytes =
      planFor(model, *randomSamples(model, summary.training), summary.training).memoryBytes();
  return summary;
}

std::string toDot(const Summary& summary) {
  constexpr size_t colours = 9;
  std::string text = fmt::format(
      "digraph model {{\n  node [shape=box, style=\"rounded,filled\", colorscheme=pastel1{}, "
      "fontname=sans];\n",
      colours);
  std::map<std::string, size_t> engines;
  for (size_t i = 0; i < summary.layers.size(); ++i) {
    const Summary::Row& row = summary.layers[i];
    // From the scheme's second colour, as its first is red.
    const size_t colour = (engines.try_emplace(row.engine, engines.size() + 1).first->second % colours) + 1;
    text += fmt::format("  n{} [label=\"{}\\n{} on {}\\n{}\", fillcolor={}];\n", i, dotEscaped(row.name),
                        dotEscaped(row.type), dotEscaped(row.engine), toColonString(row.shape), colour);
    for (const size_t input : row.inputs) {
      const bool copies = summary.layers[input].engine != row.engine;
      text += fmt::format("  n{} -> n{}{};\n", input, i, copies ? " [style=dashed]" : "");
    }
  }
  return text + "}";
}

double secondsPerRun(Plan& plan, Runtime& runtime, double windowSeconds) {
  int64_t count = 1;
  const auto window = [&] {
    for (int64_t i = 0; i < count; ++i) plan.run();
    runtime.synchronize();
  };
  window();
  const auto isTooShort = [&] {
    const bool here = timed(window) < windowSeconds / 2;
    return plan.isShared() ? Ranks::world().any("a benchmark", here) : here;
  };
  while (isTooShort()) count *= 2;
  std::vector<double> seconds(windows);
  for (double& each : seconds) each = timed(window) / static_cast<double>(count);
  return median(seconds);
}

Benchmark benchmark(Model& model, bool training, bool profile, double seconds) {
  Benchmark result;
  Plan* plan = nullptr;
  result.setupSeconds = timed([&] {
    if (training && !canTrain(model))
      throw InputError("timing a training step needs a loss and an optimizer; time inference instead");
    const std::unique_ptr<Samples> samples = randomSamples(model, training);
    const LoaderOptions options{.batchSize = samples->size()};
    Loader loader(*samples, training ? ownShare(options) : options);
    const Batch& batch = *loader.next();
    if (training) {
      for (Stepper stepper(model, samples->columns()); stepper.measures(); stepper.run(batch))
        result.memoryBytes = stepper.planFor(batch.size, true).memoryBytes();
    }
    plan = &planFor(model, *samples, training);
    plan->feed(batch.columns);
    plan->run();
    model.runner().runtime.synchronize();
  });
  result.stepSeconds = secondsPerRun(*plan, model.runner().runtime, seconds / windows);
  result.kernels = std::ssize(plan->schedule().tasks);
  for (const Task& task : plan->schedule().tasks) {
    if (!isCollective(task.call.op)) continue;
    ++result.collectives;
    result.exchangedBytes += std::max(task.call.inputs[0].bytes(), task.call.outputs[0].bytes());
  }
  result.memoryBytes = std::max(result.memoryBytes, plan->memoryBytes());
  for (const Task& task : plan->schedule().tasks) result.onHost = result.onHost && task.context->isHost();
  if (profile) result.profile = medianProfile(*plan);
  return result;
}

}  // namespace trestle
