#include "model/channels.h"

#include <set>

#include "graph/lists.h"
#include "model/surgery.h"

namespace trestle {
namespace {

/// Where a tensor's channels are: the one at each place along an axis of B:C:H:W. Axis 0 means that it has
/// none that could go.
struct Flow {
  int axis = 0;
  std::vector<int64_t> channels;
};

std::vector<int64_t> numbersOf(const Layer& layer, const std::string& key) {
  return kinds::listOf(kinds::integer(0))
      .parse({key, layer.getProperty(key)})
      .value_or(std::vector<int64_t>{});
}

/// Follows channels through the layers, and joins those that meet. A layer that it has no rule for keeps all
/// that it reads.
class Tracer {
 public:
  Tracer(Network& network, const std::vector<int>& spared, Channels& result)
      : network_(network),
        result_(result),
        shapes_(unflattenedShapes(network)),
        flows_(shapes_.size()),
        weights_(shapes_.size()) {
    for (const Weight* weight : network.weights()) weights_[weight->layer].push_back(weight);
    for (int number = 0; number < std::ssize(shapes_); ++number) {
      const int owner = network.ownerOfWeights(number);
      if (owner != number) sharers_.insert({number, owner});
    }
    for (const int number : network.graph().order) {
      const LayerGraph::Vertex& vertex = network.graph().vertices[number];
      Flow flow = follow(number);
      if (vertex.consumers.empty() || std::ranges::count(spared, number) > 0 ||
          vertex.layer->activation.valueOr("") == "softmax")
        keep(flow);
      flows_[number] = *vertex.layer->flatten ? flattened(flow, shapes_[number]) : flow;
    }
    finish();
  }

 private:
  /// The channel that all which must stay are joined to.
  static constexpr int64_t kept = 0;

  int64_t root(int64_t channel) {
    while (parents_[channel] != channel) channel = parents_[channel] = parents_[parents_[channel]];
    return channel;
  }

  void unite(int64_t a, int64_t b) {
    const auto [low, high] = std::minmax({root(a), root(b)});
    parents_[high] = low;
  }

  Flow keep(const Flow& flow) {
    for (const int64_t channel : flow.channels) unite(channel, kept);
    return {};
  }

  static Flow flattened(const Flow& flow, const Dims& shape) {
    if (flow.axis == 0) return {};
    const int64_t inner = shape.slice(flow.axis, 3).count();
    Flow flat{3};
    for (int64_t i = 0; i < shape.count(); ++i)
      flat.channels.push_back(flow.channels[i / inner % std::ssize(flow.channels)]);
    return flat;
  }

  void cut(int layer, const std::string& name, int axis, const Flow& flow) {
    for (const Weight* weight : weights_[layer]) {
      if (name.empty() || weight->spec.name == name) result_.cuts.push_back({weight, axis, flow.channels});
    }
  }

  /// The weight's slices along `weightAxis` read the input's along `axis`.
  void consume(int layer, const Flow& x, int axis, const std::string& name, int weightAxis) {
    if (x.axis == axis) {
      cut(layer, name, weightAxis, x);
    } else {
      keep(x);
    }
  }

  Flow produce(int layer, int axis, const std::string& key, const std::string& name, int weightAxis) {
    Flow flow{axis};
    for (int64_t i = 0; i < shapes_[layer][axis - 1]; ++i) {
      flow.channels.push_back(parents_.emplace_back(std::ssize(parents_)));
      makers_.push_back(layer);
    }
    return counted(layer, flow, key, name, weightAxis);
  }

  Flow counted(int layer, const Flow& flow, const std::string& key, const std::string& name, int weightAxis) {
    cut(layer, name, weightAxis, flow);
    cut(layer, "bias", flow.axis, flow);
    result_.counts.push_back({layer, key, flow.channels});
    return flow;
  }

  Flow convolve(int number, const Layer& layer, const Flow& x) {
    const int64_t groups = numbersOf(layer, "groups").at(0);
    if (groups == 1) {
      consume(number, x, 1, "filter", 1);
      return produce(number, 1, "filters", "filter", 0);
    }
    if (x.axis != 1 || groups != std::ssize(x.channels) || groups != shapes_[number][0]) return keep(x);
    result_.counts.push_back({number, "groups", x.channels});
    return counted(number, x, "filters", "filter", 0);
  }

  /// Value by value. An input of size 1 along the axis is stretched, and has no say.
  Flow combine(int number) {
    const std::vector<LayerGraph::Edge>& inputs = network_.graph().vertices[number].inputs;
    Flow joint;
    for (const LayerGraph::Edge& input : inputs) {
      if (flows_[input.layer].channels.size() > joint.channels.size()) joint = flows_[input.layer];
    }
    for (const LayerGraph::Edge& input : inputs) {
      const Flow& x = flows_[input.layer];
      if (x.axis == joint.axis && x.channels.size() == joint.channels.size()) {
        for (size_t i = 0; i < x.channels.size(); ++i) unite(x.channels[i], joint.channels[i]);
        continue;
      }
      keep(x);
      if (network_.shape(input.layer)[joint.axis - 1] > 1 || input.output > 0) keep(joint);
    }
    return joint.axis > 0 && shapes_[number][joint.axis - 1] == std::ssize(joint.channels) ? joint
                                                                                           : keep(joint);
  }

  Flow concatenate(int number, const Layer& layer) {
    const std::vector<LayerGraph::Edge>& inputs = network_.graph().vertices[number].inputs;
    const int axis = settleAxis(number, layer, network_.shape(inputs[0].layer)[0] > 1 ? 3 : 1);
    Flow joint{axis};
    for (const LayerGraph::Edge& input : inputs) {
      const Flow& x = flows_[input.layer];
      if (x.axis != axis) keep(x);
      const std::vector<int64_t> fixed(network_.shape(input.layer)[axis - 1], kept);
      joint.channels = joined(std::move(joint.channels), x.axis == axis ? x.channels : fixed);
    }
    // Only the shapes of first outputs are known.
    const bool isKnown = std::ranges::all_of(inputs, [](const auto& input) { return input.output == 0; });
    return isKnown ? joint : keep(joint);
  }

  int settleAxis(int number, const Layer& layer, int fallback) {
    const bool isGiven = !layer.getProperty("axis").empty();
    return result_.axes[number] = isGiven ? static_cast<int>(numbersOf(layer, "axis").at(0)) : fallback;
  }

  Flow follow(int number) {
    const LayerGraph::Vertex& vertex = network_.graph().vertices[number];
    const Layer& layer = *vertex.layer;
    const auto is = [&](const std::vector<std::string>& types) {
      return std::ranges::count(types, layer.getType()) > 0;
    };
    const auto keepInputs = [&] {
      for (const LayerGraph::Edge& input : vertex.inputs) keep(flows_[input.layer]);
      return Flow{};
    };
    const bool isAdapted = layer.describe().find("lora_rank") != nullptr;
    if (*layer.distribute || sharers_.contains(number) || isAdapted) return keepInputs();
    Flow x = vertex.inputs.empty() ? Flow{} : flows_[vertex.inputs[0].layer];

    if (is({"conv1d", "conv2d", "conv2dtranspose"})) return convolve(number, layer, x);
    if (is({"fully_connected"})) {
      consume(number, x, 3, "weight", 2);
      return produce(number, 3, "unit", "weight", 3);
    }
    if (vertex.inputs.empty()) return {};
    const Dims& shape = network_.shape(vertex.inputs[0].layer);
    if (is({"add", "addition", "subtract", "multiply"})) return combine(number);
    if (is({"concat"})) return concatenate(number, layer);
    if (vertex.inputs.size() > 1 || x.axis == 0) return keepInputs();

    if (is({"activation", "dropout", "identity", "multiout", "rectifier", "rescale"})) return x;
    if (is({"pooling2d", "upsample2d", "zero_padding2d"}) && x.axis == 1) return x;
    if (is({"flatten"}) && shapes_[number][2] == shape.count()) return flattened(x, shape);
    if (is({"permute"})) {
      const std::vector<int64_t> order = numbersOf(layer, "direction");
      return {static_cast<int>(std::ranges::find(order, x.axis) - order.begin()) + 1, x.channels};
    }
    if (is({"batch_normalization", "prelu"}) && settleAxis(number, layer, shape[0] > 1 ? 1 : 3) == x.axis) {
      cut(number, "", x.axis, x);
      return x;
    }
    if (!is({"rnn", "gru", "lstm"})) return keep(x);
    for (const char* name : {"weight_ih", "reverse_weight_ih"}) consume(number, x, 3, name, 2);
    return {};
  }

  void finish() {
    result_.limit = std::ssize(parents_);
    for (Channels::Cut& cut : result_.cuts) {
      for (int64_t& channel : cut.channels) channel = root(channel);
    }
    for (Channels::Count& count : result_.counts) {
      for (int64_t& channel : count.channels) channel = root(channel);
    }
    std::map<int64_t, std::set<int>> makers;
    for (int64_t channel = 0; channel < result_.limit; ++channel) {
      if (root(channel) != kept) makers[root(channel)].insert(makers_[channel]);
    }
    std::map<std::set<int>, std::vector<int64_t>> groups;
    for (const auto& [channel, layers] : makers) groups[layers].push_back(channel);
    for (auto& entry : groups) result_.groups.push_back(std::move(entry.second));
  }

  Network& network_;
  Channels& result_;
  std::vector<Dims> shapes_;
  std::vector<Flow> flows_;
  std::vector<std::vector<const Weight*>> weights_;
  std::set<int> sharers_;
  /// By channel: a forest of those that are joined, and the layer that made each.
  std::vector<int64_t> parents_{kept};
  std::vector<int> makers_{0};
};

}  // namespace

Channels::Channels(Network& network, const std::vector<int>& spared) {
  const Tracer tracer(network, spared, *this);
}

}  // namespace trestle
