// The commands that work on a model.
#include <sys/resource.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/options.h"
#include "cli/output.h"
#include "engine/engine.h"
#include "formats/file.h"
#include "formats/npy.h"
#include "model/inspect.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

namespace fs = std::filesystem;

bool isCheckpoint(const Options& options) { return toLower(options.model).ends_with(".safetensors"); }

std::unique_ptr<Model> openModel(const Options& options) {
  std::vector<std::string> overrides = options.overrides;
  for (const auto& [key, value] : {std::pair("engine", options.engine),
                                   {"precision", options.precision},
                                   {"threads", options.threads},
                                   {"seed", options.seed},
                                   {"save_path", options.save}}) {
    if (!value.empty()) overrides.push_back(fmt::format("model.{}={}", key, value));
  }
  std::unique_ptr<Model> model = createModel();
  model->loadFromConfig(options.model, overrides);
  model->compile();
  std::set<std::string> chosen;
  for (const LayerGraph::Vertex& vertex : model->runner().network.graph().vertices) {
    const std::string name = vertex.layer->engine.valueOr(*model->engine);
    if ((name != "auto" && name != "gpu") || !chosen.insert(name).second) continue;
    const Context& context = Engine::Global().getRegisteredContext(name);
    note(fmt::format("engine: {} ({})", context.name, context.detail()));
  }
  return model;
}

/// With the weights given, else the checkpoint's own, else those at save_path.
std::unique_ptr<Model> openTrainedModel(const Options& options) {
  std::unique_ptr<Model> model = openModel(options);
  if (!options.weights.empty()) {
    model->load(options.weights);
  } else if (!isCheckpoint(options) && model->savePath.has() && fs::exists(*model->savePath)) {
    note("weights: " + model->savePath->string());
    model->load(*model->savePath);
  } else if (!isCheckpoint(options) && !model->weightNames().empty()) {
    warn("the weights are untrained; give --weights FILE");
  }
  return model;
}

/// The figures as fields, with `prefix` before each name.
Json fieldsOf(const std::string& prefix, const RunStats& stats) {
  Json fields{{prefix + "loss", stats.loss},
              {prefix + "accuracy", stats.accuracy ? Json(*stats.accuracy) : Json(nullptr)}};
  if (stats.meanAbsoluteError)
    fields.update(
        {{prefix + "mae", *stats.meanAbsoluteError}, {prefix + "rmse", *stats.rootMeanSquaredError}});
  fields[prefix + "samples"] = stats.samples;
  return fields;
}

std::string describe(const std::string& prefix, const RunStats& stats) {
  std::string text = fmt::format("{}loss {:.4g}", prefix, stats.loss);
  if (stats.accuracy) text += fmt::format("  {}accuracy {:.2f}%", prefix, 100 * *stats.accuracy);
  if (stats.meanAbsoluteError)
    text += fmt::format("  MAE {:.4g}  RMSE {:.4g}", *stats.meanAbsoluteError, *stats.rootMeanSquaredError);
  return text;
}

void printEpoch(const EpochStats& stats, int64_t epochs, bool json) {
  if (json) {
    Json line{{"epoch", stats.epoch},
              {"loss", stats.train.loss},
              {"samples", stats.train.samples},
              {"seconds", stats.train.seconds}};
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
  if (wasSaved || !options.weights.empty())
    model.load(wasSaved ? *model.savePath : fs::path(options.weights));
  if (!resume) return;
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

/// Throws unless writing there loses nothing but an earlier result.
void checkOutput(const std::string& path, const std::vector<std::string>& others) {
  checkWritable(path);
  std::error_code ignored;
  const auto isSame = [&](const std::string& other) {
    return fs::equivalent(other, path, ignored) ||
           fs::absolute(other).lexically_normal() == fs::absolute(path).lexically_normal();
  };
  if (std::ranges::any_of(others, isSame))
    throw InputError("--output {} would replace another file of this command; choose another name", path);
  if (fs::is_regular_file(path) && fs::file_size(path) > 0 &&
      !MappedFile(path).text().starts_with("\x93NUMPY")) {
    throw InputError("--output {} would replace a file that is not a .npy array; choose another name", path);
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

int64_t peakResidentBytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

void printProfile(const std::vector<Plan::Timing>& profile) {
  double total = 0;
  for (const Plan::Timing& timing : profile) total += timing.seconds;
  std::vector<std::vector<std::string>> rows{{"us", "share", "engine", "kernel", "layers"}};
  for (const Plan::Timing& timing : profile) {
    constexpr size_t widest = 60;
    const std::string layers = timing.layers.size() > widest
                                   ? timing.layers.substr(0, timing.layers.rfind(", ", widest)) + ", ..."
                                   : timing.layers;
    rows.push_back({fmt::format("{:.1f}", timing.seconds * 1e6),
                    fmt::format("{:.1f}%", 100 * timing.seconds / total), timing.engine, timing.kernel,
                    layers});
  }
  printTable("rrlll", rows);
}

}  // namespace

void train(const Options& options) {
  const std::unique_ptr<Model> model = openModel(options);
  prepareRun(*model, options);
  const bool tests = model->dataset(DatasetMode::test) != nullptr;
  if (tests) model->checkDataset(DatasetMode::test);  // Now, and not after hours of training.
  if (!model->savePath.has() && !model->saveBestPath.has())
    note("note: the weights will not be saved; give --save FILE to keep them");

  const auto progress = [&](const EpochStats& soFar, int64_t samples) {
    const RunStats& run = soFar.train;
    const double rate = static_cast<double>(run.samples) / run.seconds;
    showProgress(fmt::format("epoch {}/{}", soFar.epoch, *model->epochs),
                 static_cast<double>(run.samples) / static_cast<double>(samples),
                 fmt::format("loss {:.4f}  {} samples/s", run.loss, grouped(std::llround(rate))));
  };
  const auto epoch = [&](const EpochStats& stats) { printEpoch(stats, *model->epochs, options.json); };
  if (model->savePath.has()) catchInterrupts();
  const bool trained = !model->train({}, {progress, epoch, [] { return interrupted != 0; }}).empty();
  if (interrupted != 0)
    throw Error("interrupted. The run is saved in {}; go on with --resume", model->savePath->string());
  if (const Runner& state = model->runner(); state.epoch < *model->epochs) {
    note(fmt::format("stopped early: no validation result since epoch {} was better", state.best.epoch));
  } else if (!trained) {
    note(fmt::format("all {} epochs are done; raise model.epochs to train further", *model->epochs));
  }
  if (tests) {
    const RunStats stats = model->evaluate(DatasetMode::test);
    if (options.json) {
      printJson(fieldsOf("test_", stats));
    } else {
      print(describe("test ", stats));
    }
  }
  if (trained && model->savePath.has())
    (options.json ? note : print)("saved to " + model->savePath->string());
}

void eval(const Options& options) {
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const bool validates =
      model->dataset(DatasetMode::test) == nullptr && model->dataset(DatasetMode::valid) != nullptr;
  const RunStats stats = model->evaluate(validates ? DatasetMode::valid : DatasetMode::test);
  if (!std::isfinite(stats.loss)) throw Error("the model cannot be scored");
  if (options.json) {
    printJson(fieldsOf("", stats));
  } else {
    print(fmt::format("{}  on {} samples", describe("", stats), grouped(stats.samples)));
  }
}

void predict(const Options& options) {
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const size_t count = model->runner().network.resultShapes().size();
  if (options.outputs.size() != count)
    throw InputError("the model has {} outputs, so give --output that many times, not {}", count,
                     options.outputs.size());
  std::vector<std::string> taken = options.inputs;
  for (const std::string& path : options.outputs) {
    checkOutput(path, taken);
    taken.push_back(path);
  }
  std::vector<NamedArray> inputs;
  inputs.reserve(options.inputs.size());
  for (const std::string& path : options.inputs) inputs.push_back({path, readNpy(path)});
  const std::vector<Array> outputs = model->inferenceNamed(std::move(inputs));
  for (size_t i = 0; i < count; ++i) {
    const Dims& shape = outputs[i].shape();
    writeNpy(options.outputs[i], outputs[i]);
    if (!std::ranges::all_of(outputs[i].values<float>(), [](float value) { return std::isfinite(value); })) {
      warn(options.outputs[i] +
           " holds NaN or infinite values; look for such values in the inputs and the weights");
    }
    if (options.json) {
      printJson({{"output", options.outputs[i]}, {"shape", std::vector(shape.begin(), shape.end())}});
    } else {
      print(fmt::format("wrote {}, {}", options.outputs[i], toColonString(shape)));
    }
  }
}

void summary(const Options& options) {
  const Summary summary = summarize(*openModel(options));
  Json layers = Json::array();
  std::vector<std::vector<std::string>> rows{{"layer", "type", "engine", "output", "parameters"}};
  for (const Summary::Row& row : summary.layers) {
    rows.push_back({row.name, row.type, row.engine, toColonString(row.shape), grouped(row.parameters)});
    layers.push_back({{"name", row.name},
                      {"type", row.type},
                      {"engine", row.engine},
                      {"shape", std::vector(row.shape.begin(), row.shape.end())},
                      {"parameters", row.parameters}});
  }
  if (options.json) {
    printJson({{"parameters", summary.parameters},
               {"trainable_parameters", summary.trainable},
               {"layers", layers},
               {"memory_bytes", summary.memoryBytes}});
    return;
  }
  printTable("llllr", rows);
  print(
      fmt::format("\n{} parameters, {} trainable", grouped(summary.parameters), grouped(summary.trainable)));
  print(fmt::format("{:.1f} MiB planned for {}", mebibytes(summary.memoryBytes),
                    summary.training ? "a training step" : "inference"));
}

void bench(const Options& options) {
  const Benchmark result = benchmark(*openModel(options), !options.inference, options.profile);
  // A device's libraries hide what they hold, so there the figure is the plan's own.
  const double peak = mebibytes(result.onHost ? peakResidentBytes() : result.memoryBytes);
  if (options.json) {
    Json line{{"step_ms", result.stepSeconds * 1e3},
              {"setup_s", result.setupSeconds},
              {"peak_mib", peak},
              {"kernels", result.kernels}};
    for (const Plan::Timing& timing : result.profile) {
      line["profile"].push_back({{"kernel", timing.kernel},
                                 {"engine", timing.engine},
                                 {"layers", split(timing.layers, ',')},
                                 {"us", timing.seconds * 1e6}});
    }
    printJson(line);
    return;
  }
  if (options.profile) printProfile(result.profile);
  print(fmt::format("{:.4g} ms per step, {} kernels, {:.2f} s to set up, {:.1f} MiB at peak",
                    result.stepSeconds * 1e3, result.kernels, result.setupSeconds, peak));
}

void engines(const Options& options) {
  std::vector<std::vector<std::string>> rows{{"engine", "available", "detail"}};
  for (const Engine::Status& status : Engine::Global().list()) {
    rows.push_back({status.name, status.available ? "yes" : "no", status.detail});
    if (options.json)
      printJson({{"name", status.name}, {"available", status.available}, {"detail", status.detail}});
  }
  if (!options.json) printTable("lll", rows);
}

}  // namespace trestle::cli
