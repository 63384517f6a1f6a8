// The loops over data sets: training and evaluation.
#include <chrono>

#include "engine/variable.h"
#include "formats/file.h"
#include "model/model.h"
#include "model/runner.h"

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
  const Samples& samples;
  LoaderOptions options;
  std::function<Plan&(const BatchType&)> planFor;
  std::function<void(const RunStats&)> report;

  RunStats run() const {
    const auto began = Clock::now();
    auto reported = began;
    RunStats taken{.accuracy = 0};
    double correct = 0;
    const auto soFar = [&] {
      runner.checkIds();
      const double loss = taken.loss + runner.read(*runner.state.loss).values<float>()[0];
      const double right = correct + runner.read(*runner.state.correct).values<float>()[0];
      return std::pair(loss, right);
    };
    const auto stats = [&] {
      const auto [loss, right] = soFar();
      const auto count = static_cast<double>(taken.samples);
      return RunStats{loss / count, right / count, taken.samples,
                      std::chrono::duration<double>(Clock::now() - began).count()};
    };

    Loader loader(samples, options);
    Plan* plan = nullptr;
    for (int64_t step = 0; const Batch* batch = loader.next(); ++step) {
      if (step % stepsPerSum == 0) {
        if (step > 0) std::tie(taken.loss, correct) = soFar();
        runner.clear(*runner.state.loss);
        runner.clear(*runner.state.correct);
      }
      if (plan == nullptr || batch->size != options.batchSize)
        plan = &planFor({batch->size, samples.columns()});
      feed(*plan, *batch);
      plan->run();
      taken.samples += batch->size;
      if (report && Clock::now() - reported >= reportInterval) {
        report(stats());
        reported = Clock::now();
        plan = nullptr;  // The callback may have used the model, and other plans with it.
      }
    }
    return stats();
  }
};

LoaderOptions loaderOptions(const Model& model, DatasetMode mode, int64_t epoch) {
  const Dataset& dataset = *model.dataset(mode);
  return {.batchSize = *model.batchSize,
          .shuffle = dataset.shuffle.valueOr(mode == DatasetMode::train),
          .seed = static_cast<uint64_t>(*model.seed),
          .epoch = epoch,
          .prefetch = *dataset.bufferSize};
}

RunStats evaluateOn(Model& model, DatasetMode mode, const Samples& samples) {
  Runner& runner = model.runner();
  RunStats stats = Sweep{
      runner, samples, loaderOptions(model, mode, 0), [&](const BatchType& batch) -> Plan& {
        return runner.evaluationPlan(batch);
      }}.run();
  if (!hasAccuracy(runner.network)) stats.accuracy.reset();
  return stats;
}

/// Moves another run's file out of the way: model.bin becomes model.1.bin, or the first such name that is
/// free.
void setAside(const fs::path& path) {
  if (!fs::is_regular_file(path)) return;
  const fs::path file = fs::is_symlink(path) ? fs::canonical(path) : path;
  for (int number = 1;; ++number) {
    const fs::path aside =
        fs::path(file).replace_extension(fmt::format(".{}{}", number, file.extension().string()));
    if (fs::exists(aside)) continue;
    fs::rename(file, aside);
    warn(fmt::format("{} was already there, and is now {}", path.string(), aside.string()));
    return;
  }
}

/// Saves a run's checkpoints without ever replacing a file that is not the run's own.
class Saver {
 public:
  Saver(Model& model, std::vector<fs::path>& ownFiles) : model_(model), ownFiles_(ownFiles) {}

  void save(const Property<fs::path>& key) {
    if (!key.has()) return;
    std::error_code ignored;
    if (std::ranges::none_of(ownFiles_,
                             [&](const fs::path& own) { return fs::equivalent(own, *key, ignored); })) {
      setAside(*key);
      ownFiles_.push_back(*key);
    }
    model_.save(*key);
    if (&key == &model_.savePath) saved_ = model_.runner().epoch;
  }

  [[noreturn]] void diverge(int64_t epoch, const std::string& what) const {
    throw Error(
        "training stopped in epoch {}: {} NaN or infinite. Look for such values in the data, or lower the "
        "learning rate{}",
        epoch, what,
        saved_ > 0 ? fmt::format(". {} still holds epoch {}", model_.savePath->string(), saved_) : "");
  }

 private:
  Model& model_;
  std::vector<fs::path>& ownFiles_;
  int64_t saved_ = 0;
};

}  // namespace

std::unique_ptr<Samples> Model::open(DatasetMode mode) {
  const Network& network = runner().network;
  if (network.heads().empty()) throw error("has no loss; set loss = cross or mse");
  if (dataset(mode) == nullptr)
    throw InputError("the model has no [{}]; give it one, with a type and a path", sectionName(mode));
  std::vector<Field> fields = network.inputFields();
  for (const Field& label : network.labelFields()) fields.push_back(label);
  dataset(mode)->checkRequired();
  return dataset(mode)->open(fields, *seed + static_cast<uint64_t>(mode));
}

RunStats Model::evaluate(DatasetMode mode) { return evaluateOn(*this, mode, *open(mode)); }

void Model::checkTrainable() {
  if (!optimizer_) throw InputError("the model has no [optimizer]; give it one, such as type = adam");
  for (const Property<fs::path>* key : {&savePath, &saveBestPath}) {
    if (key->has() && toLower((*key)->extension().string()) == ".ini")
      throw key->error("weights go in a .safetensors or .bin file");
    if (key->has()) checkWritable(**key);
  }
  if (saveBestPath.has() && dataset(DatasetMode::valid) == nullptr)
    warn(saveBestPath.error("never written, because there is no [valid_set]").what());
  if (*continueTrain && runner().lacksOptimizerState)
    warn("the loaded file has no state for this optimizer, so that starts afresh");
}

std::vector<EpochStats> Model::train(const std::vector<std::string>& properties,
                                     const TrainCallbacks& callbacks) {
  setProperty(properties);
  const std::unique_ptr<Samples> samples = open(DatasetMode::train);
  const std::unique_ptr<Samples> validation =
      dataset(DatasetMode::valid) != nullptr ? open(DatasetMode::valid) : nullptr;
  checkTrainable();
  Runner& state = runner();
  if (!*continueTrain) {
    state.restart();
    ownFiles_.clear();
  } else if (saveBestPath.has() && std::isfinite(state.best.loss)) {
    ownFiles_.push_back(*saveBestPath);
  }
  state.lacksOptimizerState = false;

  Saver saver(*this, ownFiles_);
  std::vector<EpochStats> history;
  while (state.epoch < *epochs) {
    EpochStats stats{state.epoch + 1};
    const auto record = [&](const RunStats& soFar) {
      if (!std::isfinite(soFar.loss)) saver.diverge(stats.epoch, "the loss is");
      stats.train = soFar;
      stats.train.accuracy.reset();
    };
    const auto report = [&](const RunStats& soFar) {
      record(soFar);
      if (callbacks.progress) callbacks.progress(stats, samples->size());
    };
    const auto planFor = [&](const BatchType& batch) -> Plan& {
      return state.trainingPlan(batch, *optimizer_);
    };
    record(
        Sweep{state, *samples, loaderOptions(*this, DatasetMode::train, state.epoch), planFor, report}.run());
    if (!state.weightsAreFinite()) saver.diverge(stats.epoch, "some weights are");
    state.epoch = stats.epoch;

    if (validation) {
      const RunStats& valid = stats.valid.emplace(evaluateOn(*this, DatasetMode::valid, *validation));
      const Best result{valid.accuracy.value_or(0), valid.loss};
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
