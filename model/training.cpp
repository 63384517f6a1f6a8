// A training run: its epochs, and when it validates, saves and stops.
#include "engine/engine.h"
#include "engine/ranks.h"
#include "model/datasets.h"
#include "model/evaluation.h"
#include "model/loss_scale.h"
#include "model/replicas.h"
#include "model/saver.h"
#include "model/stepper.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr auto reportInterval = std::chrono::milliseconds(100);

/// The result on the validation set of the weights in a file; none if they do not fit the model.
Best resultOf(const fs::path& weights, Model& model, const Samples& validation) {
  Model twin;
  twin.apply(model.description());
  for (const DatasetMode mode : {DatasetMode::train, DatasetMode::valid})
    twin.setDataset(mode, model.dataset(mode));
  try {
    twin.load(weights);
  } catch (const InputError&) {
    return {};
  }
  const RunStats stats = evaluateOn(twin, DatasetMode::valid, validation);
  return std::isfinite(stats.loss) ? Best{stats.accuracy.value_or(0), stats.loss, twin.runner().epoch}
                                   : Best{};
}

/// Throws what reading any of the samples would.
void readThrough(const Samples& samples, const LoaderOptions& options) {
  for (Loader loader(samples, options); loader.next() != nullptr;) continue;
}

struct Run {
  Model& model;
  const TrainCallbacks& callbacks;
  const Samples& samples;
  const Samples* validation;
  Saver saver;
  Runner& runner = model.runner();
  std::optional<LossScale> scaling = LossScale::of(model, runner.state);
  bool stopped = false;

  std::vector<EpochStats> trainEpochs() {
    std::vector<EpochStats> history;
    while (runner.epoch < *model.epochs && isImproving() && !stopped) {
      EpochStats stats{runner.epoch + 1};
      if (!trainEpoch(stats)) break;
      runner.epoch = stats.epoch;
      runner.position = 0;
      if (validation != nullptr) validate(stats);
      saver.save(model.savePath);
      history.push_back(stats);
      if (callbacks.epoch) callbacks.epoch(stats);
    }
    if (!history.empty()) warnIfNothingWasLearnt(history.back().step);
    return history;
  }

  bool isImproving() const {
    return !model.patience.has() || runner.best.epoch == 0 ||
           runner.epoch - runner.best.epoch < *model.patience;
  }

  /// Returns false if the run was stopped, and saved, before the epoch's end.
  bool trainEpoch(EpochStats& stats) {
    LoaderOptions options = ownShare(loaderOptions(model, DatasetMode::train, true));
    options.epoch = runner.epoch;
    options.sharesCores = Engine::Global().getRegisteredContext(runner.network.home()->engine).isHost();
    const int64_t size = samples.size();  // 0 if it is not known.
    options.firstBatch =
        (size > 0 ? std::min(runner.position, size - 1) : runner.position) / options.batchSize;
    const int64_t skipped = options.firstBatch * options.batchSize;
    const int64_t saveSteps = model.savePath.has() ? model.saveSteps.valueOr(0) : 0;

    Stepper stepper(model, samples.columns(), static_cast<bool>(callbacks.steps));
    Tally tally(runner, runner.state.training);
    Loader loader(samples, options);
    auto reported = Clock::now();
    while (const Batch* batch = loader.next()) {
      const bool stepped = stepper.run(*batch);
      if (tally.add(batch->size)) catchUp(stats, stepper, tally);
      // What any rank wants, all do.
      enum Wish : uint8_t { stop = 1, report = 2 };
      const uint64_t wishes = Ranks::world().unite(
          "the end of a batch", (stepped && callbacks.stop && callbacks.stop() ? stop : 0) |
                                    (Clock::now() - reported >= reportInterval ? report : 0));
      stopped = (wishes & stop) != 0;
      if (stepped && !batch->last && (stopped || (saveSteps > 0 && stepper.step() % saveSteps == 0))) {
        catchUp(stats, stepper, tally);
        checkWeights();
        runner.position = skipped + stats.train.samples;
        saver.save(model.savePath);
        if (stopped) return false;
      }
      if ((wishes & report) == 0) continue;
      catchUp(stats, stepper, tally);
      if (callbacks.progress) callbacks.progress(stats, std::max<int64_t>(size - skipped, 0));
      reported = Clock::now();
    }
    catchUp(stats, stepper, tally);
    checkWeights();
    return true;
  }

  /// Waits for the device, takes over its figures and checks them.
  void catchUp(EpochStats& stats, Stepper& stepper, const Tally& tally) {
    trustWeights(runner);
    stats.train = tally.soFar();
    stats.step = stepper.step();
    stats.learningRate = stepper.rate();
    if (callbacks.steps) callbacks.steps(stepper.takeHistory());
    if (!std::isfinite(stats.train.loss)) diverge("the loss is");
    if (scaling && runner.readNumber(*scaling->scale) <= LossScale::lowest)
      diverge("however low the loss scale, the gradients are");
    stepper.forgetPlans();
  }

  void checkWeights() {
    if (!runner.weightsAreFinite()) diverge("some weights are");
  }

  [[noreturn]] void diverge(const std::string& what) const {
    throw Error(
        "training stopped in epoch {}: {} NaN or infinite. Look for such values in the data, or lower the "
        "learning rate{}{}",
        runner.epoch + 1, what, scaling ? ". fp16 holds nothing above 65504; bf16 does" : "",
        saver.whatRemains());
  }

  void validate(EpochStats& stats) {
    const RunStats& valid = stats.valid.emplace(evaluateOn(model, DatasetMode::valid, *validation));
    tellSchedule(model, valid.loss);
    const Best result{valid.accuracy.value_or(0), valid.loss, runner.epoch};
    if (std::isfinite(result.loss) &&
        std::pair(result.accuracy, -result.loss) > std::pair(runner.best.accuracy, -runner.best.loss)) {
      runner.best = result;
      saver.save(model.saveBestPath);
    }
  }

  void warnIfNothingWasLearnt(int64_t steps) {
    if (!scaling || runner.readNumber(*scaling->skippedSteps) < static_cast<double>(steps)) return;
    warn(
        "every step was skipped, because its gradients overflowed in fp16; lower loss_scale, or train "
        "longer");
  }
};

}  // namespace

void Model::startRun(const Samples* validation) {
  Runner& state = runner();
  if (!optimizer_) throw InputError("the model has no [optimizer]; give it one, such as type = adam");
  if (saveBestPath.has() && validation == nullptr)
    warn(saveBestPath.error("never written, because there is no [valid_set]").what());
  if (patience.has() && validation == nullptr) throw patience.error("it needs a [valid_set]");
  if (const HostScheduler* scheduler = optimizer_->hostScheduler()) scheduler->check(validation != nullptr);
  if (!*continueTrain) {
    state.restart();
    ownFiles_.clear();
  } else if (state.lacksOptimizerState) {
    warn("the loaded file has no state for this optimizer, so that starts afresh");
  }
  state.lacksOptimizerState = false;
  // A .bin file does not say what the best result was, so the best weights are scored again.
  if (state.epoch > 0 && !std::isfinite(state.best.loss) && validation != nullptr && saveBestPath.has()) {
    state.best = resultOf(*saveBestPath, *this, *validation);
  }
}

std::vector<EpochStats> Model::runEpochs(const std::vector<std::string>& properties,
                                         const TrainCallbacks& callbacks) {
  setProperty(properties);
  const std::unique_ptr<Samples> samples = openTrainingSamples(*this);
  const std::unique_ptr<Samples> validation =
      hasSamples(*this, DatasetMode::valid) ? openSamples(*this, DatasetMode::valid) : nullptr;
  agreeOnModel(*this);
  agreeOnSamples(*samples, DatasetMode::train);
  if (validation) agreeOnSamples(*validation, DatasetMode::valid);
  // An epoch is validated before it is saved, so a damaged file that was met only then would cost the epoch.
  if (validation && validation->isSlow() && savePath.has())
    readThrough(*validation, ownShare(loaderOptions(*this, DatasetMode::valid, false)));
  startRun(validation.get());
  return Run{*this, callbacks, *samples, validation.get(), Saver(*this, ownFiles_)}.trainEpochs();
}

}  // namespace trestle
