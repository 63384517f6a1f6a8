#include "model/checkpoint.h"

#include <set>

#include "data/classes.h"
#include "engine/variable.h"
#include "formats/description_json.h"
#include "formats/file.h"
#include "formats/ini.h"
#include "formats/mapped_safetensors.h"
#include "formats/nntrainer_bin.h"
#include "formats/safetensors.h"
#include "layers/embedded.h"
#include "model/coded_weight.h"
#include "model/fp8.h"
#include "model/runner.h"
#include "model/surgery.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// A file's contents, matched to the model but not yet applied.
struct Loaded {
  std::vector<std::pair<Variable*, Array>> values;
  /// Those that need no conversion, and are copied straight from the file.
  std::vector<std::pair<Variable*, StoredTensor>> mapped;
  std::vector<std::pair<const Weight*, CodedWeight>> codes;
  int64_t epoch = 0;
  int64_t position = 0;
  int64_t step = 0;
  Best best;
  DataProfile profile;
};

bool usesAdam(const Model& model) {
  return model.optimizer() != nullptr && model.optimizer()->getType() == "adam" &&
         model.optimizer()->groups().empty();
}

/// nntrainer keeps moments for the base weights of LoRA too, though it does not train them.
bool hasMoments(Model& model, const Weight& weight) {
  return weight.spec.hasGradient && *model.runner().network.layerAt(weight.layer).trainable;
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
  const Dataset* set = model.dataset(DatasetMode::train).get();
  if (runner.profile.scales() &&
      (set == nullptr || !(set->normalize.has() || set->mean.has() || set->deviation.has())))
    warn(path.string() +
         " cannot keep the normalisation that the weights came with; save them as .safetensors");
  BinFile file;
  for (const Weight* weight : runner.network.weights())
    file.weights.push_back(runner.read(*weight->variable));
  if (const int64_t step = runner.stepsTaken(); step > 0) {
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
    const Setting* type = section.find("type");
    const bool labelsAreColumns = type != nullptr && toLower(type->value) == "csv";
    for (Setting& setting : section.settings) {
      const bool isPath = setting.key.ends_with("path") || (setting.key == "labels" && !labelsAreColumns);
      if (isReservedSection(section.name) ? isPath : setting.key == "model_path")
        setting.value = relocated(setting, fs::absolute(file).parent_path());
    }
  }
  return description;
}

/// Moves into the file what layers have read from other files.
void embed(Model& model, Description& description, TensorFile& file) {
  const Network& network = model.runner().network;
  auto section = description.end() - std::ssize(model.layers());
  for (int number = 0; number < std::ssize(model.layers()); ++number, ++section) {
    const auto* embedded = dynamic_cast<const Embedded*>(model.layers()[number].get());
    if (embedded == nullptr) continue;
    const std::string owner = model.layers()[network.ownerOfWeights(number)]->getName();
    std::erase_if(section->settings, [](const Setting& setting) { return setting.key == "model_path"; });
    section->set({"stored_as", owner});
    if (network.ownerOfWeights(number) != number) continue;
    const std::string bytes = embedded->structure();
    file.tensors.push_back(
        {structureName(owner), Array({std::ssize(bytes)}, std::vector<uint8_t>(bytes.begin(), bytes.end()))});
  }
}

void saveSafetensors(Model& model, const fs::path& path) {
  Runner& runner = model.runner();
  const int64_t step = runner.stepsTaken();
  TensorFile file{{},
                  {{"trestle_format", runner.profile.scales() ? "2" : "1"},
                   {"epoch", std::to_string(runner.epoch)},
                   {"position", std::to_string(runner.position)},
                   {"step", std::to_string(step)}}};
  Description description = portable(model.description(), path);
  embed(model, description, file);
  file.metadata["description"] = toJson(description);
  if (runner.profile.isKnown()) file.metadata["data"] = toJson(runner.profile);
  if (std::isfinite(runner.best.loss)) {
    file.metadata["best_accuracy"] = fmt::format("{}", runner.best.accuracy);
    file.metadata["best_epoch"] = std::to_string(runner.best.epoch);
    file.metadata["best_loss"] = fmt::format("{}", runner.best.loss);
  }
  for (const Weight* weight : runner.network.weights()) {
    if (const CodedWeight* codes = runner.network.codesOf(*weight)) {
      codes->addTo(file, weight->variable->name);
      file.metadata["trestle_format"] = "3";
    } else {
      file.tensors.push_back({weight->variable->name, runner.read(*weight->variable)});
    }
  }
  for (Variable* range : runner.network.ranges()) file.tensors.push_back({range->name, runner.read(*range)});
  for (Variable* slot : step > 0 ? trainingVariables(model) : std::vector<Variable*>{})
    file.tensors.push_back({slot->name, runner.read(*slot)});
  writeSafetensors(path, file);
}

template <class T>
T metadata(const Metadata& file, const fs::path& path, const std::string& key, const Kind<T>& kind,
           T fallback) {
  const auto found = file.find(key);
  if (found == file.end()) return fallback;
  if (const std::optional<T> value = kind.parse({key, found->second})) return *value;
  throw InputError("{}: its '{}' is '{}'; expected {}", path.string(), key, found->second, kind.expected);
}

/// 0 for a safetensors file that another program wrote.
int64_t versionOf(const Metadata& file, const fs::path& path) {
  const auto version = metadata<int64_t>(file, path, "trestle_format", kinds::integer(1), 0);
  if (version > checkpointVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade Trestle",
                     path.string(), version, checkpointVersion);
  }
  return version;
}

/// The file's profile under this model's names: the only input or label may have been renamed. Whatever does
/// not fit is an error if `strict`, and otherwise dropped.
DataProfile profileIn(const Metadata& file, const fs::path& path, const Network& network, bool strict) {
  if (versionOf(file, path) == 0 || !file.contains("data")) return {};
  const DataProfile stored = namingFile(path, [&] { return profileFromJson(file.at("data")); });
  DataProfile profile{.labels = stored.labels};
  for (const Field& input : network.inputFields()) {
    const bool only = stored.inputs.size() == 1 && network.inputFields().size() == 1;
    const FieldProfile& own = only ? stored.inputs.begin()->second : stored.of(input);
    const bool fits =
        own.scaling.fits(input.shape) && (only || stored.inputs.contains(input.name) || !stored.scales());
    if (!fits && strict)
      throw InputError("{}: its normalisation does not fit {}", path.string(), toString(input));
    profile.edit(input) = fits ? own : FieldProfile{};
  }
  for (const Field& label : network.labelFields()) {
    const bool only = stored.labels.size() == 1 && network.heads().size() == 1;
    const FieldProfile& own = only ? stored.labels.begin()->second : stored.of(label);
    if (only) profile.labels.clear();
    profile.edit(label) = std::ssize(own.names.classes) <= classCount(label) ? own : FieldProfile{};
  }
  return profile;
}

std::string layerOf(const std::string& weight) { return weight.substr(0, weight.find(':')); }

/// Optimizer state has a third part to its name.
bool isWeightName(const std::string& name) { return std::ranges::count(name, ':') < 2; }

bool fits(const Variable& variable, const TensorType& given) {
  return squeeze(given.shape) == squeeze(variable.type.shape) &&
         (isFloat(variable.type.dtype) ? isFloat(given.dtype) : given.dtype == variable.type.dtype);
}

std::map<std::string, CodedWeight> codesIn(const Metadata& file,
                                           const std::map<std::string, StoredTensor>& tensors,
                                           const fs::path& path) {
  if (versionOf(file, path) < 3) return {};
  return namingFile(path, [&] { return findCodedWeights(tensors); });
}

Loaded loadSafetensors(Model& model, const fs::path& path) {
  Metadata file;
  std::map<std::string, StoredTensor> arrays = mapSafetensors(path, &file);
  std::map<std::string, CodedWeight> codes = codesIn(file, arrays, path);
  Loaded loaded{.profile = profileIn(file, path, model.runner().network, true)};
  if (versionOf(file, path) > 0) {
    loaded.epoch = metadata<int64_t>(file, path, "epoch", kinds::integer(0), 0);
    loaded.position = metadata<int64_t>(file, path, "position", kinds::integer(0), 0);
    loaded.step = metadata<int64_t>(file, path, "step", kinds::integer(0), 0);
    loaded.best = {metadata(file, path, "best_accuracy", kinds::number(), Best{}.accuracy),
                   metadata(file, path, "best_loss", kinds::number(), Best{}.loss),
                   metadata(file, path, "best_epoch", kinds::integer(0), loaded.epoch)};
  }
  const auto match = [&](Variable& variable) {
    const auto found = arrays.extract(variable.name);
    if (found.empty()) return false;
    const StoredTensor& tensor = found.mapped();
    checkFits(variable, {tensor.format->dtype, tensor.shape}, path.string());
    if (tensor.liesAs(variable.type.dtype)) {
      loaded.mapped.emplace_back(&variable, tensor);
    } else {
      loaded.values.emplace_back(&variable, namingFile(path, [&] { return tensor.decode(); }));
    }
    return true;
  };
  std::vector<std::string> missing;
  for (const Weight* weight : model.runner().network.weights()) {
    const Variable& variable = *weight->variable;
    if (const auto own = codes.extract(variable.name)) {
      if (own.mapped().shape != variable.type.shape)
        checkFits(variable, own.mapped().values().type(), path.string());
      loaded.codes.emplace_back(weight, own.mapped());
    } else if (!match(*weight->variable)) {
      missing.push_back(variable.name);
    }
  }
  for (Variable* range : model.runner().network.ranges()) match(*range);
  // Which units a model has is known only once a step has been planned.
  const std::string unit = fmt::format("run:{}:", fp8Owner);
  for (const auto& [name, array] : arrays) {
    if (name.starts_with(unit) && *model.precision == "fp8")
      model.runner().state.number(fp8Owner, name.substr(unit.size()), DType::f32, 0);
  }
  for (Variable* slot : trainingVariables(model)) match(*slot);

  std::vector<std::string> unused;
  for (const auto& entry : arrays) {
    if (isWeightName(entry.first)) unused.push_back(entry.first);
  }
  for (const auto& entry : codes) unused.push_back(entry.first);
  if (!missing.empty()) {
    throw InputError("{} lacks these weights: {}{}", path.string(), join(missing),
                     unused.empty() ? "" : "; it has these instead: " + join(unused));
  }
  if (!unused.empty())
    warn(fmt::format("{} has weights that the model does not use: {}", path.string(), join(unused)));
  return loaded;
}

/// A layer stands for all its weights, unless it is among the `divided`.
std::string byLayer(const std::vector<std::string>& names, const std::set<std::string>& divided) {
  std::vector<std::string> parts;
  for (const std::string& name : names) {
    const std::string layer = layerOf(name);
    const std::string& part = divided.contains(layer) ? name : layer;
    if (std::ranges::find(parts, part) == parts.end()) parts.push_back(part);
  }
  return join(parts);
}

}  // namespace

void checkFits(const Variable& variable, const TensorType& given, const std::string& source) {
  if (!fits(variable, given)) {
    throw InputError("{}: {} is {}, but the model needs {}", source, variable.name, toString(given),
                     toString(variable.type));
  }
}

Description portableDescription(const Model& model, const fs::path& file) {
  return portable(model.description(), file);
}

void saveCheckpoint(Model& model, const fs::path& path, bool asBin) {
  (asBin ? saveBin : saveSafetensors)(model, path);
}

void loadCheckpoint(Model& model, const fs::path& path, bool asBin) {
  const Loaded loaded = asBin ? loadBin(model, path) : loadSafetensors(model, path);
  Runner& runner = model.runner();
  runner.restart();
  for (Variable* range : runner.network.ranges()) runner.clear(*range);
  for (const auto& [variable, values] : loaded.values) runner.write(*variable, values);
  for (const auto& [variable, tensor] : loaded.mapped)
    variable->write(runner.runtime.stream(variable->context), tensor.bytes.data());
  for (const auto& [weight, codes] : loaded.codes) runner.write(*weight, codes);
  runner.write(runner.network.step(), Array({}, std::vector{loaded.step}));
  runner.epoch = loaded.epoch;
  runner.position = loaded.position;
  runner.best = loaded.best;
  runner.profile = loaded.profile;
  std::set<const Variable*> found;
  for (const auto& entry : loaded.values) found.insert(entry.first);
  for (const auto& entry : loaded.mapped) found.insert(entry.first);
  runner.lacksOptimizerState =
      loaded.step > 0 && !std::ranges::all_of(optimizerVariables(model),
                                              [&](const Variable* slot) { return found.contains(slot); });
}

LoadReport loadMatching(Model& model, const fs::path& path) {
  Runner& runner = model.runner();
  if (endingOf(path) == ".bin") {
    model.load(path);
    runner.restart();
    return {.matched = model.weightNames()};
  }
  TensorFile file;
  const std::map<std::string, StoredTensor> stored = mapSafetensors(path, &file.metadata);
  namingFile(path, [&] {
    for (const auto& [name, tensor] : stored) file.tensors.push_back({name, tensor.decode()});
  });
  for (const auto& [name, codes] : codesIn(file.metadata, stored, path))
    file.tensors.push_back({name, codes.values()});
  DataProfile profile = profileIn(file.metadata, path, runner.network, false);
  std::map<std::string, const Array*> arrays;
  for (const auto& [name, array] : file.tensors) arrays[name] = &array;

  LoadReport report;
  for (const Weight* weight : runner.network.weights()) {
    const Variable& variable = *weight->variable;
    const auto found = arrays.find(variable.name);
    const bool matches = found != arrays.end() && fits(variable, found->second->type());
    (matches ? report.matched : report.fresh).push_back(variable.name);
    if (matches || found == arrays.end()) continue;
    report.skipped.push_back(
        {variable.name, fmt::format("the file has {}, the model {}", toString(found->second->type()),
                                    toString(variable.type))});
  }
  const std::vector<std::string> names = model.weightNames();
  for (const auto& [name, array] : file.tensors) {
    if (isWeightName(name) && std::ranges::count(names, name) == 0)
      report.skipped.push_back({name, "not in the model"});
  }
  if (report.matched.empty())
    throw InputError("no weight in {} fits the model by name and shape: {}", path.string(), toString(report));
  warnOfFrozen(runner.network, report.fresh);

  for (const std::string& name : report.matched) model.setWeight(name, *arrays[name]);
  for (Variable* range : runner.network.ranges()) {
    const bool matches = arrays.contains(range->name) && fits(*range, arrays[range->name]->type());
    matches ? runner.write(*range, *arrays[range->name]) : runner.clear(*range);
  }
  runner.restart();
  runner.lacksOptimizerState = false;
  // The names of the classes belong to the old head, and hold only if it is whole and still comes last.
  if (!report.skipped.empty() || layerOf(report.matched.back()) != layerOf(names.back()))
    profile.labels.clear();
  runner.profile = std::move(profile);
  return report;
}

std::string toString(const LoadReport& report) {
  std::set<std::string> matchedLayers;
  std::set<std::string> divided;
  for (const std::string& name : report.matched) matchedLayers.insert(layerOf(name));
  for (const std::string& name : report.fresh) {
    if (matchedLayers.contains(layerOf(name))) divided.insert(layerOf(name));
  }
  std::string text = fmt::format("{} matched, {} skipped, {} new", report.matched.size(),
                                 report.skipped.size(), report.fresh.size());
  if (!report.matched.empty()) text += "\n  matched: " + byLayer(report.matched, divided);
  for (const auto& [name, reason] : report.skipped) text += fmt::format("\n  skipped: {} ({})", name, reason);
  if (!report.fresh.empty()) text += "\n  new: " + byLayer(report.fresh, divided);
  return text;
}

bool holdsBest(const fs::path& path, const Best& best) {
  try {
    return std::isfinite(best.loss) &&
           metadata(readSafetensorsMetadata(path), path, "best_loss", kinds::number(), HUGE_VAL) == best.loss;
  } catch (const InputError&) {
    return false;
  }
}

Description readDescription(const fs::path& path) {
  const Metadata file = readSafetensorsMetadata(path);
  if (versionOf(file, path) == 0 || !file.contains("description")) {
    throw InputError(
        "{} holds only weights; give the model's INI file, and this as its weights, or a Hugging Face "
        "model's folder",
        path.string());
  }
  const Origin origin{path.string(), path.parent_path()};
  Description description = descriptionFromJson(file.at("description"), origin);
  for (Section& section : description) {
    if (section.find("stored_as") != nullptr) section.set({"model_path", path.filename().string(), origin});
  }
  return description;
}

}  // namespace trestle
