#include "convert/keras.h"

#include <set>

#include "convert/keras_layers.h"
#include "formats/file.h"
#include "formats/hdf5_file.h"
#include "formats/mapped_zip.h"
#include "graph/lists.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;
using config_json::Fields;
using config_json::json;
using Words = std::vector<std::string>;

constexpr size_t mostConfigBytes = size_t{1} << 26;

struct KerasFile {
  /// Null if it holds only weights.
  std::unique_ptr<json> config;
  Hdf5File data;
};

KerasFile readKerasFile(const fs::path& path) {
  const MappedFile mapped(path);
  return namingFile(path, [&] {
    const Words attributes{"model_config", "name"};
    const Words skipped{"optimizer", "optimizer_weights", "metrics"};
    KerasFile file;
    std::string_view config;
    if (mapped.text().starts_with("PK\3\4")) {
      const auto entries = mapZip(mapped.text());
      for (const char* name : {"config.json", "model.weights.h5"}) {
        if (!entries.contains(name)) throw InputError("it has no {}, so Keras did not write it", name);
      }
      config = entries.at("config.json");
      file.data = readHdf5(entries.at("model.weights.h5"), attributes, skipped);
    } else if (mapped.text().starts_with("\x89HDF")) {
      file.data = readHdf5(mapped.text(), attributes, skipped);
      config = file.data.texts["@model_config"];
    } else {
      throw InputError("it is neither a zip nor an HDF5 file, so Keras did not write it");
    }
    if (config.size() > mostConfigBytes)
      throw InputError("its configuration has over {} bytes", mostConfigBytes);
    if (config.empty()) return file;
    file.config = std::make_unique<json>(config_json::parse(config));
    // Before Keras 2.2.3, a Sequential's configuration was just the list of its layers.
    if (Fields(*file.config)["config"].is_array()) {
      json layers = std::exchange((*file.config)["config"], json::object());
      (*file.config)["config"]["layers"] = std::move(layers);
    }
    return file;
  });
}

std::string lettersOf(const std::string& name) {
  std::string text = toLower(name);
  std::erase(text, '_');
  return text;
}

/// Works out what the data sets are called. Keras 3 files them by the layer's class and numbers them; older
/// files have names, among scopes that vary.
class Namer {
 public:
  explicit Namer(KerasFile& file) : file_(file) {
    if (file.config) listLayers(Fields(*file.config).object("config"), "", 0);
    for (const auto& entry : file.data.arrays) {
      const Words groups = oldGroups(entry.first);
      if (!groups.empty()) owners_[groups.front()].insert(groups.back());
    }
    for (auto& [path, values] : file.data.arrays) {
      const Words parts = split(path, '/');
      const bool isNumbered = parts.size() > 2 && parts[parts.size() - 2] == "vars";
      const std::string name = isNumbered ? newName(parts) : oldName(path);
      if (!tensors.emplace(name, std::move(values)).second)
        throw InputError("two of its layers have a weight called {}; give them different names", name);
    }
    for (const auto& [name, layer] : layers_) fillNorm(name, layer);
  }

  std::map<std::string, Array> tensors;

 private:
  void listLayers(const Fields& model, const std::string& prefix, int depth) {
    if (!model["layers"].is_array() || depth > deepestKerasModel) return;
    std::map<std::string, int> counts;
    for (const json& entry : model["layers"]) {
      const Fields layer(entry);
      const std::string kind = lettersOf(layer.text("class_name"));
      const int number = counts[kind]++;
      const std::string place = fmt::format("{}layers/{}#{}/", prefix, kind, number);
      const Fields config = layer.object("config");
      named_[place] = config.text("name");
      layers_.emplace(config.text("name"), config);
      listLayers(config, place, depth + 1);
    }
  }

  /// "dense_2" is the third Dense.
  static std::pair<std::string, std::string> classAndNumber(const std::string& group) {
    const size_t cut = group.find_last_not_of("0123456789");
    if (cut == std::string::npos || cut + 1 == group.size() || group[cut] != '_')
      return {lettersOf(group), "0"};
    return {lettersOf(group.substr(0, cut)), group.substr(cut + 1)};
  }

  /// The part of a layer that a group stands for, with a dot; empty for the layer itself.
  static std::optional<std::string> roleOf(std::string group) {
    if (group.starts_with('_')) group.erase(0, 1);
    if (group.starts_with("backward_")) return "backward.";
    if (group.starts_with("forward_") || group == "cell" || group == "layer" ||
        group.find("_cell") != std::string::npos)
      return "";
    for (const std::string role : {"query", "key", "value"}) {
      if (group == role || group == role + "_dense") return role + ".";
    }
    return group == "output_dense" || group == "attention_output" ? std::optional("output.") : std::nullopt;
  }

  std::string newName(const Words& parts) {
    std::string place;
    std::string kind;
    size_t at = 0;
    for (; at + 3 < parts.size() && (parts[at] == "layers" || parts[at] == "_layer_checkpoint_dependencies");
         at += 2) {
      const auto [own, number] = classAndNumber(parts[at + 1]);
      place += fmt::format("layers/{}#{}/", own, number);
      kind = own;
    }
    // A subclassed model files a layer under its attribute's name.
    at = std::max<size_t>(at, 1);
    const std::string group = join(part(parts, 0, at), "/");
    std::string name = named_.contains(place) ? named_[place] : file_.data.texts[group + "/vars@name"];
    if (name.empty()) name = parts[at - 1];

    const Words roles = variablesOf(name, kind, parts);
    name += '.';
    for (; at + 2 < parts.size(); ++at) name += roleOf(parts[at]).value_or(parts[at] + ".");
    const std::optional<int64_t> number = kinds::integer(0).parse({"", parts.back()});
    return name + (number && *number < std::ssize(roles) ? roles[*number] : parts.back());
  }

  /// In the order of their numbers. Those that cannot be told apart keep their numbers, and so match nothing.
  Words variablesOf(const std::string& name, const std::string& kind, const Words& parts) const {
    if (parts[parts.size() - 3] == "cell") return {"kernel", "recurrent_kernel", "bias"};
    if (kind == "embedding") return {"embeddings"};
    if (kind == "prelu") return {"alpha"};
    if (kind.starts_with("depthwiseconv")) return {"depthwise_kernel", "bias"};
    if (kind.starts_with("separableconv")) return {"depthwise_kernel", "pointwise_kernel", "bias"};
    if (!kind.ends_with("normalization")) return {"kernel", "bias"};
    if (kind == "normalization") return {"moving_mean", "moving_variance"};
    Words roles{"gamma", "beta"};
    if (kind == "batchnormalization") roles = joined(roles, {"moving_mean", "moving_variance"});
    if (const auto layer = layers_.find(name); layer != layers_.end()) {
      if (!layer->second.flag("scale", true)) std::erase(roles, "gamma");
      if (!layer->second.flag("center", true)) std::erase(roles, "beta");
      return roles;
    }
    const std::string last =
        fmt::format("{}/{}", join(part(parts, 0, parts.size() - 1), "/"), roles.size() - 1);
    return file_.data.arrays.contains(last) ? roles : Words{};
  }

  /// The groups above an old data set, down to its layer.
  static Words oldGroups(const std::string& path) {
    Words groups = split(path, '/');
    groups.pop_back();
    if (!groups.empty() && groups[0] == "model_weights") groups.erase(groups.begin());
    while (groups.size() > 2 && roleOf(groups.back()) && groups.back() != groups.front()) groups.pop_back();
    return groups;
  }

  std::string oldName(const std::string& path) {
    const Words parts = split(path, '/');
    const Words groups = oldGroups(path);
    if (groups.empty()) return path;
    const Words half = part(groups, 0, groups.size() / 2);
    // A name with slashes comes twice. A group with several layers in it is a nested model.
    const bool isModel = owners_[groups.front()].size() > 1 ||
                         (layers_.contains(groups.front()) && layers_.at(groups.front()).has("layers"));
    std::string name = isModel ? groups.back() : groups.front();
    if (joined(half, half) == groups) name = join(half, "/");
    name += '.';
    for (size_t at = groups.size() + (parts[0] == "model_weights" ? 1 : 0); at + 1 < parts.size(); ++at)
      name += roleOf(parts[at]).value_or("");
    std::string own = parts.back().substr(0, parts.back().find(':'));
    const auto layer = layers_.find(name.substr(0, name.size() - 1));
    if (own == "kernel" && layer != layers_.end() && layer->second.has("depth_multiplier"))
      own = "depthwise_kernel";
    if (own == "mean" || own == "variance") own = "moving_" + own;
    return name + own;
  }

  /// Our norms always have a scale and a shift. A Normalization, which has no epsilon, has neither.
  void fillNorm(const std::string& name, const Fields& layer) {
    for (const char* known : {".moving_mean", ".gamma", ".beta"}) {
      const auto found = tensors.find(name + known);
      if (found == tensors.end()) continue;
      Array constant(DType::f32, found->second.shape());
      if (!layer.flag("center", true) || !layer.has("epsilon")) tensors.emplace(name + ".beta", constant);
      std::ranges::fill(constant.values<float>(), 1.0F);
      if (!layer.flag("scale", true) || !layer.has("epsilon")) tensors.emplace(name + ".gamma", constant);
    }
  }

  KerasFile& file_;
  /// Layers' names by their place among the groups, and their configurations by name.
  std::map<std::string, std::string> named_;
  std::map<std::string, Fields> layers_;
  /// For each group at the top of an old file, the layers under it.
  std::map<std::string, std::set<std::string>> owners_;
};

WeightSource sourceOf(KerasFile& file, const fs::path& path) {
  WeightSource source{.path = path.string(), .isChannelsLast = true};
  std::map<std::string, Array> tensors = namingFile(path, [&] { return std::move(Namer(file).tensors); });
  for (auto& [given, values] : tensors) {
    std::string name = given;
    const std::string owner = name.substr(0, name.rfind('.'));
    const Dims shape = values.shape();
    const int rank = shape.size();
    const auto isOf = [&](const char* role) { return owner.ends_with(role); };
    const bool isPerHead = isOf(".query") || isOf(".key") || isOf(".value");
    if (name.ends_with(".depthwise_kernel") && rank > 2) {
      // [..., channels, multiplier] is a grouped convolution's [..., 1, filters].
      values.reshape(shape.with(-2, 1).with(-1, shape[-2] * shape[-1]));
      name = owner + (tensors.contains(owner + ".pointwise_kernel") ? ".depthwise.kernel" : ".kernel");
    } else if (name.ends_with(".pointwise_kernel")) {
      name = owner + ".kernel";
    } else if (isPerHead && name.ends_with("bias")) {
      values.reshape({shape.count()});
    } else if (isPerHead && rank == 3) {
      values.reshape({shape[0], shape[1] * shape[2]});
    } else if (isOf(".output") && rank == 3) {
      values.reshape({shape[0] * shape[1], shape[2]});
    }
    const auto kept = std::make_shared<const Array>(std::move(values));
    source.tensors[name] = {
        kept->type(), [kept] { return std::shared_ptr<const float>(kept, kept->values<float>().data()); }};
  }
  return source;
}

}  // namespace

bool isKerasFile(const fs::path& path) {
  const std::string ending = endingOf(path);
  return ending == ".keras" || ending == ".h5" || ending == ".hdf5";
}

WeightSource readKerasWeights(const fs::path& path) {
  KerasFile file = readKerasFile(path);
  return sourceOf(file, path);
}

void loadKeras(Model& model, const fs::path& path, const std::vector<std::string>& overrides) {
  KerasFile file = readKerasFile(path);
  if (!file.config) {
    throw InputError("{} holds only weights; give the model's INI file, and this as its weights",
                     path.string());
  }
  model.apply(namingFile(path, [&] { return describeKeras(*file.config, overrides); }));
  namingFile(path, [&] { return model.compile(); });
  loadWeights(model, sourceOf(file, path), {});
}

}  // namespace trestle
