#include "convert/onnx/weights.h"

#include <ranges>

#include "convert/onnx/importer.h"
#include "formats/description.h"
#include "graph/error.h"

namespace trestle::onnx {
namespace {

bool readsValues(const Operation& operation) { return operation.type != "Shape" && operation.type != "Size"; }

/// The tensors that say what some op does, and all that they are computed from, short of the data.
std::set<std::string> findSettings(const Graph& graph) {
  std::set<std::string> data;
  for (const Port& port : graph.inputs) data.insert(port.name);
  for (const Operation& operation : graph.operations) {
    const auto isData = [&](const std::string& name) { return !name.empty() && data.contains(name); };
    if (readsValues(operation) && std::ranges::any_of(namesRead(operation), isData))
      data.insert(operation.outputs.begin(), operation.outputs.end());
  }
  std::set<std::string> settings;
  const auto isSetting = [&](const std::string& name) {
    return !name.empty() && settings.contains(name) && !data.contains(name);
  };
  const auto noteOwn = [&](const Operation& operation) {
    for (size_t i = rules().at(operation.type).firstSetting; i < operation.inputs.size(); ++i)
      settings.insert(operation.inputs[i]);
  };
  forEachOperation(graph, noteOwn);
  for (const Operation& operation : std::views::reverse(graph.operations)) {
    if (readsValues(operation) && std::ranges::any_of(operation.outputs, isSetting))
      settings.insert(operation.inputs.begin(), operation.inputs.end());
  }
  return settings;
}

/// The operands of sums that go into a softmax.
std::set<std::string> findScoreTerms(const Graph& graph) {
  std::set<std::string> scores;
  std::set<std::string> terms;
  for (const Operation& operation : std::views::reverse(graph.operations)) {
    if (operation.type == "Softmax") scores.insert(operation.inputs.begin(), operation.inputs.end());
    if (operation.type == "Attention" || (operation.type == "Add" && scores.contains(operation.outputs[0])))
      terms.insert(operation.inputs.begin(), operation.inputs.end());
  }
  return terms;
}

bool looksLikeMask(const Constant& constant, bool isScoreTerm) {
  const std::vector<float> values = constant.array().toVector();
  if (isScoreTerm && std::ranges::all_of(values, [](float value) { return value == 0 || value <= -100; }))
    return true;
  return std::ranges::any_of(values, [](float value) { return !(std::abs(value) < 1e9F); });
}

bool isReal(const Constant& constant) {
  return isFloat(constant.type.dtype) && !isEncoded(constant.type.dtype) && constant.type.bytes() > 0;
}

}  // namespace

std::string plainName(std::string_view name, std::set<std::string>& taken) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789._-";
  std::string stem = toLower(name.empty() ? "_" : name);
  std::ranges::replace_if(
      stem, [&](char letter) { return allowed.find(letter) == std::string_view::npos; }, '_');
  std::string plain = stem;
  while (!taken.insert(plain).second) plain = fmt::format("{}_{}", plain, taken.size());
  return plain;
}

std::set<std::string> findStatistics(const Graph& graph) {
  std::map<std::string, int> uses;
  for (const Operation& operation : graph.operations) {
    for (const std::string& name : namesRead(operation)) ++uses[name];
  }
  std::set<std::string> statistics;
  for (const Operation& operation : graph.operations) {
    for (size_t i = 3; operation.type == "BatchNormalization" && i < operation.inputs.size(); ++i) {
      const auto constant = graph.constants.find(operation.inputs[i]);
      if (constant != graph.constants.end() && isReal(constant->second) && uses[constant->first] == 1)
        statistics.insert(constant->first);
    }
  }
  return statistics;
}

std::map<std::string, std::string> findWeights(const Graph& graph) {
  const std::set<std::string> settings = findSettings(graph);
  const std::set<std::string> statistics = findStatistics(graph);
  const std::set<std::string> scoreTerms = findScoreTerms(graph);
  std::set<std::string> learned;
  std::set<std::string> products;
  for (const Operation& operation : graph.operations) {
    const auto isProduct = [&](const std::string& name) { return products.contains(name); };
    if (operation.type == "MatMul") products.insert(operation.outputs.begin(), operation.outputs.end());
    for (const std::string& name : operation.inputs) {
      const auto constant = graph.constants.find(name);
      if (constant == graph.constants.end()) continue;
      const bool isBias = operation.type == "Add" && constant->second.type.shape.size() == 1 &&
                          std::ranges::any_of(operation.inputs, isProduct);
      if (isBias || rules().at(operation.type).learns) learned.insert(name);
    }
  }
  std::map<std::string, std::string> weights;
  std::set<std::string> taken;
  for (const auto& [name, constant] : graph.constants) {
    if (!isReal(constant) || (settings.contains(name) && !statistics.contains(name))) continue;
    if (learned.contains(name) || (constant.isInitializer && constant.type.shape.count() > 1 &&
                                   !looksLikeMask(constant, scoreTerms.contains(name))))
      weights[name] = plainName(name, taken);
  }
  return weights;
}

}  // namespace trestle::onnx
