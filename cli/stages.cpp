#include "cli/stages.h"

#include <nlohmann/json.hpp>

#include "cli/progress.h"
#include "model/datasets.h"
#include "model/evaluation.h"
#include "model/inspect.h"
#include "model/quantize.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

std::string scoreOf(const Stage& stage) {
  if (stage.score) return describe("", *stage.score);
  return stage.distance ? fmt::format("outputs differ by {:.2f}%", 100 * *stage.distance)
                        : "no test or validation set";
}

void printStages(const std::vector<Stage>& stages, int64_t batch) {
  std::vector<std::vector<std::string>> rows{
      {"model", "parameters", "non-zero", "MiB", fmt::format("ms per {}", batch), "speed", "score"}};
  for (const Stage& stage : stages) {
    rows.push_back({stage.name, grouped(stage.parameters), grouped(stage.nonzero),
                    fmt::format("{:.2f}", mebibytes(stage.bytes)), fmt::format("{:.3f}", 1e3 * stage.seconds),
                    fmt::format("{:.2f}x", stages[0].seconds / stage.seconds), scoreOf(stage)});
  }
  printTable("lrrrrrl", rows);
}

}  // namespace

Stage measure(const std::string& name, Model& model, const Options& options) {
  Stage stage{.name = name, .bytes = weightBytes(model)};
  for (const std::string& weight : model.weightNames()) {
    const std::vector<float> values = model.getWeight(weight).toVector();
    stage.parameters += std::ssize(values);
    stage.nonzero += std::ssize(values) - std::ranges::count(values, 0.0F);
  }
  if (const DatasetMode mode = scoredSet(model); hasSamples(model, mode)) stage.score = model.evaluate(mode);
  stage.seconds = benchmark(model, false, false, options.seconds).stepSeconds;
  return stage;
}

void checkResult(const std::string& command, const Options& options) {
  if (!toLower(options.converted).ends_with(".safetensors"))
    throw InputError("{}: {} writes a .safetensors checkpoint, which convert takes further",
                     options.converted, command);
  checkNewFile(options.converted);
}

void checkEpochs(const Model& model, int64_t epochs) {
  if (epochs > 0 && !hasSamples(model, DatasetMode::train))
    throw InputError("--epochs {}: the model has no [train_set]", epochs);
}

void fineTune(Model& model, int64_t epochs) {
  TrainingProgress line(epochs);
  model.train({fmt::format("epochs={}", epochs)},
              {.progress = [&](const EpochStats& soFar, int64_t samples) { line.show(soFar, samples, 0); },
               .epoch =
                   [&](const EpochStats& stats) {
                     note(fmt::format("epoch {}/{}  {}", stats.epoch, epochs, describe("", stats.train)));
                   }});
  model.runner().restart();  // The optimizer's state would take more room than the weights.
}

void finish(Model& model, const std::vector<Stage>& stages, const Options& options) {
  model.save(options.converted);
  if (!options.json) {
    printStages(stages, *model.batchSize);
    print("wrote " + options.converted);
    return;
  }
  for (const Stage& stage : stages) {
    Json line{{"model", stage.name},
              {"parameters", stage.parameters},
              {"nonzero", stage.nonzero},
              {"bytes", stage.bytes},
              {"step_ms", 1e3 * stage.seconds}};
    if (stage.score) line.update(fieldsOf("", *stage.score));
    if (stage.distance) line["distance"] = *stage.distance;
    printJson(line);
  }
}

}  // namespace trestle::cli
