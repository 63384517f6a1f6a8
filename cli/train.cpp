#include <csignal>
#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "cli/progress.h"
#include "convert/weights.h"
#include "engine/ranks.h"
#include "model/datasets.h"
#include "model/run_log.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

namespace fs = std::filesystem;

void printEpoch(const EpochStats& stats, int64_t epochs, bool json) {
  if (json) {
    Json line{
        {"epoch", stats.epoch},           {"loss", stats.train.loss}, {"samples", stats.train.samples},
        {"seconds", stats.train.seconds}, {"step", stats.step},       {"learning_rate", stats.learningRate}};
    if (stats.valid) line.update(fieldsOf("valid_", stats.valid.value()));
    printJson(line);
  } else {
    print(fmt::format("epoch {}/{}  {}{}  {:.2f} s", stats.epoch, epochs, describe("", stats.train),
                      stats.valid ? "  " + describe("valid ", *stats.valid) : "", stats.train.seconds));
  }
}

/// Loads what the run starts from.
void prepareRun(Model& model, const Options& options) {
  const bool resume = options.resume || *model.continueTrain;
  if (resume && isCheckpoint(options) && !model.savePath.has()) model.set({"save_path", options.model});
  if (options.resume && !model.savePath.has() && options.weights.empty()) {
    throw InputError("--resume needs the checkpoint to go on from; give it with --save FILE");
  }
  const bool wasSaved = resume && model.savePath.has() && fs::exists(*model.savePath);
  if (!resume && !options.weights.empty()) loadToFineTune(model, options);
  if (!resume) return;
  if (wasSaved) {
    model.load(*model.savePath);
  } else if (!options.weights.empty() && isForeignWeights(options.weights)) {
    loadToFineTune(model, options);
  } else if (!options.weights.empty()) {
    note(fmt::format("going on with the run in {}; to fine-tune from it instead, start without --resume",
                     options.weights));
    model.load(options.weights);
  }
  model.setProperty({"continue_train=true"});
  const int64_t epoch = model.runner().epoch;
  const int64_t position = model.runner().position;
  if (position > 0) {
    note(fmt::format("resuming epoch {} after {} samples", epoch + 1, grouped(position)));
  } else {
    note(epoch > 0 ? fmt::format("resuming after epoch {}", epoch)
                   : "there is nothing to resume yet, so this run starts from epoch 1");
  }
}

volatile std::sig_atomic_t interrupted = 0;

/// The first Ctrl-C or SIGTERM only sets the flag; a second of the same kind ends the process as usual.
void catchInterrupts() {
  for (const int number : {SIGINT, SIGTERM}) {
    const auto previous = std::signal(number, [](int caught) {
      interrupted = 1;
      std::signal(caught, SIG_DFL);
    });
    if (previous == SIG_IGN) std::signal(number, SIG_IGN);  // As a shell leaves it for a background job.
  }
}

}  // namespace

void train(const Options& options) {
  const std::unique_ptr<Model> model = openModel(options);
  prepareRun(*model, options);
  const std::unique_ptr<Samples> samples = openTrainingSamples(*model);  // The test set takes its classes.
  const bool tests = hasSamples(*model, DatasetMode::test);
  if (tests) openSamples(*model, DatasetMode::test);  // Now, and not after hours of training.
  if (!model->savePath.has() && !model->saveBestPath.has())
    note("note: the weights will not be saved; give --save FILE to keep them");

  if (const int ranks = Ranks::world().size(); ranks > 1) {
    note(fmt::format("{} ranks divide each batch of {}{}", ranks, *model->batchSize,
                     *model->batchSize < ranks ? ", so some have no work; raise batch_size" : ""));
  }

  TrainingProgress line(*model->epochs);
  int64_t skipped = *model->continueTrain ? model->runner().position : 0;
  const TrainCallbacks callbacks{
      .progress = [&](const EpochStats& soFar, int64_t samples) { line.show(soFar, samples, skipped); },
      .epoch =
          [&](const EpochStats& stats) {
            skipped = 0;
            printEpoch(stats, *model->epochs, options.json);
          },
      .stop = [] { return interrupted != 0; }};
  std::optional<RunLog> log;
  if (!options.log.empty()) log.emplace(options.log);
  if (model->savePath.has()) catchInterrupts();
  const std::vector<EpochStats> history = model->train({}, log ? log->attachTo(callbacks) : callbacks);
  const bool trained = !history.empty();
  if (Ranks::world().any("the end of training", interrupted != 0))
    throw Error("interrupted. The run is saved in {}; go on with --resume", model->savePath->string());
  if (const Runner& state = model->runner(); state.epoch < *model->epochs) {
    note(fmt::format("stopped early: no validation result since epoch {} was better", state.best.epoch));
  } else if (!trained) {
    note(fmt::format("all {} epochs are done; raise model.epochs to train further", *model->epochs));
  }
  if (tests) {
    const RunStats stats = model->evaluate(DatasetMode::test);
    if (log && trained) log->add("test", history.back().step, stats);
    if (options.json) {
      printJson(fieldsOf("test_", stats));
    } else {
      print(describe("test ", stats));
    }
  }
  if (trained && model->savePath.has())
    (options.json ? note : print)("saved to " + model->savePath->string());
}

}  // namespace trestle::cli
