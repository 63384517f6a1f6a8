#include "formats/ini.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <unordered_map>

#include "formats/file.h"
#include "formats/ini_repeat.h"
#include "formats/ini_size.h"
#include "formats/ini_syntax.h"
#include "graph/error.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

constexpr size_t depthLimit = 32;

struct Override {
  std::string section;
  Setting setting;
};

Override parseOverride(const std::string& text) {
  const Origin origin{"--set " + text, {}};
  const size_t equals = text.find('=');
  const size_t dot = text.rfind('.', equals);
  if (equals == std::string::npos || dot == std::string::npos || dot + 1 == equals) {
    throw InputError("{}expected SECTION.KEY=VALUE, as in model.epochs=3", origin.prefix());
  }
  const auto part = [&](size_t first, size_t last) {
    return trim(std::string_view(text).substr(first, last - first));
  };
  return {toLower(part(0, dot)),
          {toLower(part(dot + 1, equals)), std::string(part(equals + 1, text.size())), origin}};
}

void applyTo(Section& section, const Setting& setting) {
  if (!setting.value.empty()) {
    section.set(setting);
  } else if (std::erase_if(section.settings, [&](const Setting& old) { return old.key == setting.key; }) ==
             0) {
    warn(fmt::format("{}[{}] has no key '{}' to remove", setting.origin.prefix(), section.name, setting.key));
  }
}

void applyTo(Description& description, const Override& change) {
  const auto found = std::ranges::find(description, change.section, &Section::name);
  Section added{change.section, {}, change.setting.origin};
  applyTo(found != description.end() ? *found : added, change.setting);
  if (!added.settings.empty()) description.push_back(std::move(added));
}

bool isOnnxBackbone(const Setting& setting) {
  return setting.key == "backbone" && toLower(setting.value).ends_with(".onnx");
}

/// One that is to be spliced in.
const Setting* backboneOf(const Section& section) {
  const Setting* backbone = isReservedSection(section.name) ? nullptr : section.find("backbone");
  return backbone != nullptr && isOnnxBackbone(*backbone) ? nullptr : backbone;
}

void makeOnnxLayer(Section& section) {
  const auto backbone = std::ranges::find_if(section.settings, isOnnxBackbone);
  if (backbone == section.settings.end() || isReservedSection(section.name)) return;
  backbone->key = "model_path";
  section.set({"type", "onnx", backbone->origin});
}

std::vector<std::string> backboneKeys() { return {"backbone", "trainable", "input_layers", "input_shape"}; }

bool isBackboneKey(const std::string& key) { return std::ranges::count(backboneKeys(), key) > 0; }

InputError unknownBackboneKey(const std::string& section, const Setting& setting) {
  return InputError("{}the backbone [{}] has no key '{}'; {}", setting.origin.prefix(), section, setting.key,
                    suggest(setting.key, backboneKeys()));
}

/// `includer` is the file that holds the setting.
fs::path locate(const Setting& backbone, const fs::path& includer) {
  const fs::path name = backbone.value;
  if (endingOf(name) != ".ini") {
    throw InputError("{}backbone = {}: only .ini and .onnx backbones are read. {}", backbone.origin.prefix(),
                     backbone.value, noForeignModels);
  }
  for (const fs::path& folder : {backbone.origin.folder, includer.parent_path(), fs::path()}) {
    std::error_code missing;
    fs::path found = fs::canonical(folder / name, missing);
    if (!missing) return found;
  }
  throw InputError("{}backbone = {}: there is no file '{}'", backbone.origin.prefix(), backbone.value,
                   (backbone.origin.folder / name).string());
}

/// Keeps the layer names of one file distinct as backbones are spliced into it.
class Names {
 public:
  explicit Names(const Description& sections) {
    for (const Section& section : sections) {
      if (backboneOf(section) == nullptr) reserved_.insert(section.name);
    }
  }

  /// A file's own layer is never renamed: references to it could mean either of the two.
  void addOwn(const Section& layer) {
    const auto [earlier, added] = places_.emplace(layer.name, layer.origin.place);
    if (!added && !layer.name.empty()) {
      throw InputError("{}a backbone already has a layer [{}], at {}; rename one of them",
                       layer.origin.prefix(), layer.name, earlier->second);
    }
  }

  void addSpliced(Description& layers) {
    std::vector<Section*> clashing;
    for (Section& layer : layers) {
      if (!places_.emplace(layer.name, layer.origin.place).second && !layer.name.empty())
        clashing.push_back(&layer);
    }
    if (clashing.empty()) return;
    Renaming renamed;
    for (Section* layer : clashing) layer->name = renamed[layer->name] = freshName(*layer);
    for (Section& layer : layers) {
      for (Setting& setting : layer.settings) {
        if (namesLayers(setting)) redirect(setting, renamed);
      }
    }
  }

 private:
  std::string freshName(const Section& layer) {
    int64_t& copies = copies_.try_emplace(layer.name, 1).first->second;
    while (true) {
      std::string name = fmt::format("{}_{}", layer.name, ++copies);
      if (!reserved_.contains(name) && places_.emplace(name, layer.origin.place).second) return name;
    }
  }

  std::set<std::string> reserved_;
  std::unordered_map<std::string, std::string> places_;
  std::unordered_map<std::string, int64_t> copies_;
};

/// Hands the keys of a backbone section on to the layers that replace it.
void inherit(const Section& backbone, Description& layers) {
  Section& first = layers.front();
  const bool connected = first.find("input_layers") != nullptr || first.find("input_shape") != nullptr;
  for (const Setting& setting : backbone.settings) {
    if (setting.key == "trainable") {
      for (Section& layer : layers) layer.set(setting);
    } else if (setting.key != "backbone" && !connected) {
      first.set(setting);
    }
  }
}

/// Splices in two passes. The first reads each file once and counts, so that a cycle or a model that
/// doubles at every level is refused before anything is copied.
class Splicer {
 public:
  Splicer(fs::path top, std::vector<Override> overrides)
      : top_(std::move(top)), overrides_(std::move(overrides)) {}

  Description splice(Description sections) {
    open_ = {top_};
    survey(sections, top_);
    return expand(sections, top_);
  }

  /// Applies the overrides that no backbone section took.
  void applyOverrides(Description& description) {
    for (const Override& change : std::exchange(overrides_, {})) {
      if (backboneNames_.contains(change.section)) {
        if (isBackboneKey(change.setting.key)) continue;
        if (std::ranges::count(description, change.section, &Section::name) == 0) {
          throw unknownBackboneKey(change.section, change.setting);
        }
      }
      applyTo(description, change);
    }
  }

 private:
  struct File {
    Description layers;
    IniSize spliced;
  };

  /// Returns how large they will be.
  IniSize survey(Description& sections, const fs::path& file) {
    IniSize size;
    for (Section& section : sections) {
      if (backboneOf(section) != nullptr) prepareBackbone(section, sections);
      const Setting* backbone = backboneOf(section);
      size.add(backbone != nullptr ? load(*backbone, file).spliced : IniSize::of(section), section.origin);
    }
    return size;
  }

  void prepareBackbone(Section& section, const Description& all) {
    const size_t slash = section.name.find('/');
    const auto block = slash == std::string::npos
                           ? all.end()
                           : std::ranges::find(all, section.name.substr(0, slash), &Section::name);
    if (block != all.end() && block->find("repeat") != nullptr)
      throw InputError("{}a repeated block cannot hold a backbone; write its layers here",
                       section.origin.prefix());
    backboneNames_.insert(section.name);
    for (const Setting& setting : section.settings) {
      if (!isBackboneKey(setting.key)) throw unknownBackboneKey(section.name, setting);
    }
    for (const Override& change : overrides_) {
      if (change.section == section.name && isBackboneKey(change.setting.key))
        applyTo(section, change.setting);
    }
  }

  const File& load(const Setting& backbone, const fs::path& includer) {
    const auto refuse = [&](const std::string& problem) {
      return InputError("{}backbone = {}: {}", backbone.origin.prefix(), backbone.value, problem);
    };
    const fs::path path = locate(backbone, includer);
    if (std::ranges::count(open_, path) > 0) throw refuse("the file includes itself");
    if (const auto known = files_.find(path); known != files_.end()) return known->second;
    if (open_.size() > depthLimit) throw refuse(fmt::format("backbones nest more than {} deep", depthLimit));

    Description layers = readIniSections(path, top_.parent_path());
    std::erase_if(layers, [](const Section& section) { return isReservedSection(section.name); });
    if (layers.empty()) throw refuse("the file has no layers");
    open_.push_back(path);
    const IniSize size = survey(layers, path);
    open_.pop_back();
    return files_[path] = {std::move(layers), size};
  }

  Description expand(const Description& sections, const fs::path& file) const {
    Description result;
    Names names(sections);
    for (const Section& section : sections) {
      if (const Setting* backbone = backboneOf(section)) {
        const fs::path path = locate(*backbone, file);
        Description layers = expand(files_.at(path).layers, path);
        names.addSpliced(layers);
        inherit(section, layers);
        std::ranges::move(layers, std::back_inserter(result));
      } else {
        names.addOwn(section);
        result.push_back(section);
      }
    }
    return result;
  }

  fs::path top_;
  std::vector<Override> overrides_;
  std::set<std::string> backboneNames_;
  std::vector<fs::path> open_;
  std::map<fs::path, File> files_;
};

}  // namespace

void redirect(Setting& setting, const Renaming& renamed) {
  std::vector<std::string> items = split(setting.value, ',');
  for (std::string& item : items) {
    const size_t first = std::min(item.find_first_not_of("[ "), item.size());
    const std::string name = toLower(trim(item.substr(first, item.find_first_of("(]", first) - first)));
    if (const auto found = renamed.find(name); found != renamed.end())
      item.replace(first, name.size(), found->second);
  }
  setting.value = join(items);
}

bool namesLayers(const Setting& setting) {
  return setting.key == "input_layers" || setting.key == "shared_from";
}

bool isReservedSection(std::string_view name) {
  constexpr auto reserved = std::to_array<std::string_view>(
      {"model", "optimizer", "learningratescheduler", "train_set", "valid_set", "test_set", "dataset"});
  return std::ranges::find(reserved, name) != reserved.end() || name.starts_with("optimizer/");
}

Description readIni(const fs::path& path, const std::vector<std::string>& overrides) {
  std::vector<Override> changes;
  std::ranges::transform(overrides, std::back_inserter(changes), parseOverride);
  std::error_code missing;  // Reading the file reports it.
  const fs::path real = fs::canonical(path, missing);
  Splicer splicer(real, std::move(changes));
  Description description = splicer.splice(readIniSections(path, real.parent_path()));
  splicer.applyOverrides(description);
  // An override may have added a backbone section.
  if (std::ranges::any_of(description, backboneOf)) description = splicer.splice(std::move(description));
  std::ranges::for_each(description, makeOnnxLayer);
  return expandRepeats(description);
}

void applyOverride(Description& description, const std::string& text) {
  applyTo(description, parseOverride(text));
}

}  // namespace trestle
