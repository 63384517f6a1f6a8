#include "convert/keras_layers.h"

#include <set>

#include "convert/keras_config.h"
#include "formats/ini.h"
#include "graph/lists.h"
#include "model/model.h"
#include "model/network.h"

namespace trestle {
namespace {

using namespace keras_config;
using Words = std::vector<std::string>;
using Keys = std::vector<std::pair<std::string, std::string>>;

constexpr size_t mostLayers = 10000;

/// A Keras tensor. As Keras has it, (F) is 1:1:F, (T, F) is 1:T:F and (H, W, C) is H:W:C. With its channels
/// first, (T, F) is F:1:T and (H, W, C) is C:H:W.
struct Value {
  std::string layer;
  int rank = 1;
  bool channelsFirst = false;

  std::string channelAxis() const { return channelsFirst ? "1" : "3"; }
};
using Values = std::vector<Value>;

class Builder {
 public:
  explicit Builder(const Words& overrides) : overrides_(overrides) {}

  Description describe(const json& root) {
    const Fields model(root);
    if (!isModel(model))
      throw model.error("class_name", "only Sequential and Functional models describe their layers");
    std::set<std::string> unsupported;
    survey(model, unsupported, 0);
    if (!unsupported.empty()) {
      throw InputError(
          "these Keras layers are not supported: {:.1000}; in Keras, use model.export(\"model.onnx\", "
          "format=\"onnx\") instead",
          join({unsupported.begin(), unsupported.end()}));
    }
    const Values results = build(model, {});
    for (Value result : results) {
      name_ = result.layer;
      result = arranged(result, result.rank == 3);
      // Our outputs are the layers that nothing reads, in the order of their declaration.
      if (results.size() > 1) helper("identity", {result}, {{"name", name_ + "/output"}});
    }
    Section own{"model"};
    if (inputs_.size() > 1) own.set({"input_layers", join(inputs_, ",")});
    sections_.insert(sections_.begin(), own);
    for (const std::string& text : overrides_) applyOverride(sections_, text);
    return std::move(sections_);
  }

 private:
  using Rule = std::function<Value(Builder&, const Fields& config, const Values& inputs)>;

  static bool isModel(const Fields& layer) {
    const std::string kind = layer.text("class_name");
    return kind == "Sequential" || kind == "Functional" || kind == "Model";
  }

  /// A user's class, or a function of keras.ops, may have a layer's name and not its meaning.
  static bool isKerasOwn(const Fields& layer) {
    const std::string module = layer.text("module", "keras.layers");
    const Words alike{"Add", "Subtract", "Multiply", "Concatenate"};
    return module.find("keras.layers") != std::string::npos || module.starts_with("keras.src.layers") ||
           (module.starts_with("keras.src.ops") && std::ranges::count(alike, layer.text("class_name")) > 0);
  }

  static const json& layersOf(const Fields& model) {
    const json& layers = model.object("config")["layers"];
    if (!layers.is_array() || layers.empty()) throw model.object("config").error("layers", "expected a list");
    return layers;
  }

  void survey(const Fields& model, std::set<std::string>& unsupported, int depth) {
    if (depth > deepestKerasModel) throw InputError("its models are nested over {} deep", deepestKerasModel);
    for (const json& entry : layersOf(model)) {
      if (++count_ > mostLayers) throw InputError("it has over {} layers", mostLayers);
      const Fields layer(entry);
      const std::string kind = layer.text("class_name");
      if (isModel(layer)) {
        survey(layer, unsupported, depth + 1);
      } else if (!isKerasOwn(layer) || (kind != "InputLayer" && !rules().contains(kind))) {
        unsupported.insert(kind);
      }
    }
  }

  /// `given` are the inputs of a nested model.
  Values build(const Fields& model, Values given) {
    const Fields config = model.object("config");
    const bool isChain = model.text("class_name") == "Sequential";
    const bool isNested = !given.empty();
    std::map<std::string, Value> values;
    const auto resolve = [&](const json& references) {
      Words names;
      collectReferences(references, names);
      Values found;
      for (const std::string& name : names) {
        if (!values.contains(name)) throw InputError("there is no earlier layer '{}'", name);
        found.push_back(values[name]);
      }
      return found;
    };
    Words inputs;
    collectReferences(config["input_layers"], inputs);
    for (size_t i = 0; i < std::min(inputs.size(), given.size()); ++i) values[inputs[i]] = given[i];
    if (!isNested) inputs_ = inputs;

    for (const json& entry : layersOf(model)) {
      const Fields layer(entry);
      const Fields own = layer.object("config");
      const std::string kind = layer.text("class_name");
      const std::string name = own.text("name");
      if (kind == "InputLayer" && isNested) continue;
      namingLayer(name, [&] {
        if (kind == "InputLayer" || (isChain && given.empty())) {
          name_ = kind == "InputLayer" ? name : name + "_input";
          given = {values[name] = input(own)};
          if (kind == "InputLayer") return;
        }
        const json& nodes = layer["inbound_nodes"];
        if (nodes.size() > 1) throw InputError("a layer that is called more than once is not supported");
        keywords_ = &keywordsOf(nodes);
        const Values operands = isChain ? given : resolve(nodes);
        if (operands.empty()) throw InputError("it has no input");
        given = isModel(layer) ? build(layer, operands) : Values{apply(kind, own, operands)};
        values[name] = given.front();
      });
    }
    if (!isChain) given = resolve(config["output_layers"]);
    if (given.empty()) throw InputError("it has no output");
    return given;
  }

  static void namingLayer(const std::string& name, const std::function<void()>& work) {
    try {
      work();
    } catch (const InputError& problem) {
      throw InputError("the layer {:.100}: {}", name, problem.what());
    }
  }

  Value apply(const std::string& kind, const Fields& config, const Values& inputs) {
    name_ = config.text("name");
    kind_ = kind;
    trainable_ = config.flag("trainable", true);
    config.supportOnly("data_format", "channels_last");
    for (const char* key : {"lora_rank", "quantization_config"}) {
      if (config.has(key)) throw config.error(key, "it is not supported");
    }
    return rules().at(kind)(*this, config, inputs);
  }

  /// The layer that has the Keras layer's name, and its weights. Its value is laid out as its first input.
  Value emit(const std::string& type, const Values& inputs, Keys keys = {}) {
    keys.insert(keys.begin(), {"name", name_});
    return helper(type, inputs, keys);
  }

  Value helper(const std::string& type, const Values& inputs, const Keys& keys) {
    Section section{fmt::format("{}/{}{}", name_, type, sections_.size()), {{"type", type}}};
    Words sources;
    for (const Value& input : inputs) sources.push_back(input.layer);
    if (!inputs.empty()) section.set({"input_layers", join(sources, ",")});
    if (!trainable_) section.set({"trainable", "false"});
    for (const auto& [key, value] : keys) {
      if (key == "name") {
        section.name = value;
      } else if (key != "activation" || value != "none" || type == "activation") {
        section.set({key, value});
      }
    }
    section.name = toLower(section.name);
    if (isReservedSection(section.name))
      throw InputError("its name is that of a section; rename it in Keras");
    Value result = inputs.empty() ? Value{} : inputs[0];
    result.layer = sections_.emplace_back(std::move(section)).name;
    return result;
  }

  Value arranged(const Value& value, bool channelsFirst) {
    if (value.rank == 1 || value.channelsFirst == channelsFirst) return value;
    return {helper("permute", {value}, {{"direction", channelsFirst ? "3,1,2" : "2,3,1"}}).layer, value.rank,
            channelsFirst};
  }

  Value ofRank(const Value& value, int rank, bool channelsFirst) {
    if (value.rank != rank) throw InputError("it needs an input of {} axes, not {}", rank, value.rank);
    return arranged(value, channelsFirst);
  }

  Dims shapeOf(const Value& value) {
    // Each call traces all the layers so far.
    traced_ += sections_.size();
    if (traced_ > 20 * mostLayers) throw InputError("it has too many such layers");
    Model model;
    model.apply(sections_);
    const auto place = std::ranges::find(sections_, value.layer, &Section::name) - sections_.begin();
    return Network(model.layers(), model).shape(static_cast<int>(place));
  }

  Value input(const Fields& config) {
    std::vector<int64_t> shape =
        numbers(config, config.has("batch_shape") ? "batch_shape" : "batch_input_shape");
    shape.erase(shape.begin());
    const int rank = static_cast<int>(shape.size());
    if (rank < 1 || rank > 3) throw InputError("a sample must have 1 to 3 axes, not {}", rank);
    if (rank == 3) std::ranges::rotate(shape, shape.end() - 1);
    std::string text = listed(shape, ":");
    const std::string key = toLower(name_) + ".input_shape=";
    for (const std::string& given : overrides_) {
      if (toLower(given).starts_with(key)) text = given.substr(key.size());
    }
    if (text.find("-1") != std::string::npos)
      throw InputError("its shape, {}, is open; give one with --set {}SHAPE", text, key);
    trainable_ = true;
    return {emit("input", {}, {{"input_shape", text}}).layer, rank, rank == 3};
  }

  /// A softmax runs over the last axis.
  Value activated(const Value& value, const std::string& function) {
    if (function == "softmax" && value.channelsFirst)
      return helper("activation", {arranged(value, false)}, {{"activation", function}});
    if (function != "none") sections_.back().set({"activation", function});
    return value;
  }

  static std::pair<std::string, std::string> biasOf(const Fields& config) {
    return {"disable_bias", flag(!config.flag("use_bias", true))};
  }

  int spatialAxes() const { return kind_.find("1D") == std::string::npos ? 2 : 1; }

  Value dense(const Fields& config, const Values& x) {
    return activated(
        emit("fully_connected", {arranged(x[0], false)}, {{"unit", sizes(config, "units")}, biasOf(config)}),
        activationOf(config, "activation"));
  }

  /// A Dense layer takes each step on its own anyway.
  Value distributed(const Fields& config, const Values& x) {
    config.object("layer").supportOnly("class_name", "Dense");
    return dense(config.object("layer").object("config"), x);
  }

  /// How Keras 2 records an operator between tensors.
  Value operation(const Fields& config, const Values& x) {
    static const std::map<std::string, std::string> kinds{{"__operators__.add", "Add"},
                                                          {"math.add", "Add"},
                                                          {"math.subtract", "Subtract"},
                                                          {"math.multiply", "Multiply"}};
    const auto found = kinds.find(config.text("function"));
    if (found == kinds.end()) throw config.error("function", "only +, - and * are supported");
    kind_ = found->second;
    return merge(config, x);
  }

  Value convolution(const Fields& config, const Values& inputs) {
    const Value x = ofRank(inputs[0], spatialAxes() + 1, true);
    const std::string type = spatialAxes() == 1 ? "conv1d" : "conv2d";
    Keys keys{{"kernel_size", sizes(config, "kernel_size")},
              {"stride", sizes(config, "strides")},
              {"dilation", sizes(config, "dilation_rate")},
              {"padding", config.text("padding")}};
    Value y;
    if (config.has("depth_multiplier")) {
      const int64_t channels = shapeOf(x)[0];
      keys =
          joined(keys, {{"groups", std::to_string(channels)},
                        {"filters", std::to_string(channels * config.size("depth_multiplier", {}, 4096))}});
    } else {
      keys = joined(keys, {{"groups", std::to_string(config.size("groups", 1))},
                           {"filters", sizes(config, "filters")}});
    }
    if (kind_.starts_with("Separable")) {
      y = helper(type, {x}, joined(keys, {{"name", name_ + "/depthwise"}, {"disable_bias", "true"}}));
      y = emit(type, {y},
               {{"filters", sizes(config, "filters")},
                {"kernel_size", spatialAxes() == 1 ? "1" : "1,1"},
                biasOf(config)});
    } else if (kind_.ends_with("Transpose")) {
      y = emit("conv2dtranspose", {x}, joined(keys, {{"padding", croppingOf(config)}, biasOf(config)}));
    } else {
      y = emit(type, {x}, joined(keys, {biasOf(config)}));
    }
    return activated(y, activationOf(config, "activation"));
  }

  /// With `same`, a transposed convolution multiplies the size by the stride.
  static std::string croppingOf(const Fields& config) {
    if (config.has("output_padding")) throw config.error("output_padding", "it is not supported");
    const auto size = numbers(config, "kernel_size");
    const auto stride = numbers(config, "strides");
    if (std::ranges::count(numbers(config, "dilation_rate"), 1) != 2 || size.size() != 2 ||
        stride.size() != 2)
      throw config.error("dilation_rate", "only (1, 1) is supported");
    std::vector<int64_t> sides;
    for (size_t axis = 0; axis < 2; ++axis) {
      if (stride[axis] < 1 || stride[axis] > size[axis])
        throw config.error("strides", "they must be from 1 to the kernel's size");
      const int64_t total = config.text("padding") == "same" ? size[axis] - stride[axis] : 0;
      sides = joined(sides, {total / 2, total - (total / 2)});
    }
    return listed(sides);
  }

  Value pooling(const Fields& config, const Values& inputs) {
    const Value x = ofRank(inputs[0], spatialAxes() + 1, true);
    const std::string how = kind_.find("Max") == std::string::npos ? "average" : "max";
    if (kind_.starts_with("Global")) {
      const bool keeps = config.flag("keepdims", false);
      const Value y = emit("pooling2d", {x}, {{"pooling", "global_" + how}, {"flatten", flag(!keeps)}});
      return keeps ? y : Value{y.layer};
    }
    const std::string height = spatialAxes() == 1 ? "1," : "";
    return emit("pooling2d", {x},
                {{"pooling", how},
                 {"pool_size", height + sizes(config, "pool_size")},
                 {"stride", height + sizes(config, "strides")},
                 {"padding", config.text("padding")}});
  }

  Value zeroPadding(const Fields& config, const Values& inputs) {
    const Value x = ofRank(inputs[0], 3, true);
    const std::vector<int64_t> sides = numbers(config, "padding");
    if (sides.size() != 4) throw config.error("padding", "expected ((top, bottom), (left, right))");
    return emit("zero_padding2d", {x}, {{"padding", listed(sides)}});
  }

  static void checkLastAxis(const Fields& config, const Value& x) {
    const std::vector<int64_t> axes = numbers(config, "axis");
    if (axes.size() != 1 || (axes[0] != -1 && axes[0] != x.rank))
      throw config.error("axis", "only the last is supported");
  }

  Value batchNorm(const Fields& config, const Values& x) {
    checkLastAxis(config, x[0]);
    config.supportOnly("renorm", false);
    return emit("batch_normalization", {x[0]},
                {{"axis", x[0].channelAxis()},
                 {"epsilon", number(config, "epsilon")},
                 {"momentum", number(config, "momentum")},
                 {"freeze_statistics", flag(!trainable_)}});
  }

  Value normalization(const Fields& config, const Values& x) {
    checkLastAxis(config, x[0]);
    config.supportOnly("invert", false);
    if (config.has("mean")) throw config.error("mean", "only a layer that was adapted to data is supported");
    trainable_ = false;
    return emit("batch_normalization", {x[0]},
                {{"axis", x[0].channelAxis()}, {"epsilon", "1e-14"}, {"freeze_statistics", "true"}});
  }

  Value layerNorm(const Fields& config, const Values& x) {
    checkLastAxis(config, x[0]);
    config.supportOnly("rms_scaling", false);
    return emit("layer_normalization", {x[0]},
                {{"axis", x[0].channelAxis()}, {"epsilon", number(config, "epsilon")}});
  }

  Value activation(const Fields& config, const Values& x) {
    std::string function = toLower(kind_);
    if (kind_ == "Activation") function = activationOf(config, "activation");
    if (kind_ == "Softmax") checkLastAxis(config, x[0]);
    if (kind_ == "ELU") config.supportOnly("alpha", 1.0);
    return emit("activation", {function == "softmax" ? arranged(x[0], false) : x[0]},
                {{"activation", function}});
  }

  Value rectifier(const Fields& config, const Values& x) {
    config.supportOnly("threshold", 0.0);
    const std::string slope = number(config, config.has("alpha") ? "alpha" : "negative_slope");
    if (config["negative_slope"] == 0 && !config.has("max_value"))
      return emit("activation", {x[0]}, {{"activation", "relu"}});
    Keys keys{{"negative_slope", slope}};
    if (config.has("max_value")) keys.emplace_back("max_value", number(config, "max_value"));
    return emit("rectifier", {x[0]}, keys);
  }

  Value reshape(const Fields& config, const Values& inputs) {
    const Value x = arranged(inputs[0], false);
    if (kind_ == "Flatten") return {emit("flatten", {x}).layer};
    std::vector<int64_t> shape = numbers(config, "target_shape");
    if (shape.size() > 3) throw config.error("target_shape", "a sample can have 3 axes at most");
    if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
      *open = shapeOf(x).count();
      for (const int64_t& size : shape) *open /= &size == &*open ? 1 : std::max<int64_t>(size, 1);
    }
    return {emit("reshape", {x}, {{"target_shape", listed(shape, ":")}}).layer,
            static_cast<int>(shape.size())};
  }

  Value merge(const Fields& config, const Values& inputs) {
    const int rank = std::ranges::max(inputs, {}, &Value::rank).rank;
    const bool channelsFirst = inputs[0].channelsFirst &&
                               std::ranges::all_of(inputs, [&](const Value& x) { return x.rank == rank; });
    Values x;
    for (const Value& input : inputs)
      x.push_back({arranged(input, channelsFirst).layer, rank, channelsFirst});
    if (kind_ == "Concatenate") {
      int64_t axis = numbers(config, "axis")[0];
      if (axis < -rank || axis == 0 || axis > rank) throw config.error("axis", "it is no axis of a sample");
      axis = (axis < 0 ? axis + 4 : axis + 3 - rank);
      return emit("concat", x, {{"axis", std::to_string(channelsFirst ? (axis % 3) + 1 : axis)}});
    }
    if (x.size() == 1) throw InputError("arithmetic with a constant is not supported; use Rescaling");
    const std::string type = kind_ == "Average" ? "add" : toLower(kind_);
    Value y = x[0];
    for (size_t i = 1; i + 1 < x.size(); ++i) y = helper(type, {y, x[i]}, {});
    y = emit(type, {y, x.back()});
    if (kind_ != "Average") return y;
    return helper("rescale", {y}, {{"scale", fmt::format("{}", 1.0 / static_cast<double>(x.size()))}});
  }

  Value embedding(const Fields& config, const Values& x) {
    config.supportOnly("mask_zero", false);
    return {emit("embedding", {ofRank(x[0], 1, false)},
                 {{"in_dim", sizes(config, "input_dim")}, {"out_dim", sizes(config, "output_dim")}})
                .layer,
            2};
  }

  static Keys recurrentKeys(const std::string& kind, const Fields& config, const Values& x) {
    for (const char* key : {"go_backwards", "stateful", "return_state", "time_major"})
      config.supportOnly(key, false);
    if (x.size() > 1) throw InputError("an initial state or a mask is not supported");
    const bool resetsAfter = kind == "GRU" && config.flag("reset_after", true);
    Keys keys{{"unit", sizes(config, "units")},
              {"hidden_state_activation", activationOf(config, "activation")},
              {"integrate_bias", flag(!resetsAfter)},
              {"return_sequences", flag(config.flag("return_sequences", false))},
              biasOf(config)};
    if (kind == "GRU") keys.emplace_back("reset_after", flag(resetsAfter));
    if (kind != "SimpleRNN")
      keys.emplace_back("recurrent_activation", activationOf(config, "recurrent_activation"));
    return keys;
  }

  Value recurrent(const Fields& config, const Values& x) {
    const Value y = emit(kind_ == "SimpleRNN" ? "rnn" : toLower(kind_), {ofRank(x[0], 2, false)},
                         recurrentKeys(kind_, config, x));
    return {y.layer, config.flag("return_sequences", false) ? 2 : 1};
  }

  Value bidirectional(const Fields& config, const Values& x) {
    config.supportOnly("merge_mode", "concat");
    config.object("layer").supportOnly("class_name", "LSTM");
    const Fields inner = config.object("layer").object("config");
    Value y = emit(
        "lstm", {ofRank(x[0], 2, false)},
        joined(recurrentKeys("LSTM", inner, x), {{"bidirectional", "true"}, {"return_sequences", "true"}}));
    if (inner.flag("return_sequences", false)) return y;
    // Each direction's last step: the backward one's is in the first row.
    const Dims shape = shapeOf(y);
    const auto range = [&](const Value& from, const char* axis, int64_t start, int64_t count) {
      return helper("slice", {from},
                    {{"axis", axis},
                     {"start_index", std::to_string(start + 1)},
                     {"end_index", std::to_string(start + count + 1)}});
    };
    const int64_t unit = shape[2] / 2;
    const Value forward = range(range(y, "2", shape[1] - 1, 1), "3", 0, unit);
    const Value backward = range(range(y, "2", 0, 1), "3", unit, unit);
    return {helper("concat", {forward, backward}, {{"axis", "3"}}).layer};
  }

  Value attention(const Fields& config, const Values& inputs) {
    const Fields keywords(*keywords_);
    for (const char* key : {"use_causal_mask", "return_attention_scores"}) keywords.supportOnly(key, false);
    config.supportOnly("use_gate", false);
    for (const char* key : {"attention_mask", "query_mask", "value_mask", "key_mask"}) {
      if (keywords.has(key)) throw keywords.error(key, "it is not supported");
    }
    if (config.has("sliding_window")) throw config.error("sliding_window", "it is not supported");
    // The positional arguments come first, and then the keywords in the order of the alphabet.
    Words roles{"query", "value", "key"};
    std::erase_if(roles, [&](const std::string& role) { return keywords.has(role); });
    if (inputs.size() < 2 || inputs.size() > 3 || roles.size() + inputs.size() < 3)
      throw InputError("it needs a query, a value and perhaps a key");
    roles.resize(roles.size() + inputs.size() - 3);
    for (const char* role : {"key", "query", "value"}) {
      if (keywords.has(role)) roles.emplace_back(role);
    }
    std::map<std::string, Value> x;
    for (size_t i = 0; i < inputs.size(); ++i) x[roles[i]] = ofRank(inputs[i], 2, false);
    x.emplace("key", x["value"]);
    Keys keys{{"num_heads", sizes(config, "num_heads")},
              {"projected_key_dim", sizes(config, "key_dim")},
              {"dropout_rate", number(config, "dropout")},
              biasOf(config)};
    if (config.has("value_dim")) keys.emplace_back("projected_value_dim", sizes(config, "value_dim"));
    if (config.has("output_shape")) keys.emplace_back("output_shape", sizes(config, "output_shape"));
    return emit("multi_head_attention", {x["query"], x["key"], x["value"]}, keys);
  }

  Value upsampling(const Fields& config, const Values& x) {
    return emit(
        "upsample2d", {ofRank(x[0], 3, true)},
        {{"upsample", config.text("interpolation", "nearest")}, {"kernel_size", sizes(config, "size")}});
  }

  Value rescaling(const Fields& config, const Values& x) {
    const std::string key = toLower(name_) + ".scale=";
    const bool isSet = std::ranges::any_of(
        overrides_, [&](const std::string& text) { return toLower(text).starts_with(key); });
    if (x[0].rank == 3 && config["scale"].is_number() && config["scale"] < 0.01 && !isSet) {
      warn(
          fmt::format("[{}] expects pixels up to 255, but image files and bytes arrive as 0..1; for those, "
                      "give --set {}{:g}",
                      name_, key, 255 * config["scale"].get<double>()));
    }
    return emit("rescale", {x[0]},
                {{"scale", number(config, "scale")}, {"offset", number(config, "offset")}});
  }

  Value dropout(const Fields& config, const Values& x) {
    return emit("dropout", {x[0]}, {{"dropout_rate", number(config, "rate")}});
  }

  Value prelu(const Fields& /*config*/, const Values& x) {
    return emit("prelu", {x[0]}, {{"axis", x[0].channelAxis()}});
  }

  Value identity(const Fields& /*config*/, const Values& x) { return emit("identity", {x[0]}); }

  static const std::map<std::string, Rule>& rules() {
    static const std::map<std::string, Rule> table = [] {
      std::map<std::string, Rule> all;
      const auto add = [&](const Rule& rule, std::string_view kinds) {
        for (const std::string& kind : split(kinds, ' ')) all[kind] = rule;
      };
      add(&Builder::dense, "Dense");
      add(&Builder::distributed, "TimeDistributed");
      add(&Builder::operation, "TFOpLambda");
      add(&Builder::convolution,
          "Conv1D Conv2D Conv2DTranspose DepthwiseConv2D SeparableConv1D SeparableConv2D");
      add(&Builder::pooling, "MaxPooling1D MaxPooling2D AveragePooling1D AveragePooling2D");
      add(&Builder::pooling,
          "GlobalMaxPooling1D GlobalMaxPooling2D GlobalAveragePooling1D GlobalAveragePooling2D");
      add(&Builder::zeroPadding, "ZeroPadding2D");
      add(&Builder::upsampling, "UpSampling2D");
      add(&Builder::batchNorm, "BatchNormalization");
      add(&Builder::layerNorm, "LayerNormalization");
      add(&Builder::normalization, "Normalization");
      add(&Builder::rescaling, "Rescaling");
      add(&Builder::activation, "Activation Softmax ELU");
      add(&Builder::rectifier, "ReLU LeakyReLU");
      add(&Builder::prelu, "PReLU");
      add(&Builder::reshape, "Flatten Reshape");
      add(&Builder::merge, "Add Subtract Multiply Average Concatenate");
      add(&Builder::embedding, "Embedding");
      add(&Builder::recurrent, "SimpleRNN GRU LSTM");
      add(&Builder::bidirectional, "Bidirectional");
      add(&Builder::attention, "MultiHeadAttention");
      add(&Builder::dropout, "Dropout SpatialDropout1D SpatialDropout2D");
      add(&Builder::identity,
          "Identity GaussianNoise RandomFlip RandomRotation RandomTranslation RandomZoom");
      return all;
    }();
    return table;
  }

  const Words& overrides_;
  Description sections_;
  Words inputs_;
  size_t count_ = 0;
  size_t traced_ = 0;
  // Of the Keras layer at hand.
  std::string name_;
  std::string kind_;
  bool trainable_ = true;
  const json* keywords_ = nullptr;
};

}  // namespace

Description describeKeras(const config_json::json& model, const std::vector<std::string>& overrides) {
  return Builder(overrides).describe(model);
}

}  // namespace trestle
