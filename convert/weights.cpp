#include "convert/weights.h"

#include "convert/keras.h"
#include "convert/renames.h"
#include "convert/weight_forms.h"
#include "convert/weight_source.h"
#include "engine/variable.h"
#include "formats/file.h"
#include "formats/safetensors.h"
#include "formats/torch_file.h"
#include "graph/lists.h"
#include "model/runner.h"
#include "model/surgery.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// Case and the kind of separator do not count.
std::string canonical(const std::string& name) {
  std::string text = toLower(name);
  std::ranges::replace_if(text, [](char c) { return c == '_' || c == '/'; }, '.');
  return text;
}

std::string nameIn(const Layer& layer, const std::string& own) {
  return own.empty() ? layer.getName() : layer.getName() + "." + own;
}

std::string listed(const std::vector<std::string>& lines) {
  constexpr size_t most = 12;
  return "\n  " + join(part(lines, 0, most), "\n  ") +
         (lines.size() > most ? fmt::format("\n  and {} more", lines.size() - most) : "");
}

std::shared_ptr<const float> floatsOf(const StoredTensor& tensor) {
  if (tensor.liesAs(DType::f32)) return {tensor.file, reinterpret_cast<const float*>(tensor.bytes.data())};
  const auto wide = std::make_shared<const Array>(tensor.decode().to(DType::f32));
  return {wide, wide->values<float>().data()};
}

WeightSource openSource(const fs::path& path) {
  refuseSavedModel(path);
  if (isKerasFile(path)) return readKerasWeights(path);
  WeightSource source{path.string()};
  for (const auto& entry : isTorchFile(path) ? mapTorchFile(path) : mapSafetensors(path)) {
    const StoredTensor& tensor = entry.second;
    source.tensors[entry.first] = {{tensor.format->dtype, tensor.shape},
                                   [tensor] { return floatsOf(tensor); }};
  }
  source.isFromTorch = isTorchFile(path) || readSafetensorsMetadata(path)["format"] == "pt";
  return source;
}

/// Finds each weight's tensor, and reads none.
class Matcher {
 public:
  struct Pair {
    const Weight* weight;
    WeightForm form;
    /// Their names in the file.
    std::string tensor;
    std::string added;
  };

  Matcher(const Network& network, const WeightSource& source, const WeightOptions& options)
      : network_(network), source_(source), layout_(options.layout) {
    rename(options.renames);
    if (layout_ == MatrixLayout::deduced) deduceLayout();
    for (const Weight* weight : network.weights()) match(*weight);
    for (const auto& [key, name] : names_) {
      if (takers_.contains(name)) continue;
      report.skipped.push_back({name, misfits_.contains(name) ? misfits_[name] : "not in the model"});
    }
    checkSquares();
  }

  std::vector<Pair> pairs;
  WeightReport report;
  /// For each of the report's `fresh`, a name under which it would have been found.
  std::vector<std::string> sought;

 private:
  const Layer& layerOf(const Weight& weight) const { return network_.layerAt(weight.layer); }

  bool startsLayer(const std::string& prefix) const {
    return std::ranges::any_of(network_.graph().vertices, [&](const LayerGraph::Vertex& vertex) {
      return canonical(vertex.layer->getName() + ".").starts_with(canonical(prefix));
    });
  }

  void rename(const std::vector<std::string>& rules) {
    // What training scripts, DataParallel and torch.compile put around a state dict, and beside it.
    std::vector<std::string> wrappers{"state_dict.", "model_state_dict.", "model.", "module.", "_orig_mod."};
    std::vector<std::string> others{"optimizer.", "optimizer_state_dict.", "optimizer_states."};
    for (auto* prefixes : {&wrappers, &others})
      std::erase_if(*prefixes, [&](const std::string& prefix) { return startsLayer(prefix); });

    Renames renames(rules);
    std::vector<std::string> all;
    for (const auto& entry : source_.tensors) {
      std::string name = all.emplace_back(entry.first);
      const auto starts = [&](const std::string& prefix) { return name.starts_with(prefix); };
      std::optional<std::string> renamed = renames.apply(name);
      for (size_t depth = 0; !renamed && depth < wrappers.size() && std::ranges::any_of(wrappers, starts);
           ++depth) {
        name.erase(0, name.find('.') + 1);
        renamed = renames.apply(name);
      }
      name = renamed.value_or(name);
      if (name.empty() || name.ends_with("num_batches_tracked") || std::ranges::any_of(others, starts))
        continue;
      if (const auto [other, isNew] = names_.emplace(canonical(name), entry.first); !isNew)
        throw InputError("{} and {} both stand for {}; rename one", other->second, entry.first, name);
    }
    renames.checkAllUsed(all);
  }

  /// Empty if the file has none.
  std::string find(const Weight& weight, const std::string& own) const {
    const auto found = names_.find(canonical(nameIn(layerOf(weight), own)));
    return found == names_.end() ? "" : found->second;
  }

  const TensorType& typeOf(const std::string& name) const { return source_.tensors.at(name).type; }

  static bool isSquare(const WeightForm& form) {
    return form.stored.size() == 2 && form.stored[0] == form.stored[1] && form.stored[0] > 1;
  }

  void deduceLayout() {
    for (const Weight* weight : network_.weights()) {
      for (const WeightForm& form : formsOf(network_, *weight)) {
        const std::string name = find(*weight, form.name);
        if (form.layout == MatrixLayout::deduced || name.empty() || form.stored[0] == form.stored[1])
          continue;
        if (form.fits(typeOf(name).shape)) witnesses_.emplace(form.layout, name);
      }
    }
    if (witnesses_.size() > 1) {
      throw InputError(
          "{} is [outputs, inputs], but {} is [inputs, outputs]; check the layers' sizes, or "
          "rename the `weight` of each such matrix to `kernel`",
          witnesses_[MatrixLayout::outIn], witnesses_[MatrixLayout::inOut]);
    }
    isGuess_ = witnesses_.empty();
    layout_ = isGuess_ ? MatrixLayout::outIn : witnesses_.begin()->first;
  }

  void match(const Weight& weight) {
    const std::vector<WeightForm> forms = formsOf(network_, weight);
    for (const WeightForm& form : forms) {
      if (form.layout != MatrixLayout::deduced && form.layout != layout_) continue;
      const Pair pair{&weight, form, find(weight, form.name),
                      form.added.empty() ? "" : find(weight, form.added)};
      if (pair.tensor.empty() || pair.added.empty() != form.added.empty()) continue;
      if (!fits(pair, pair.tensor) || (!pair.added.empty() && !fits(pair, pair.added))) continue;
      for (const std::string& name : {pair.tensor, pair.added}) {
        if (!name.empty() && takers_.emplace(name, weight.layer).first->second != weight.layer)
          throw InputError("{} fits two layers; give {} another name", name, layerOf(weight).label());
      }
      pairs.push_back(pair);
      report.matched.push_back(weight.variable->name);
      report.sources.push_back(pair.tensor + (form.change.empty() ? "" : ", " + form.change));
      return;
    }
    report.fresh.push_back(weight.variable->name);
    const auto usual = std::ranges::find_if(forms, [&](const WeightForm& form) {
      return form.name.ends_with("kernel") == source_.isChannelsLast;
    });
    sought.push_back(nameIn(layerOf(weight), (usual == forms.end() ? forms.back() : *usual).name));
  }

  bool fits(const Pair& pair, const std::string& name) {
    const TensorType& type = typeOf(name);
    // Integers would be quantised values without their scales.
    if (isFloat(type.dtype) && pair.form.fits(type.shape)) return true;
    misfits_.emplace(
        name, fmt::format("it is {}, and {} needs floats of {}", toString(type), pair.weight->variable->name,
                          toString(pair.form.stored.empty() ? pair.form.view : pair.form.stored)));
    return false;
  }

  void checkSquares() const {
    std::vector<std::string> guessed;
    for (const Pair& pair : pairs) {
      const WeightForm& form = pair.form;
      if (isGuess_ && form.layout != MatrixLayout::deduced && isSquare(form)) guessed.push_back(pair.tensor);
      if (form.stored.empty() && form.view.size() == 2 && form.view[0] == form.view[1] &&
          pair.weight->spec.name == form.name && form.name != "embedding" && form.name != "gamma" &&
          form.name != "beta")
        warn(fmt::format("{} is square and of an unknown kind, so it is taken as it is", pair.tensor));
    }
    if (guessed.empty()) return;
    const std::string problem =
        fmt::format("no matrix shows which way round the square {} is stored", guessed[0]);
    if (!source_.isFromTorch)
      throw InputError("{}; give --layout out-in for PyTorch's Linear, or --layout in-out", problem);
    warn(problem + ", so it is taken as PyTorch's Linear has it; --layout out-in or in-out settles this");
  }

  const Network& network_;
  const WeightSource& source_;
  MatrixLayout layout_;
  bool isGuess_ = false;
  /// For each layout, a matrix that fits only so.
  std::map<MatrixLayout, std::string> witnesses_;
  /// The file's names, by the canonical form of what they were renamed to.
  std::map<std::string, std::string> names_;
  std::map<std::string, int> takers_;
  std::map<std::string, std::string> misfits_;
};

void checkMatches(const Matcher& matcher, bool partial) {
  const WeightReport& report = matcher.report;
  if ((report.fresh.empty() && report.skipped.empty()) || (partial && !report.matched.empty())) return;
  std::vector<std::string> missing;
  std::vector<std::string> unused;
  missing.reserve(report.fresh.size());
  unused.reserve(report.skipped.size());
  for (size_t i = 0; i < report.fresh.size(); ++i)
    missing.push_back(fmt::format("{} (as {})", report.fresh[i], matcher.sought[i]));
  for (const auto& [name, reason] : report.skipped) unused.push_back(fmt::format("{} ({})", name, reason));
  throw InputError("{} of the model's {} weights match.{}{}\nPair names with --rename FROM=TO{}",
                   report.matched.size(), report.matched.size() + report.fresh.size(),
                   missing.empty() ? "" : "\nWeights that found no tensor:" + listed(missing),
                   unused.empty() ? "" : "\nTensors that found no weight:" + listed(unused),
                   report.matched.empty() ? "" : ", or load only what matches with --partial");
}

/// A weights file has no settings, and this default is the one that differs.
void warnOfEpsilon(const Network& network, const std::vector<Matcher::Pair>& pairs) {
  std::vector<std::string> layers;
  for (const Matcher::Pair& pair : pairs) {
    const Layer& layer = network.layerAt(pair.weight->layer);
    if (pair.weight->spec.name == "gamma" && pair.form.name == "weight" &&
        layer.describe().find("epsilon") == nullptr)
      layers.push_back(layer.label());
  }
  if (!layers.empty()) {
    warn(fmt::format("epsilon is 0.001 by default, and 1e-5 in PyTorch's norms; set it in {:.200}",
                     join(layers)));
  }
}

}  // namespace

WeightReport loadWeights(Model& model, const WeightSource& source, const WeightOptions& options) {
  Runner& runner = model.runner();
  Matcher matcher = namingFile(source.path, [&] {
    Matcher made(runner.network, source, options);
    checkMatches(made, options.partial);
    return made;
  });
  warnOfEpsilon(runner.network, matcher.pairs);
  const bool isChannelsLast =
      source.isChannelsLast || std::ranges::any_of(matcher.pairs, [](const Matcher::Pair& pair) {
        return pair.weight->spec.name == "filter" && pair.form.name == "kernel";
      });
  std::vector<std::vector<int64_t>> places(model.layers().size());
  if (isChannelsLast) places = channelsLastPlaces(runner.network);

  model.exchangeWeights();
  for (size_t i = 0; i < matcher.pairs.size(); ++i) {
    const auto& [weight, form, tensor, added] = matcher.pairs[i];
    Array values = form.toOurs(source.tensors.at(tensor).read().get(), weight->spec.shape);
    if (!added.empty()) {
      const std::span<float> sum = values.values<float>();
      std::transform(sum.begin(), sum.end(), source.tensors.at(added).read().get(), sum.begin(), std::plus());
    }
    const std::vector<int64_t>& order = places[weight->layer];
    const int axis = isMatrix(weight->spec) ? 2 : 3;
    if (!order.empty() && weight->spec.name.find("bias") == std::string::npos &&
        weight->spec.name != "weight_hh" && values.shape()[axis] == std::ssize(order)) {
      values = pickSlices(values, axis, order);
      matcher.report.sources[i] += ", reordered from channels-last";
    }
    runner.write(*weight->variable, values);
  }
  model.exchangeWeights();
  runner.restart();
  runner.lacksOptimizerState = false;

  warnOfFrozen(runner.network, matcher.report.fresh);
  return std::move(matcher.report);
}

WeightReport loadWeights(Model& model, const fs::path& path, const WeightOptions& options) {
  return loadWeights(model, openSource(path), options);
}

bool isTorchFile(const fs::path& path) {
  const std::string ending = endingOf(path);
  if (ending != ".bin") return ending == ".pt" || ending == ".pth" || ending == ".ckpt";
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) return false;
  const MappedFile file(path);
  return file.text().starts_with("PK\3\4") || file.text().starts_with("\x80\x02\x8a\x0a");
}

bool isForeignWeights(const fs::path& path) {
  refuseSavedModel(path);
  if (isTorchFile(path) || isKerasFile(path)) return true;
  if (endingOf(path) != ".safetensors") return false;
  return !readSafetensorsMetadata(path).contains("trestle_format") &&
         std::ranges::none_of(mapSafetensors(path),
                              [](const auto& entry) { return entry.first.find(':') != std::string::npos; });
}

void saveTorchWeights(Model& model, const fs::path& path) {
  const Network& network = model.runner().network;
  std::map<std::string, Array> tensors;
  model.exchangeWeights();
  for (const Weight* weight : network.weights()) {
    const Layer& layer = network.layerAt(weight->layer);
    if (layer.getType() == "onnx")
      throw layer.error("has the weights of an ONNX graph, whose names and layouts are not PyTorch's");
    const WeightForm form = formsOf(network, *weight).front();
    if (layer.getType().starts_with("gru") && !form.swapsGates)
      throw layer.error("is no PyTorch GRU, which has reset_after = true and integrate_bias = false");
    Dims shape = form.stored.empty() ? form.view : form.stored;
    if (shape.empty()) shape = {1};
    form.toTheirs(model.runner().read(*weight->variable),
                  tensors.try_emplace(nameIn(layer, form.name), DType::f32, shape).first->second);
    if (!form.added.empty()) tensors.try_emplace(nameIn(layer, form.added), DType::f32, shape);
  }
  if (model.runner().profile.scales()) warn(path.string() + " cannot keep the normalisation of the inputs");
  TensorFile file{.metadata = {{"format", "pt"}}};
  for (auto& [name, values] : tensors) file.tensors.push_back({name, std::move(values)});
  writeSafetensors(path, file);
}

void repackTorchFile(const fs::path& from, const fs::path& to) {
  TensorFile file{.metadata = {{"format", "pt"}}};
  for (const auto& [name, tensor] : mapTorchFile(from)) file.tensors.push_back({name, tensor.decode()});
  writeSafetensors(to, file);
}

void refuseSavedModel(const fs::path& path) {
  // A checkpoint is named by what its files' names start with.
  const fs::path index = path.extension() == ".index" ? path : fs::path(path.string() + ".index");
  if (std::error_code ignored;
      fs::is_regular_file(index, ignored) && !fs::exists(fs::path(index).replace_extension(), ignored)) {
    throw InputError(
        "{} is a TensorFlow checkpoint; load it into its model in Keras, and then "
        "model.save(\"model.keras\")",
        path.string());
  }
  const fs::path folder = path.filename() == "saved_model.pb" ? fs::absolute(path).parent_path() : path;
  if (std::error_code ignored; !fs::exists(folder / "saved_model.pb", ignored)) return;
  throw InputError(
      "{} is a TensorFlow SavedModel; convert it to ONNX with: python -m tf2onnx.convert "
      "--saved-model FOLDER --output model.onnx",
      folder.string());
}

}  // namespace trestle
