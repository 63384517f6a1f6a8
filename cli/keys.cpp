// The INI reference as Markdown, from the property declarations. docs/keys.md is this command's output.
#include <algorithm>

#include "cli/options.h"
#include "cli/output.h"
#include "model/model.h"

namespace trestle::cli {
namespace {

struct Topic {
  std::string name;
  std::string text;
};

std::string rowOf(const PropertyBase& property) {
  const std::string fallback = property.fallback.text.empty() ? "" : "`" + property.fallback.text + "`";
  return fmt::format("| `{}` | {} | {} | {} |", property.key,
                     property.fallback.required ? "required" : fallback, property.expected, property.help);
}

std::vector<std::string> rowsOf(const Configurable& part) {
  std::vector<std::string> rows;
  for (const PropertyBase* property : part.properties()) rows.push_back(rowOf(*property));
  return rows;
}

Topic topicOf(const std::string& name, const std::string& heading, const std::string& help,
              std::vector<std::string> rows) {
  std::ranges::stable_partition(
      rows, [](const std::string& row) { return row.find("| required |") != std::string::npos; });
  const std::string table =
      rows.empty() ? "" : "\n\n| Key | Default | Value | Meaning |\n|---|---|---|---|\n" + join(rows, "\n");
  return {name, fmt::format("{}\n\n{}{}", heading, help, table)};
}

/// The keys that all types of a family share, then each type's own.
template <class Base>
void addFamily(std::vector<Topic>& topics, const std::string& name, const std::string& title,
               const std::string& help, const Registry<Base>& registry) {
  std::vector<std::string> shared = rowsOf(*registry.create(registry.entries().begin()->first));
  for (const auto& entry : registry.entries()) {
    const std::vector<std::string> rows = rowsOf(*entry.second.create());
    std::erase_if(shared, [&](const std::string& row) { return std::ranges::count(rows, row) == 0; });
  }
  topics.push_back(
      topicOf(name, "## " + title, shared.empty() ? help : help + " Every type takes these keys.", shared));
  for (const auto& [type, entry] : registry.entries()) {
    std::vector<std::string> rows = rowsOf(*entry.create());
    std::erase_if(rows, [&](const std::string& row) {
      return std::ranges::count(shared, row) > 0 || entry.help.starts_with("Another name");
    });
    topics.push_back(topicOf(type, "### " + type, entry.help, rows));
  }
}

}  // namespace

void keys(const Options& options) {
  Engine::Global().discoverPlugins();
  std::vector<Topic> topics{
      topicOf("model", "## [Model]", "Settings of the whole model.", rowsOf(ModelSettings()))};
  addFamily(topics, "layer", "Layers",
            "Each section that is not reserved is a layer, and its `type` is one of those below.",
            layerTypes());
  addFamily(topics, "optimizer", "[Optimizer]", "`type` is `adam` by default.", optimizerTypes());
  addFamily(topics, "learningratescheduler", "[LearningRateScheduler]",
            "`type` is required. Steps count updates of the weights from 0, across epochs.",
            schedulerTypes());
  addFamily(topics, "train_set", "[train_set], [valid_set] and [test_set]", "`type` is required.",
            datasetTypes());

  std::vector<std::string> names;
  std::vector<std::string> texts;
  if (options.topic.empty())
    texts.emplace_back(
        "# INI keys\n\nThis page is the output of `trestle keys`; `trestle keys conv2d` prints one entry.");
  for (const Topic& topic : topics) {
    names.push_back(topic.name);
    if (options.topic.empty() || topic.name == toLower(options.topic)) texts.push_back(topic.text);
  }
  if (texts.empty())
    throw InputError("there is no section or type '{}'; {}", options.topic,
                     suggest(toLower(options.topic), names));
  print(join(texts, "\n\n"));
}

}  // namespace trestle::cli
