#include "convert/weight_forms.h"

#include "model/surgery.h"

namespace trestle {
namespace {

using Forms = std::vector<WeightForm>;
using Words = std::vector<std::string>;

WeightForm unchanged(std::string name, const Dims& shape) {
  return {.name = std::move(name), .view = squeeze(shape), .strides = denseStrides(squeeze(shape))};
}

/// Their tensor has the axes of `view` in this order, and then the shape `stored`.
WeightForm permuted(std::string name, const Dims& stored, const Dims& view, const Dims& order) {
  return {.name = std::move(name),
          .stored = stored,
          .view = view,
          .strides = denseStrides(view, order),
          .change = order == allAxes(view.size()) ? "" : "transposed"};
}

WeightForm inOut(std::string name, const Dims& shape) {
  return permuted(std::move(name), shape.slice(2, 4), shape.slice(2, 4), {0, 1});
}

WeightForm outIn(std::string name, const Dims& shape) {
  return permuted(std::move(name), {shape[3], shape[2]}, shape.slice(2, 4), {1, 0});
}

WeightForm onlyIn(MatrixLayout layout, WeightForm form) {
  form.layout = layout;
  return form;
}

/// Theirs holds several of ours, one after the other.
WeightForm partOf(WeightForm form, int64_t part, const Dims& stored) {
  form.offset = part * form.view.count();
  form.stored = stored;
  form.change += fmt::format("{}part {}", form.change.empty() ? "" : ", ", part + 1);
  return form;
}

Forms filterForms(const Layer& layer, const Dims& shape) {
  const auto [filters, channels, height, width] = std::array{shape[0], shape[1], shape[2], shape[3]};
  if (layer.getType() == "conv1d") {
    return {permuted("weight", {filters, channels, width}, shape, {0, 1, 2, 3}),
            permuted("kernel", {width, channels, filters}, shape, {2, 3, 1, 0})};
  }
  if (layer.getType() != "conv2dtranspose") {
    return {permuted("weight", shape, shape, {0, 1, 2, 3}),
            permuted("kernel", {height, width, channels, filters}, shape, {2, 3, 1, 0})};
  }
  const int64_t groups = kinds::integer(1).parse({"", layer.getProperty("groups")}).value_or(1);
  return {permuted("weight", {groups * channels, filters / groups, height, width},
                   {groups, filters / groups, channels, height * width}, {0, 2, 1, 3}),
          permuted("kernel", {height, width, filters, channels}, shape, {2, 3, 0, 1})};
}

Forms recurrentForms(const Layer& layer, std::string name, const Dims& shape) {
  const bool isReverse = name.starts_with("reverse_");
  if (isReverse) name.erase(0, name.find('_') + 1);
  const bool isGru = layer.getType().starts_with("gru");
  // Then the second bias is inside the reset gate's product, and the two cannot be added.
  const bool resetsAfter = isOn(layer, "reset_after");
  const bool isWeight = name.starts_with("weight");

  Forms forms;
  Words endings{isReverse ? "_l0_reverse" : "_l0", isReverse ? "_reverse" : ""};
  if (layer.getType().ends_with("cell")) std::swap(endings[0], endings[1]);
  if (isGru && (!resetsAfter || name == "bias_h")) endings.clear();
  for (const std::string& ending : endings) {
    WeightForm form = isWeight ? outIn(name + ending, shape) : unchanged(name + ending, shape);
    form.swapsGates = isGru;
    if (isGru) form.change += isWeight ? ", gates reordered" : "gates reordered";
    if (name == "bias_h") {
      form.name = "bias_ih" + ending;
      form.added = "bias_hh" + ending;
      form.change = "plus " + form.added;
    }
    forms.push_back(form);
  }

  const std::string side = isReverse ? "backward." : "";
  WeightForm bias = unchanged(side + "bias", shape);
  if (isWeight) {
    forms.push_back(inOut(side + (name == "weight_ih" ? "kernel" : "recurrent_kernel"), shape));
  } else if (!resetsAfter) {
    bias.isZero = name == "bias_hh";
    bias.change = bias.isZero ? "zeros, as the file has one bias" : "";
    forms.push_back(bias);
  } else if (name != "bias_h") {
    forms.push_back(partOf(bias, name == "bias_hh" ? 1 : 0, {2, shape[3]}));
  }
  return forms;
}

/// Whether queries, keys and values have a weight each of this kind and shape, which PyTorch then joins.
bool areJoined(const Network& network, const Weight& weight, const std::string& kind) {
  return std::ranges::count_if(network.weights(), [&](const Weight* other) {
           const std::string& name = other->spec.name;
           return other->layer == weight.layer && other->spec.shape == weight.spec.shape &&
                  (name == "query_" + kind || name == "key_" + kind || name == "value_" + kind);
         }) == 3;
}

/// Of "ROLE_weight" or "ROLE_bias". A dense layer has no role.
Forms productForms(const Network& network, const Weight& weight, const std::string& role,
                   const std::string& kind) {
  static const std::map<std::string, Words> aliases{
      {"", {""}},
      {"query", {"q_proj_", "query."}},
      {"key", {"k_proj_", "key."}},
      {"value", {"v_proj_", "value."}},
      {"qkv", {"in_proj_", "qkv.", "c_attn."}},
      {"output", {"out_proj.", "output.", "o_proj.", "proj.", "c_proj.", "attention_output."}},
      {"gate", {"gate.", "gate_proj."}},
      {"up", {"up.", "up_proj.", "fc1.", "linear1.", "c_fc."}},
      {"down", {"down.", "down_proj.", "fc2.", "linear2.", "c_proj."}}};
  const Dims& shape = weight.spec.shape;
  Forms forms;
  const Words three{"query", "key", "value"};
  if (const int64_t part = std::ranges::find(three, role) - three.begin();
      part < 3 && areJoined(network, weight, kind)) {
    forms.push_back(kind == "bias" ? partOf(unchanged("in_proj_bias", shape), part, {3 * shape[3]})
                                   : partOf(onlyIn(MatrixLayout::outIn, outIn("in_proj_weight", shape)), part,
                                            {3 * shape[3], shape[2]}));
  }
  for (const std::string& alias : aliases.contains(role) ? aliases.at(role) : Words{role + "."}) {
    if (kind == "bias") {
      forms.push_back(unchanged(alias + kind, shape));
    } else {
      forms.push_back(onlyIn(MatrixLayout::outIn, outIn(alias + kind, shape)));
      forms.push_back(onlyIn(MatrixLayout::inOut, inOut(alias + kind, shape)));
      forms.push_back(inOut(alias + "kernel", shape));
    }
  }
  return forms;
}

/// GRU gates are three blocks along the last axis.
void swapFirstGates(Array& values) {
  const int64_t unit = values.shape()[-1] / 3;
  for (int64_t row = 0; row < values.count(); row += 3 * unit) {
    float* gates = &values.values<float>()[row];
    std::swap_ranges(gates, gates + unit, gates + unit);
  }
}

bool isAmong(const Layer& layer, const Words& types) {
  return std::ranges::count(types, layer.getType()) > 0;
}

}  // namespace

bool WeightForm::fits(const Dims& theirs) const {
  return stored.empty() ? squeeze(theirs) == view : theirs == stored;
}

Array WeightForm::toOurs(const float* theirs, const Dims& shape) const {
  Array ours(DType::f32, shape);
  if (isZero) return ours;
  copyStrided(view, DType::f32, ours.bytes().data(), denseStrides(view), DType::f32, theirs + offset,
              strides);
  if (swapsGates) swapFirstGates(ours);
  return ours;
}

void WeightForm::toTheirs(Array ours, Array& theirs) const {
  if (swapsGates) swapFirstGates(ours);
  copyStrided(view, DType::f32, &theirs.values<float>()[offset], strides, ours.dtype(), ours.bytes().data(),
              denseStrides(view));
}

std::vector<WeightForm> formsOf(const Network& network, const Weight& weight) {
  static const std::map<std::string, Words> aliases{{"gamma", {"weight", "gamma", "scale"}},
                                                    {"beta", {"bias", "beta"}},
                                                    {"moving_mean", {"running_mean", "moving_mean"}},
                                                    {"moving_variance", {"running_var", "moving_variance"}},
                                                    {"slope", {"weight", "alpha"}},
                                                    {"embedding", {"weight", "embeddings", "embedding"}}};
  const Layer& layer = network.layerAt(weight.layer);
  const std::string& name = weight.spec.name;
  const Dims& shape = weight.spec.shape;
  const size_t cut = name.rfind('_');
  const std::string kind = name.substr(cut + 1);

  Forms forms;
  if (isAmong(layer, {"conv1d", "conv2d", "conv2dtranspose"}) && name == "filter") {
    forms = filterForms(layer, shape);
  } else if (isAmong(layer, {"rnn", "gru", "lstm", "rnncell", "grucell", "lstmcell", "zoneout_lstmcell"})) {
    forms = recurrentForms(layer, name, shape);
  } else if (isAmong(layer,
                     {"fully_connected", "multi_head_attention", "transformer_attention", "feed_forward"}) &&
             (kind == "weight" || kind == "bias")) {
    forms = productForms(network, weight, cut == std::string::npos ? "" : name.substr(0, cut), kind);
  } else if (layer.getType() == "weight") {
    forms = {unchanged("", shape)};
  } else if (aliases.contains(name)) {
    for (const std::string& alias : aliases.at(name)) forms.push_back(unchanged(alias, shape));
  }
  return forms.empty() ? Forms{unchanged(name, shape)} : forms;
}

std::vector<std::vector<int64_t>> channelsLastPlaces(Network& network) {
  const LayerGraph& graph = network.graph();
  const std::vector<Dims> shapes = unflattenedShapes(network);
  // A model that moves its axes itself has them in the order that it wants.
  std::vector<bool> isImage(graph.vertices.size());
  std::vector<std::vector<int64_t>> ofInput(graph.vertices.size());
  std::vector<std::vector<int64_t>> ofOutput(graph.vertices.size());
  const auto flattened = [](const Dims& shape) {
    std::vector<int64_t> places(shape.count());
    const int64_t area = shape[1] * shape[2];
    for (int64_t i = 0; i < shape.count(); ++i) places[i] = (i % area * shape[0]) + (i / area);
    return places;
  };
  for (const int number : graph.order) {
    const Layer& layer = *graph.vertices[number].layer;
    const std::vector<LayerGraph::Edge>& inputs = graph.vertices[number].inputs;
    const int first = inputs.empty() ? number : inputs[0].layer;
    const bool isFlat = shapes[number][0] * shapes[number][1] == 1;
    std::vector<int64_t>& places = ofOutput[number];
    ofInput[number] = ofOutput[first];
    isImage[number] = inputs.empty() || layer.getType().starts_with("conv") ||
                      layer.getType() == "pooling2d" ||
                      (isImage[first] && !isAmong(layer, {"permute", "transpose", "reshape", "flatten"}));
    if (isAmong(layer, {"flatten", "reshape"}) && isFlat && isImage[first]) {
      places = flattened(network.shape(first));
    } else if (layer.getType() == "concat" && isFlat) {
      for (const LayerGraph::Edge& input : inputs) {
        const int64_t start = std::ssize(places);
        const std::vector<int64_t>& own = ofOutput[input.layer];
        for (int64_t i = 0; i < network.shape(input.layer)[2]; ++i)
          places.push_back(start + (own.empty() ? i : own[i]));
      }
    } else if (*layer.flatten && !isFlat && isImage[number]) {
      places = flattened(shapes[number]);
    } else if (isFlat && shapes[number] == network.shape(first) &&
               !isAmong(layer, {"fully_connected", "rnn", "gru", "lstm"})) {
      places = ofInput[number];
    }
    if (std::ranges::is_sorted(places)) places.clear();
    if (*layer.flatten) isImage[number] = false;
  }
  return ofInput;
}

}  // namespace trestle
