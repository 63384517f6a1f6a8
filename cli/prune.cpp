#include "model/prune.h"

#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "cli/progress.h"
#include "formats/file.h"
#include "model/datasets.h"
#include "model/inspect.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

struct Stage {
  std::string name;
  int64_t parameters = 0;
  int64_t nonzero = 0;
  double seconds = 0;
  std::optional<RunStats> score;

  int64_t bytes() const { return parameters * int64_t{sizeof(float)}; }
};

Stage measure(const std::string& name, Model& model, const Options& options) {
  Stage stage{name};
  for (const std::string& weight : model.weightNames()) {
    const std::vector<float> values = model.getWeight(weight).toVector();
    stage.parameters += std::ssize(values);
    stage.nonzero += std::ssize(values) - std::ranges::count(values, 0.0F);
  }
  for (const DatasetMode mode : {DatasetMode::test, DatasetMode::valid}) {
    if (!stage.score && hasSamples(model, mode)) stage.score = model.evaluate(mode);
  }
  stage.seconds = benchmark(model, false, false, options.seconds).stepSeconds;
  return stage;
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

void printStages(const std::vector<Stage>& stages, int64_t batch) {
  std::vector<std::vector<std::string>> rows{
      {"model", "parameters", "non-zero", "MiB", fmt::format("ms per {}", batch), "speed", "score"}};
  for (const Stage& stage : stages) {
    rows.push_back({stage.name, grouped(stage.parameters), grouped(stage.nonzero),
                    fmt::format("{:.2f}", mebibytes(stage.bytes())),
                    fmt::format("{:.3f}", 1e3 * stage.seconds),
                    fmt::format("{:.2f}x", stages[0].seconds / stage.seconds),
                    stage.score ? describe("", *stage.score) : "no test or validation set"});
  }
  printTable("lrrrrrl", rows);
}

}  // namespace

void prune(const Options& options) {
  const PruneOptions& own = options.prune;
  if (!toLower(options.converted).ends_with(".safetensors"))
    throw InputError("{}: prune writes a .safetensors checkpoint, which convert takes further",
                     options.converted);
  checkNewFile(options.converted);

  const std::unique_ptr<Model> model = openTrainedModel(options);
  const bool canTrain = hasSamples(*model, DatasetMode::train);
  const int64_t epochs = own.epochs.value_or(canTrain ? *model->epochs : 0);
  if (epochs > 0 && !canTrain) throw InputError("--epochs {}: the model has no [train_set]", epochs);
  if (!own.epochs && !canTrain) note("note: there is no [train_set], so the model is not fine-tuned");

  std::unique_ptr<Model> pruned;
  if (own.channels) pruned = pruneChannels(*model, *own.channels, own.spared);
  if (own.magnitude) pruned = pruneWeights(pruned ? *pruned : *model, *own.magnitude, own.spared);
  std::vector stages{measure("original", *model, options), measure("pruned", *pruned, options)};
  if (epochs > 0) {
    fineTune(*pruned, epochs);
    stages.push_back(measure("fine-tuned", *pruned, options));
  }
  pruned->save(options.converted);

  if (!options.json) {
    printStages(stages, *model->batchSize);
    print("wrote " + options.converted);
    return;
  }
  for (const Stage& stage : stages) {
    Json line{{"model", stage.name},
              {"parameters", stage.parameters},
              {"nonzero", stage.nonzero},
              {"bytes", stage.bytes()},
              {"step_ms", 1e3 * stage.seconds}};
    if (stage.score) line.update(fieldsOf("", *stage.score));
    printJson(line);
  }
}

}  // namespace trestle::cli
