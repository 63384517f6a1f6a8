#include "cli/models.h"

#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "convert/convert.h"
#include "convert/onnx/onnx.h"
#include "convert/weights.h"
#include "engine/engine.h"
#include "formats/file.h"
#include "graph/lists.h"
#include "model/checkpoint.h"
#include "model/runner.h"

namespace trestle::cli {

namespace fs = std::filesystem;

namespace {

/// A line for each large file, which a log gets too, and a bar that moves by the mebibyte.
DownloadWatcher downloadProgress(const std::string& model) {
  return [model, shown = int64_t{0}](const std::string& file, int64_t done, int64_t total) mutable {
    if (done == 0 && total >> 20 > 0)
      note(fmt::format("downloading {} of {}, {:.0f} MiB", file, model, mebibytes(total)));
    if (std::exchange(shown, done >> 20) >= done >> 20) return;
    showProgress(file, total > 0 ? mebibytes(done) / mebibytes(total) : 0,
                 {fmt::format("{} MiB", done >> 20)});
  };
}

bool isForeign(const Options& options) {
  if (isForeignWeights(options.weights)) return true;
  if (!options.renames.empty() || !options.layout.empty() || options.listsWeights) {
    throw InputError(
        "{} has Trestle's own names; --rename, --layout and --list-weights are for other frameworks' files",
        options.weights);
  }
  return false;
}

LoadReport loadForeign(Model& model, const Options& options) {
  WeightOptions how{options.renames, options.partial};
  if (!options.layout.empty())
    how.layout = options.layout == "out-in" ? MatrixLayout::outIn : MatrixLayout::inOut;
  const WeightReport report = loadWeights(model, options.weights, how);
  for (size_t i = 0; options.listsWeights && i < report.matched.size(); ++i)
    note(fmt::format("{} from {}", report.matched[i], report.sources[i]));
  return static_cast<const LoadReport&>(report);
}

}  // namespace

bool isCheckpoint(const Options& options) { return toLower(options.model).ends_with(".safetensors"); }

std::unique_ptr<Model> openModel(const Options& options) {
  if (toLower(options.save).ends_with(".gguf"))
    throw InputError("--save {}: save a .safetensors checkpoint, and then convert it", options.save);
  if (toLower(options.weights).ends_with(".gguf"))
    throw InputError("--weights {}: a GGUF file is a whole model; give it as MODEL", options.weights);
  std::vector<std::string> overrides = options.overrides;
  for (const auto& [key, value] : {std::pair("engine", options.engine),
                                   {"precision", options.precision},
                                   {"threads", options.threads},
                                   {"seed", options.seed},
                                   {"save_path", options.save}}) {
    if (!value.empty()) overrides.push_back(fmt::format("model.{}={}", key, value));
  }
  std::unique_ptr<Model> model = loadModel(options.model, overrides, downloadProgress(options.model));
  clearProgress();
  fitOnnxInputs(*model, joined(options.inputs, options.moreInputs));
  model->reinitialize();  // A checkpoint was compiled to load it, perhaps for other sizes.
  std::set<std::string> chosen;
  for (const LayerGraph::Vertex& vertex : model->runner().network.graph().vertices) {
    const std::string name = vertex.layer->engine.valueOr(*model->engine);
    if ((name != "auto" && name != "gpu") || !chosen.insert(name).second) continue;
    const Context& context = Engine::Global().getRegisteredContext(name);
    note(fmt::format("engine: {} ({})", context.name, context.detail()));
  }
  return model;
}

std::unique_ptr<Model> openTrainedModel(const Options& options) {
  std::unique_ptr<Model> model = openModel(options);
  const bool hasWeights = isCheckpoint(options) || isImported(options.model);
  if (!options.weights.empty() && (isForeign(options) || options.partial)) {
    loadToFineTune(*model, options);
  } else if (!options.weights.empty()) {
    model->load(options.weights);
  } else if (!hasWeights && model->savePath.has() && fs::exists(*model->savePath)) {
    note("weights: " + model->savePath->string());
    model->load(*model->savePath);
  } else if (!hasWeights && !model->weightNames().empty()) {
    warn("the weights are untrained; give --weights FILE");
  }
  return model;
}

void loadToFineTune(Model& model, const Options& options) {
  const LoadReport report =
      isForeign(options) ? loadForeign(model, options) : loadMatching(model, options.weights);
  note(fmt::format("weights from {}: {}", options.weights, toString(report)));
}

void checkNewFile(const std::string& path) {
  checkWritable(path);
  if (fs::exists(path)) throw InputError("{} is already there; remove it, or choose another name", path);
}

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

}  // namespace trestle::cli
