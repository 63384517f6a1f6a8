// The loops over data sets: training and evaluation.
#include <chrono>

#include "engine/variable.h"
#include "model/datasets.h"
#include "model/runner.h"
#include "model/saver.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

/// The device sums in f32, so the host takes the sums over this often. A fixed count keeps runs repeatable.
constexpr int64_t stepsPerSum = 512;
constexpr auto reportInterval = std::chrono::milliseconds(100);

/// One pass over a data set.
struct Sweep {
  Runner& runner;
  const Sums& sums;
  const Samples& samples;
  LoaderOptions options;
  std::function<Plan&(const BatchType&)> planFor;
  std::function<void(const RunStats&)> report;
  std::function<bool()> stop;
  bool finished = false;

  /// `taken` plus what is on the device.
  Sums::Values total(Sums::Values taken) const {
    runner.checkIds();
    for (size_t i = 0; i < sums.variables.size(); ++i)
      taken[i] += runner.read(*sums.variables[i]).values<float>()[0];
    return taken;
  }

  RunStats run() {
    const auto began = Clock::now();
    auto reported = began;
    Sums::Values taken{};
    int64_t count = 0;
    const auto soFar = [&] {
      const Sums::Values values = total(taken);
      RunStats stats{.loss = values[Sums::loss] / static_cast<double>(count),
                     .samples = count,
                     .seconds = std::chrono::duration<double>(Clock::now() - began).count()};
      if (sums.variables.size() == Sums::count) score(stats, runner.network, values);
      return stats;
    };

    Loader loader(samples, options);
    Plan* plan = nullptr;
    for (int64_t step = 0; const Batch* batch = loader.next(); ++step) {
      if (step % stepsPerSum == 0) {
        if (step > 0) taken = total(taken);
        for (const auto& variable : sums.variables) runner.clear(*variable);
      }
      if (plan == nullptr || batch->size != options.batchSize)
        plan = &planFor({batch->size, samples.columns()});
      feed(*plan, *batch);
      plan->run();
      count += batch->size;
      finished = batch->last;
      if (stop && stop()) break;
      if (report && Clock::now() - reported >= reportInterval) {
        report(soFar());
        reported = Clock::now();
        plan = nullptr;  // The callback may have used the model, and other plans with it.
      }
    }
    return soFar();
  }
};

RunStats evaluateOn(Model& model, DatasetMode mode, const Samples& samples) {
  Runner& runner = model.runner();
  const auto planFor = [&](const BatchType& batch) -> Plan& { return runner.evaluationPlan(batch); };
  RunStats stats =
      Sweep{runner, runner.state.evaluation, samples, loaderOptions(model, mode, false), planFor}.run();
  if (std::isfinite(stats.loss)) return stats;
  warn(fmt::format("the loss on [{}] is NaN or infinite; look for such values in its data and in the weights",
                   sectionName(mode)));
  stats.accuracy.reset();
  return stats;
}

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

}  // namespace

RunStats Model::evaluate(DatasetMode mode) { return evaluateOn(*this, mode, *openSamples(*this, mode)); }

void Model::startRun(const Samples* validation) {
  Runner& state = runner();
  if (!optimizer_) throw InputError("the model has no [optimizer]; give it one, such as type = adam");
  if (saveBestPath.has() && validation == nullptr)
    warn(saveBestPath.error("never written, because there is no [valid_set]").what());
  if (patience.has() && validation == nullptr) throw patience.error("it needs a [valid_set]");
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

std::vector<EpochStats> Model::train(const std::vector<std::string>& properties,
                                     const TrainCallbacks& callbacks) {
  setProperty(properties);
  const std::unique_ptr<Samples> samples = openSamples(*this, DatasetMode::train);
  const std::unique_ptr<Samples> validation =
      hasSamples(*this, DatasetMode::valid) ? openSamples(*this, DatasetMode::valid) : nullptr;
  startRun(validation.get());
  Saver saver(*this, ownFiles_);
  Runner& state = runner();
  const auto diverge = [&](const std::string& what) {
    throw Error(
        "training stopped in epoch {}: {} NaN or infinite. Look for such values in the data, or lower the "
        "learning rate{}",
        state.epoch + 1, what, saver.whatRemains());
  };

  bool stopped = false;
  const auto stop = [&] { return stopped = callbacks.stop && callbacks.stop(); };
  const auto isImproving = [&] {
    return !patience.has() || state.best.epoch == 0 || state.epoch - state.best.epoch < *patience;
  };

  std::vector<EpochStats> history;
  while (state.epoch < *epochs && isImproving() && !stopped) {
    LoaderOptions options = loaderOptions(*this, DatasetMode::train, true);
    options.epoch = state.epoch;
    const int64_t size = samples->size();  // 0 if it is not known.
    options.firstBatch = (size > 0 ? std::min(state.position, size - 1) : state.position) / options.batchSize;
    const int64_t skipped = options.firstBatch * options.batchSize;

    EpochStats stats{state.epoch + 1};
    const auto record = [&](const RunStats& soFar) {
      if (!std::isfinite(soFar.loss)) diverge("the loss is");
      stats.train = soFar;
    };
    const auto report = [&](const RunStats& soFar) {
      record(soFar);
      if (callbacks.progress) callbacks.progress(stats, std::max<int64_t>(size - skipped, 0));
    };
    const auto planFor = [&](const BatchType& batch) -> Plan& {
      return state.trainingPlan(batch, *optimizer_);
    };
    Sweep sweep{state, state.state.training, *samples, options, planFor, report, stop};
    record(sweep.run());
    if (!state.weightsAreFinite()) diverge("some weights are");
    if (!sweep.finished) {
      state.position = skipped + stats.train.samples;
      saver.save(savePath);
      break;
    }
    state.epoch = stats.epoch;
    state.position = 0;

    if (validation) {
      const RunStats& valid = stats.valid.emplace(evaluateOn(*this, DatasetMode::valid, *validation));
      const Best result{valid.accuracy.value_or(0), valid.loss, state.epoch};
      if (std::isfinite(result.loss) &&
          std::pair(result.accuracy, -result.loss) > std::pair(state.best.accuracy, -state.best.loss)) {
        state.best = result;
        saver.save(saveBestPath);
      }
    }
    saver.save(savePath);
    history.push_back(stats);
    if (callbacks.epoch) callbacks.epoch(stats);
  }
  return history;
}

}  // namespace trestle
