// How a model's layers are connected, and the order they run in.
#pragma once

#include "layers/layer.h"

namespace trestle {

struct LayerGraph {
  static constexpr size_t mostLayers = 100000;

  struct Edge {
    int layer;
    int output;
  };
  struct Vertex {
    std::shared_ptr<Layer> layer;
    /// Empty for an input of the model.
    std::vector<Edge> inputs;
    std::vector<Edge> consumers;  ///< Each with the output that it reads.
  };

  /// Names the unnamed layers and resolves every reference. Throws if one dangles or they form a cycle.
  explicit LayerGraph(const std::vector<std::shared_ptr<Layer>>& layers);

  /// The number of the layer that `key` refers to by `name`.
  int find(const std::string& name, const PropertyBase& key) const;
  /// `members` as `key` lists them, or as they are if it is not set. It must list each exactly once.
  std::vector<int> reorder(const std::vector<int>& members,
                           const Property<std::vector<std::string>>& key) const;

  /// In declaration order.
  std::vector<Vertex> vertices;
  /// nntrainer's execution order, which fixes the order of weights in a .bin file, and of inputs and labels.
  std::vector<int> order;

 private:
  void assignNames();
  void connect(int number);
  void sort();

  std::map<std::string, int> numbers_;
};

}  // namespace trestle
