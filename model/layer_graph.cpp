#include "model/layer_graph.h"

#include <algorithm>

namespace trestle {

LayerGraph::LayerGraph(const std::vector<std::shared_ptr<Layer>>& layers) {
  if (layers.empty()) throw InputError("the model has no layers");
  if (layers.size() > mostLayers)
    throw InputError("the model has {} layers; the limit is {}", layers.size(), mostLayers);
  for (const auto& layer : layers) vertices.push_back({layer});
  assignNames();
  for (int number = 0; number < std::ssize(vertices); ++number) connect(number);
  sort();
}

void LayerGraph::assignNames() {
  for (int number = 0; number < std::ssize(vertices); ++number) {
    const Layer& layer = *vertices[number].layer;
    if (layer.name.has() && !numbers_.emplace(*layer.name, number).second)
      throw layer.error("has the name of an earlier layer");
  }
  for (int number = 0, counter = 0; number < std::ssize(vertices); ++number) {
    Layer& layer = *vertices[number].layer;
    while (!layer.name.has()) {
      const std::string name = layer.getType() + std::to_string(counter++);
      if (numbers_.emplace(name, number).second) layer.set({"name", name});
    }
  }
}

int LayerGraph::find(const std::string& name, const PropertyBase& key) const {
  if (const auto found = numbers_.find(name); found != numbers_.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(numbers_.size());
  for (const auto& entry : numbers_) names.push_back(entry.first);
  throw key.error(fmt::format("there is no layer '{}'; {}", name, suggest(name, names)));
}

void LayerGraph::connect(int number) {
  Vertex& vertex = vertices[number];
  const Layer& layer = *vertex.layer;
  layer.checkRequired();
  if (layer.inputCount().most == 0 && !layer.inputLayers.has()) return;
  if (layer.inputLayers.has()) {
    for (const Connection& from : *layer.inputLayers)
      vertex.inputs.push_back({find(from.layer, layer.inputLayers), from.output});
  } else if (!layer.inputShape.has()) {
    if (number == 0 || layer.getType() == "input") layer.inputShape.throwMissing();
    vertex.inputs.push_back({number - 1, 0});
  }
  const size_t count = vertex.inputs.empty() ? layer.inputShape->size() : vertex.inputs.size();
  const auto [least, most] = layer.inputCount();
  if (count < least || count > most) {
    throw layer.error(fmt::format("takes {} {} input{}, not {}", count < least ? "at least" : "at most",
                                  count < least ? least : most, most == 1 ? "" : "s", count));
  }
  for (const Edge& input : vertex.inputs) vertices[input.layer].consumers.push_back({number, input.output});
}

// Depth first from each layer in turn, through consumers in declaration order; then reverse the finishing
// order.
void LayerGraph::sort() {
  // nntrainer puts a multiout layer right after an output with several consumers, so those are reached first.
  for (Vertex& vertex : vertices) {
    std::map<int, int> readers;
    for (const Edge& edge : vertex.consumers) ++readers[edge.output];
    std::ranges::stable_sort(vertex.consumers, {}, [&](const Edge& edge) {
      return readers[edge.output] > 1 ? edge.output : INT32_MAX;
    });
  }
  enum class State : uint8_t { unseen, open, done };
  std::vector<State> states(vertices.size());
  std::vector<std::pair<int, size_t>> path;  // Each layer, and how many of its consumers have been visited.
  const auto enter = [&](int number) {
    if (states[number] == State::open)
      throw vertices[number].layer->error("depends on its own output; check input_layers");
    if (states[number] == State::done) return;
    states[number] = State::open;
    path.emplace_back(number, 0);
  };
  for (int start = 0; start < std::ssize(vertices); ++start) {
    for (enter(start); !path.empty();) {
      auto& [number, visited] = path.back();
      if (visited < vertices[number].consumers.size()) {
        enter(vertices[number].consumers[visited++].layer);
      } else {
        states[number] = State::done;
        order.push_back(number);
        path.pop_back();
      }
    }
  }
  std::ranges::reverse(order);
}

std::vector<int> LayerGraph::reorder(const std::vector<int>& members,
                                     const Property<std::vector<std::string>>& key) const {
  if (!key.has()) return members;
  std::vector<int> listed;
  for (const std::string& name : *key) listed.push_back(find(name, key));
  if (std::ranges::is_permutation(listed, members)) return listed;
  std::vector<std::string> names;
  names.reserve(members.size());
  for (const int member : members) names.push_back(*vertices[member].layer->name);
  throw key.error("it must list each of these once: " + join(names));
}

}  // namespace trestle
