#include "model/checkpoint.h"

#include <set>

#include "engine/variable.h"
#include "formats/description_json.h"
#include "formats/ini.h"
#include "formats/nntrainer_bin.h"
#include "formats/safetensors.h"
#include "model/runner.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// A file's contents, matched to the model but not yet applied.
struct Loaded {
  std::vector<std::pair<Variable*, Array>> values;
  int64_t epoch = 0;
  int64_t position = 0;
  int64_t step = 0;
  Best best;
};

bool isBin(const fs::path& path) { return toLower(path.extension().string()) == ".bin"; }
bool usesAdam(const Model& model) {
  return model.optimizer() != nullptr && model.optimizer()->getType() == "adam";
}
int64_t stepOf(Runner& runner) { return runner.read(runner.network.step()).values<int64_t>()[0]; }

/// nntrainer keeps moments for the base weights of LoRA too, though it does not train them.
bool hasMoments(Model& model, const Weight& weight) {
  return weight.spec.hasGradient && *model.runner().network.graph().vertices[weight.layer].layer->trainable;
}

std::vector<Variable*> momentsOf(Model& model) {
  std::vector<Variable*> moments;
  for (const Weight* weight : model.runner().network.weights()) {
    if (!usesAdam(model) || !hasMoments(model, *weight)) continue;
    for (const char* name : {"m", "v"}) moments.push_back(model.runner().state.slot(*weight, name).get());
  }
  return moments;
}

void saveBin(Model& model, const fs::path& path) {
  Runner& runner = model.runner();
  BinFile file;
  for (const Weight* weight : runner.network.weights())
    file.weights.push_back(runner.read(*weight->variable));
  if (const int64_t step = stepOf(runner); step > 0) {
    file.progress.emplace(runner.epoch, std::min<int64_t>(step, UINT32_MAX));
    file.adamMarker = usesAdam(model);
    for (Variable* slot : momentsOf(model)) file.moments.push_back(runner.read(*slot));
  }
  writeBin(path, file);
}

Loaded loadBin(Model& model, const fs::path& path) {
  const std::vector<const Weight*>& weights = model.runner().network.weights();
  std::vector<Dims> shapes;
  std::vector<bool> trained;
  for (const Weight* weight : weights) {
    shapes.push_back(weight->spec.shape);
    trained.push_back(hasMoments(model, *weight));
  }
  BinFile file = readBin(path, shapes, trained);
  Loaded loaded;
  for (size_t i = 0; i < weights.size(); ++i)
    loaded.values.emplace_back(weights[i]->variable.get(), std::move(file.weights[i]));
  const std::vector<Variable*> slots = momentsOf(model);
  for (size_t i = 0; usesAdam(model) && i < file.moments.size(); ++i)
    loaded.values.emplace_back(slots[i], std::move(file.moments[i]));
  if (file.progress) std::tie(loaded.epoch, loaded.step) = *file.progress;
  return loaded;
}

/// A data set's paths as seen from `folder`, so that they hold when the checkpoint is opened from elsewhere.
std::string relocated(const Setting& setting, const fs::path& folder) {
  const auto resolve = [&](const std::string& text) {
    return kinds::inputPath().parse({"", text, setting.origin}).value_or(text);
  };
  std::error_code ignored;
  std::vector<std::string> paths =
      fs::exists(resolve(setting.value), ignored) ? std::vector{setting.value} : split(setting.value, ',');
  for (std::string& path : paths) {
    if (fs::path(path).is_relative())
      path = fs::proximate(fs::absolute(resolve(path)), folder, ignored).string();
  }
  return join(paths, ",");
}

/// Without what belongs to one run on one machine: where it saved, its default engine and its threads.
Description portable(Description description, const fs::path& file) {
  for (Section& section : description) {
    if (section.name == "model") {
      std::erase_if(section.settings, [](const Setting& setting) {
        return setting.key.starts_with("save_") || setting.key == "continue_train" ||
               setting.key == "engine" || setting.key == "threads";
      });
    }
    for (Setting& setting : section.settings) {
      if (isReservedSection(section.name) && (setting.key == "path" || setting.key == "labels")) {
        setting.value = relocated(setting, fs::absolute(file).parent_path());
      }
    }
  }
  return description;
}

void saveSafetensors(Model& model, const fs::path& path) {
  Runner& runner = model.runner();
  const int64_t step = stepOf(runner);
  TensorFile file{{},
                  {{"trestle_format", std::to_string(checkpointVersion)},
                   {"description", toJson(portable(model.description(), path))},
                   {"epoch", std::to_string(runner.epoch)},
                   {"position", std::to_string(runner.position)},
                   {"step", std::to_string(step)}}};
  if (std::isfinite(runner.best.loss)) {
    file.metadata["best_accuracy"] = fmt::format("{}", runner.best.accuracy);
    file.metadata["best_epoch"] = std::to_string(runner.best.epoch);
    file.metadata["best_loss"] = fmt::format("{}", runner.best.loss);
  }
  for (const Weight* weight : runner.network.weights())
    file.tensors.push_back({weight->variable->name, runner.read(*weight->variable)});
  for (Variable* slot : step > 0 ? trainingVariables(model) : std::vector<Variable*>{})
    file.tensors.push_back({slot->name, runner.read(*slot)});
  writeSafetensors(path, file);
}

template <class T>
T metadata(const TensorFile& file, const fs::path& path, const std::string& key, const Kind<T>& kind,
           T fallback) {
  const auto found = file.metadata.find(key);
  if (found == file.metadata.end()) return fallback;
  if (const std::optional<T> value = kind.parse({key, found->second})) return *value;
  throw InputError("{}: its '{}' is '{}'; expected {}", path.string(), key, found->second, kind.expected);
}

/// 0 for a safetensors file that another program wrote.
int64_t versionOf(const TensorFile& file, const fs::path& path) {
  const auto version = metadata<int64_t>(file, path, "trestle_format", kinds::integer(1), 0);
  if (version > checkpointVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade Trestle",
                     path.string(), version, checkpointVersion);
  }
  return version;
}

Loaded loadSafetensors(Model& model, const fs::path& path) {
  TensorFile file = readSafetensors(path);
  Loaded loaded;
  if (versionOf(file, path) > 0) {
    loaded.epoch = metadata<int64_t>(file, path, "epoch", kinds::integer(0), 0);
    loaded.position = metadata<int64_t>(file, path, "position", kinds::integer(0), 0);
    loaded.step = metadata<int64_t>(file, path, "step", kinds::integer(0), 0);
    loaded.best = {metadata(file, path, "best_accuracy", kinds::number(), Best{}.accuracy),
                   metadata(file, path, "best_loss", kinds::number(), Best{}.loss),
                   metadata(file, path, "best_epoch", kinds::integer(0), loaded.epoch)};
  }
  std::map<std::string, Array> arrays;
  for (NamedArray& tensor : file.tensors) arrays.emplace(tensor.name, std::move(tensor.array));
  const auto match = [&](Variable& variable) {
    auto found = arrays.extract(variable.name);
    if (found.empty()) return false;
    checkFits(variable, found.mapped(), path.string());
    loaded.values.emplace_back(&variable, std::move(found.mapped()));
    return true;
  };
  std::vector<std::string> missing;
  for (const Weight* weight : model.runner().network.weights()) {
    if (!match(*weight->variable)) missing.push_back(weight->variable->name);
  }
  for (Variable* slot : trainingVariables(model)) match(*slot);

  std::vector<std::string> unused;
  for (const auto& entry : arrays) {
    if (std::ranges::count(entry.first, ':') < 2)
      unused.push_back(entry.first);  // Not another optimizer's state.
  }
  if (!missing.empty()) {
    throw InputError("{} lacks these weights: {}{}", path.string(), join(missing),
                     unused.empty() ? "" : "; it has these instead: " + join(unused));
  }
  if (!unused.empty())
    warn(fmt::format("{} has weights that the model does not use: {}", path.string(), join(unused)));
  return loaded;
}

Dims squeezed(const Dims& shape) {
  Dims result;
  for (const int64_t size : shape) {
    if (size != 1) result.push_back(size);
  }
  return result;
}

}  // namespace

void checkFits(const Variable& variable, const Array& values, const std::string& source) {
  if (squeezed(values.shape()) != squeezed(variable.type.shape) || !isFloat(values.dtype())) {
    throw InputError("{}: {} is {}, but the model needs {}", source, variable.name, toString(values.type()),
                     toString(variable.type));
  }
}

void saveCheckpoint(Model& model, const fs::path& path) {
  (isBin(path) ? saveBin : saveSafetensors)(model, path);
}

void loadCheckpoint(Model& model, const fs::path& path) {
  const Loaded loaded = isBin(path) ? loadBin(model, path) : loadSafetensors(model, path);
  Runner& runner = model.runner();
  runner.restart();
  for (const auto& [variable, values] : loaded.values) runner.write(*variable, values);
  runner.write(runner.network.step(), Array({}, std::vector{loaded.step}));
  runner.epoch = loaded.epoch;
  runner.position = loaded.position;
  runner.best = loaded.best;
  std::set<const Variable*> found;
  for (const auto& entry : loaded.values) found.insert(entry.first);
  runner.lacksOptimizerState =
      loaded.step > 0 && !std::ranges::all_of(optimizerVariables(model),
                                              [&](const Variable* slot) { return found.contains(slot); });
}

bool holdsBest(const fs::path& path, const Best& best) {
  try {
    return std::isfinite(best.loss) &&
           metadata(readSafetensors(path), path, "best_loss", kinds::number(), HUGE_VAL) == best.loss;
  } catch (const InputError&) {
    return false;
  }
}

Description readDescription(const fs::path& path) {
  TensorFile file = readSafetensors(path);
  if (versionOf(file, path) == 0 || !file.metadata.contains("description")) {
    throw InputError("{} holds only weights; give the model's INI file, and this as its weights",
                     path.string());
  }
  return descriptionFromJson(file.metadata["description"], {path.string(), path.parent_path()});
}

}  // namespace trestle
