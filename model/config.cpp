// A model to and from the sections of an INI file, with nntrainer's older spellings.
#include <algorithm>

#include "formats/ini.h"
#include "model/model.h"

namespace trestle {
namespace {

constexpr std::array modes{DatasetMode::train, DatasetMode::valid, DatasetMode::test};

constexpr std::string_view groupPrefix = "optimizer/";

std::optional<Section> findSection(const Description& description, const std::string& name) {
  const auto found = std::ranges::find(description, name, &Section::name);
  return found == description.end() ? std::nullopt : std::optional(*found);
}

std::optional<Setting> take(Section& section, const std::string& key) {
  const Setting* found = section.find(key);
  if (found == nullptr) return std::nullopt;
  Setting setting = *found;
  std::erase_if(section.settings, [&](const Setting& other) { return other.key == key; });
  return setting;
}

void ignore(const Setting& setting, const std::string& reason) {
  warn(fmt::format("{}[model] {} is ignored: {}", setting.origin.prefix(), setting.key, reason));
}

/// From [Optimizer], or from `optimizer =` in [Model]. Optimizer keys in [Model] fill what is left unset.
std::shared_ptr<Optimizer> takeOptimizer(Section& model, const Description& description) {
  std::optional<Section> section = findSection(description, "optimizer");
  if (const auto type = take(model, "optimizer")) {
    if (section && section->find("type") != nullptr) {
      throw InputError("{}[model] names an optimizer, and so does [optimizer]; keep one of the two",
                       type->origin.prefix());
    }
    if (!section) section = Section{"optimizer", {}, type->origin};
    section->set({"type", type->value, type->origin});
  }
  std::shared_ptr<Optimizer> optimizer = section ? optimizerTypes().create(*section, "adam") : nullptr;
  if (const auto scheduler = findSection(description, "learningratescheduler")) {
    std::shared_ptr<LearningRateScheduler> made = schedulerTypes().create(*scheduler);
    made->checkRequired();
    if (optimizer) optimizer->setLearningRateScheduler(made);
  }
  for (const std::string key : {"learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon"}) {
    const std::optional<Setting> setting = take(model, key);
    if (!setting) continue;
    if (!optimizer || !section) {
      ignore(*setting, "there is no optimizer");
    } else if (section->find(key) != nullptr) {
      ignore(*setting, "[optimizer] sets it");
    } else if (std::ranges::none_of(optimizer->properties(),
                                    [&](const PropertyBase* known) { return known->key == key; })) {
      ignore(*setting, optimizer->getType() + " has no such setting");
    } else {
      optimizer->set(*setting);
    }
  }
  if (optimizer && optimizer->scheduler() != nullptr && optimizer->learningRate.given() != nullptr) {
    warn(optimizer->learningRate.error("ignored, because [learningratescheduler] sets the rate").what());
  }
  for (const Section& group : description) {
    if (!group.name.starts_with(groupPrefix)) continue;
    if (!optimizer || !section)
      throw InputError("{}[{}] is a group, and needs an [optimizer] for the other weights",
                       group.origin.prefix(), group.name);
    // One of the same type starts from the same settings.
    Section merged = group;
    if (group.find("type") == nullptr || toLower(group.find("type")->value) == optimizer->getType()) {
      for (const Setting& setting : optimizer->describe().settings) {
        const bool isOfRate = setting.key == "learning_rate" || setting.key == "warmup_steps" ||
                              setting.key.starts_with("decay_");
        if (!isOfRate && merged.find(setting.key) == nullptr) merged.set(setting);
      }
    }
    optimizer->addGroup(group.name.substr(groupPrefix.size()), optimizerTypes().create(merged));
  }
  return optimizer;
}

/// The section itself, or the same thing said in the older [DataSet].
std::optional<Section> datasetSection(const Description& description, DatasetMode mode) {
  if (auto section = findSection(description, sectionName(mode))) return section;
  const std::optional<Section> legacy = findSection(description, "dataset");
  if (!legacy) return std::nullopt;
  const std::vector<std::string> keys{"traindata",   "validdata", "testdata", "buffersize",
                                      "buffer_size", "labeldata", "type"};
  Section section{"dataset", {}, legacy->origin};
  for (const Setting& setting : legacy->settings) {
    if (std::ranges::find(keys, setting.key) == keys.end()) {
      throw InputError("{}[dataset] has no key '{}'; {}", setting.origin.prefix(), setting.key,
                       suggest(setting.key, keys));
    }
    if (setting.key == keys[static_cast<size_t>(mode)]) section.set({"path", setting.value, setting.origin});
    if (setting.key.starts_with("buffer")) section.set({"buffer_size", setting.value, setting.origin});
  }
  if (section.find("path") == nullptr) return std::nullopt;
  section.set({"type", "file", legacy->origin});
  return section;
}

std::shared_ptr<Layer> makeLayer(const Section& section) {
  const Setting* type = section.find("type");
  if (type == nullptr || !layerTypes().has(type->value)) {
    const std::string hint = suggest(
        section.name, {"model", "optimizer", "learningratescheduler", "train_set", "valid_set", "test_set"});
    if (hint.starts_with("did you mean"))
      throw InputError("{}[{}] is not a layer or a known section; {}", section.origin.prefix(), section.name,
                       hint);
  }
  std::shared_ptr<Layer> layer = layerTypes().create(section);
  if (!layer->name.has() && !section.name.empty()) layer->set({"name", section.name, section.origin});
  return layer;
}

}  // namespace

void Model::set(const Setting& setting) {
  const std::string& key = setting.key;
  if (key == "fsu" || key == "fsu_path" || key == "fsu_lookahead") {
    if (toLower(setting.value) != "false") ignore(setting, "weights stay in memory");
  } else if (key == "tensor_format" && toLower(setting.value) != "nchw") {
    throw InputError(
        "[model] tensor_format = {}: tensors are always NCHW; put a permute layer after the input",
        setting.value);
  } else if (key != "tensor_type" && key != "tensor_format" && key != "memory_optimization") {
    ModelSettings::set(setting);
  }
}

void Model::apply(const Description& description) {
  Section model = findSection(description, "model").value_or(Section{"model"});
  take(model, "tensor_format");  // nntrainer heeds it only in a call.
  if (auto optimizer = takeOptimizer(model, description)) optimizer_ = std::move(optimizer);
  configure(model);
  for (const DatasetMode mode : modes) {
    if (const auto section = datasetSection(description, mode))
      setDataset(mode, datasetTypes().create(*section));
  }
  for (const Section& section : description) {
    if (!isReservedSection(section.name)) addLayer(makeLayer(section));
  }
}

Description Model::description() const {
  Description sections;
  const auto add = [&](const std::string& name, const Configurable* part) {
    sections.emplace_back(part->describe()).name = name;
  };
  // What the program made itself, such as a data set in memory, has no type and cannot be described.
  const auto addTyped = [&](const std::string& name, const Configurable* part) {
    if (part != nullptr && !part->getType().empty()) add(name, part);
  };
  add("model", this);
  addTyped("optimizer", optimizer_.get());
  if (optimizer_) {
    for (const auto& [name, group] : optimizer_->groups())
      addTyped(std::string(groupPrefix) + name, group.get());
  }
  addTyped("learningratescheduler", optimizer_ ? optimizer_->scheduler() : nullptr);
  for (const DatasetMode mode : modes) addTyped(sectionName(mode), dataset(mode).get());
  for (const auto& layer : layers_)
    add(isReservedSection(layer->getName()) ? "" : layer->getName(), layer.get());
  return sections;
}

std::unique_ptr<Model> copyConfiguration(const Model& from) {
  for (const auto& layer : from.layers_) layer->checkRegistered();
  auto copy = createModel();
  copy->apply(from.description());
  copy->datasets_ = from.datasets_;
  const LearningRateScheduler* scheduler = from.optimizer_ ? from.optimizer_->scheduler() : nullptr;
  // The program's own optimizer or schedule cannot be copied, and holds no state, so it is shared.
  if (!copy->optimizer_ || (scheduler != nullptr && scheduler->getType().empty()))
    copy->optimizer_ = from.optimizer_;
  return copy;
}

}  // namespace trestle
