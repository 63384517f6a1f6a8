#include "model/network.h"

#include "engine/engine.h"
#include "engine/plan.h"
#include "engine/variable.h"
#include "graph/lists.h"
#include "graph/ops/classes.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "graph/random.h"
#include "layers/decoding.h"
#include "layers/initializer.h"
#include "layers/run_layer.h"
#include "model/quantizer.h"

namespace trestle {
namespace {

/// The flag of a bad id holds its layer and its limit, since one layer may take ids of several kinds.
constexpr int64_t flagsPerCount = LayerGraph::mostLayers + 1;

std::string engineNamed(const Property<std::string>& key) {
  try {
    return Engine::Global().getRegisteredContext(*key).name;
  } catch (const InputError& problem) {
    throw key.error(problem.what());
  }
}

}  // namespace

class Network::LayerPass final : public Pass {
 public:
  LayerPass(Network& network, int layer, Trace& trace) : network_(network), layer_(layer), trace_(trace) {}

  bool training() const override { return trace_.training; }
  /// A distributed layer takes each row for a whole sequence.
  Decoding* decoding() const override {
    const Layer& layer = network_.layerAt(layer_);
    if (trace_.decoding == nullptr || *layer.distribute) return nullptr;
    return trace_.decoding->bystanders.contains(*layer.name) ? nullptr : trace_.decoding;
  }
  int64_t batchSize() const override { return trace_.inputs.at(0).size(0); }
  Tensor weight(const WeightSpec& spec) override {
    const Weight& own = network_.declare(layer_, spec);
    return network_.quantizer_ ? network_.quantizer_->weight(own, trace_) : own.variable->tensor();
  }

  void update(const Tensor& weight, const std::function<Tensor(const Tensor&)>& change) override {
    const std::shared_ptr<Variable>& variable = weight.node().variable;
    if (!variable) throw InputError("only a weight can be updated");
    Tensor& value = trace_.updates.try_emplace(variable->name, Update{variable, weight}).first->second.value;
    value = change(value);
  }

  Tensor ids(const Tensor& x, int64_t count) override {
    const auto limit = static_cast<double>(count);
    if (network_.declaring_) network_.noteIds(layer_, x, count, trace_.inputs);
    const auto isBad = [&](Scalar id) { return select(id > -1, id >= limit, 1); };
    const Tensor anyBad = reshape(max(mapAs({DType::f32, x.shape()}, isBad, x), allAxes(x.rank())), {});
    const auto raise = [&](Scalar old, Scalar bad) {
      const Scalar flag =
          ExprBuilder::current().constant({.integer = (count * flagsPerCount) + layer_ + 1}, DType::i64);
      return maximum(old, bad.to(DType::i64) * flag);
    };
    flagBadData([&](const Tensor& old) { return mapAs(old.type(), raise, old, anyBad); });
    return cast(x, DType::i64);
  }

  /// Rounding would turn a NaN into a number. Its flag has a count of 0.
  void checkFinite(const Tensor& x) {
    const Tensor largest =
        reshape(max(map([](Scalar value) { return abs(value); }, x), allAxes(x.rank())), {});
    flagBadData([&](const Tensor& old) {
      const auto flag = [&](Scalar old, Scalar size) { return select(size < HUGE_VAL, old, layer_ + 1); };
      return mapAs(old.type(), flag, old, largest);
    });
  }

  Tensor mapRandom(const std::function<Scalar(Scalar, Scalar)>& formula, const Tensor& x) override {
    const std::string stream = fmt::format("{}:{}", network_.site(layer_)->layer, draws_++);
    const auto withUniform = [&](Scalar value, Scalar step, Scalar firstSample) {
      const RandomKey key = foldIn(randomKey(*network_.settings_.seed, stream), step);
      const Scalar place = position(denseStrides(x.shape()));
      if (!trace_.firstSample) return formula(value, randomUniform(key, place));
      // The batches of a step draw what one large batch would.
      const int64_t perSample = x.count() / batchSize();
      return formula(value, randomUniform(key, place + firstSample * static_cast<double>(perSample)));
    };
    const Tensor step = network_.step().tensor();
    return mapAs(x.type(), withUniform, x, step, trace_.firstSample ? trace_.firstSample : step);
  }

 private:
  void flagBadData(const std::function<Tensor(const Tensor&)>& change) {
    network_.checksData_ = true;
    update(network_.badData_->tensor(), change);
  }

  Network& network_;
  int layer_;
  Trace& trace_;
  int draws_ = 0;
};

Network::Network(const std::vector<std::shared_ptr<Layer>>& layers, const ModelSettings& settings)
    : settings_(settings), graph_(layers) {
  placeLayers();
  findInputs();
  const SiteScope scope(home_);
  step_ = std::make_shared<Variable>("step", TensorType{DType::i64, {}});
  badData_ = std::make_shared<Variable>("the layer that met bad data", TensorType{DType::i64, {}});

  const Tensors inputs = inputsFor(*settings.batchSize);
  const Trace first = trace(inputs, true);
  declaring_ = false;
  for (const Tensors& outputs : first.outputs) shapes_.push_back(sampleShape(outputs[0]));
  for (const Tensor& result : results(first)) resultShapes_.push_back(sampleShape(result));
  findHeads();
  for (const Head& head : heads_)
    loss(first, head, placeholder({DType::f32, first.outputs[head.layer][0].shape()}));
  quantizer_ = Quantizer::create(*this, first);
  if (quantizer_) quantizer_->declareRanges(trace(inputs, true), trace(inputs, false));
}

Network::~Network() = default;

const CodedWeight* Network::codesOf(const Weight& weight) const {
  return quantizer_ ? quantizer_->codesOf(weight) : nullptr;
}

std::vector<Variable*> Network::ranges() const {
  std::vector<Variable*> ranges;
  if (!quantizer_) return ranges;
  for (const auto& entry : quantizer_->ranges()) ranges.push_back(entry.second.get());
  return ranges;
}

void Network::placeLayers() {
  const DType productType = settings_.productType();
  for (const LayerGraph::Vertex& vertex : graph_.vertices) {
    const Layer& layer = *vertex.layer;
    sites_.push_back(std::make_shared<const Site>(
        Site{*layer.name, engineNamed(layer.engine.has() ? layer.engine : settings_.engine), productType}));
  }
  home_ = std::make_shared<const Site>(Site{"", sites_[graph_.order.back()]->engine});
}

void Network::findInputs() {
  std::vector<int> layers = graph_.order;
  std::erase_if(layers, [&](int layer) {
    const LayerGraph::Vertex& vertex = graph_.vertices[layer];
    return !vertex.inputs.empty() || vertex.layer->inputCount().most == 0;
  });
  if (layers.empty()) throw InputError("the model has no input; give a layer an input_shape");
  for (const int number : graph_.reorder(layers, settings_.inputLayers)) {
    const Layer& layer = layerAt(number);
    for (const Dims& shape : *layer.inputShape) {
      inputLayers_.push_back(number);
      inputFields_.push_back({*layer.name, shape});
    }
  }
}

void Network::findHeads() {
  std::map<int, Head> heads;
  std::vector<int> layers;
  for (const int number : graph_.order) {
    const LayerGraph::Vertex& vertex = graph_.vertices[number];
    const Layer& layer = *vertex.layer;
    Head head{number, std::dynamic_pointer_cast<const Loss>(vertex.layer), layer.activation.valueOr("none")};
    if (head.loss) {
      if (!vertex.consumers.empty() || head.link != "none" || *layer.flatten || *layer.distribute) {
        throw layer.error("is a loss, so nothing can follow it: no layer, activation, flatten or distribute");
      }
      const std::string before =
          vertex.inputs.empty() ? "none" : layerAt(vertex.inputs[0].layer).activation.valueOr("none");
      head.link = head.loss->link() == "none" ? before : head.loss->link();
      if (before != "none" && before == head.loss->link()) {
        warn(layer
                 .error(fmt::format(
                     "applies {} itself, so that is done twice; remove the activation before it", before))
                 .what());
      }
    } else if (!vertex.consumers.empty() || *settings_.loss == "none") {
      continue;
    } else if (*settings_.loss == "mse" ||
               ((head.link == "softmax" || head.link == "sigmoid") && !*layer.flatten)) {
      head.loss = std::dynamic_pointer_cast<const Loss>(
          std::shared_ptr(createLayer(*settings_.loss == "mse" ? "mse" : "cross_" + head.link)));
    } else {
      throw layer.error(
          "is a last layer, so with loss = cross it must end in activation = softmax or sigmoid");
    }
    layers.push_back(number);
    heads.emplace(number, head);
  }
  for (const int number : graph_.reorder(layers, settings_.labelLayers)) {
    heads_.push_back(heads.at(number));
    if (layers.size() > 1 && heads_.back().loss->countsRows())
      throw heads_.back().loss->error("averages over rows, so it must be the model's only loss");
  }
}

std::vector<Field> Network::labelFields() const {
  std::vector<Field> fields;
  for (const Head& head : heads_) {
    Field& field =
        fields.emplace_back(Field{sites_[head.layer]->layer, shapes_[head.layer], Field::Role::values});
    if (head.link == "softmax" || head.loss->takesClasses()) field.role = Field::Role::classes;
    if (head.link == "sigmoid") field.role = Field::Role::binary;
    field.skipsNegatives = head.loss->countsRows();
  }
  return fields;
}

std::vector<Field> Network::fields(bool withLabels) const {
  return withLabels ? joined(inputFields_, labelFields()) : inputFields_;
}

std::vector<int> Network::resultLayers() const {
  std::vector<int> layers;
  for (int layer = 0; layer < std::ssize(graph_.vertices); ++layer) {
    if (graph_.vertices[layer].consumers.empty()) layers.push_back(layer);
  }
  return layers.size() == resultShapes_.size() ? layers : std::vector(resultShapes_.size(), -1);
}

int Network::ownerOfWeights(int layer) const {
  for (size_t hops = 0; layerAt(layer).sharedFrom.has(); ++hops) {
    const Layer& user = layerAt(layer);
    if (*user.sharedFrom == *user.name) break;  // As in the first step of what nntrainer has unrolled.
    layer = graph_.find(*user.sharedFrom, user.sharedFrom);
    if (hops > graph_.vertices.size())
      throw user.sharedFrom.error("the layers share from each other in a circle");
    if (!user.sharesWith(layerAt(layer))) throw user.sharedFrom.error("that layer is of another type");
  }
  return layer;
}

const Weight& Network::declare(int layer, const WeightSpec& spec) {
  const int ownerNumber = ownerOfWeights(layer);
  const Layer& owner = layerAt(ownerNumber);
  const std::string name = *owner.name + ":" + spec.name;
  if (spec.shape.size() != 4)
    throw InputError("the weight {} must be B:C:H:W, not {}", name, toString(spec.shape));
  if (!declaring_ && !weights_.contains(name))
    throw InputError("must ask for the weight {} in training too", name);
  const auto [entry, isNew] = weights_.try_emplace(name);
  Weight& weight = entry->second;
  if (isNew) {
    // Always drawn on the CPU, so that every engine starts from the same bits.
    const auto initialize = [this, &weight](std::byte* values) {
      const SiteScope scope(Site{});
      const Tensor first =
          initialValues(weight.spec.initializer, weight.spec.shape, *settings_.seed, weight.variable->name);
      Runtime runtime({.threads = static_cast<int>(settings_.threads.valueOr(0))});
      Plan plan(runtime, Program{.outputs = {first * weight.spec.scale}});
      plan.run();
      plan.fetch(0, {values, static_cast<size_t>(first.type().bytes())});
    };
    const SiteScope scope(sites_[ownerNumber]);
    weight = {spec, std::make_shared<Variable>(name, TensorType{DType::f32, spec.shape}, initialize),
              ownerNumber, spec.hasGradient && *owner.trainable && !spec.frozen,
              settings_.clipGradByNorm.valueOr(*owner.clipGradByNorm)};
  }
  if (weight.spec.shape != spec.shape) {
    throw InputError("needs {} to be {}, but another layer has it as {}", name, toColonString(spec.shape),
                     toColonString(weight.spec.shape));
  }
  if (!declaring_) return weight;
  if (layer == ownerNumber) weight.spec = spec;
  // A .bin file has a shared weight at its last user if it has a gradient, and otherwise at its first.
  if (!isNew && spec.hasGradient) std::erase(fileOrder_, &weight);
  if (isNew || spec.hasGradient) fileOrder_.push_back(&weight);
  return weight;
}

void Network::noteIds(int layer, const Tensor& x, int64_t count, const Tensors& inputs) {
  // Through views and concatenation, and no further: ids that were computed say nothing about the input.
  for (std::vector pending{std::pair(x, false)}; !pending.empty();) {
    const auto [next, partly] = std::move(pending.back());
    pending.pop_back();
    const Op* op = next.node().op;
    if (op != nullptr && (op->view != nullptr || op == &concatOp)) {
      for (const Tensor& source : next.node().inputs)
        pending.emplace_back(source, partly || source.count() > next.count());
    }
    const auto input = std::ranges::find(inputs, next.id(), &Tensor::id);
    if (input == inputs.end()) continue;
    Field& field = inputFields_[input - inputs.begin()];
    field.idCount = field.idCount == 0 ? count : std::min(field.idCount, count);
    field.partlyIds = field.partlyIds || partly;
    field.takesWords = field.takesWords && layerAt(layer).getType() == "embedding";
  }
}

InputError Network::badDataError(int64_t flag) const {
  const int layer = static_cast<int>((flag % flagsPerCount) - 1);
  if (flag < flagsPerCount)
    return layerAt(layer).error("met NaN or an infinity in the data, which cannot be quantised");
  return layerAt(layer).error(
      fmt::format("met an id or a length in the data that is not a whole number from 0 to {}",
                  (flag / flagsPerCount) - 1));
}

void Network::traceLayer(int layer, Tensors inputs, Trace& trace) {
  const Layer& own = layerAt(layer);
  for (const LayerGraph::Edge& edge : graph_.vertices[layer].inputs) {
    const Layer& source = layerAt(edge.layer);
    const Tensors& outputs = trace.outputs[edge.layer];
    if (!source.repeatsOutput() && edge.output >= std::ssize(outputs)) {
      throw own.inputLayers.error(
          fmt::format("{} has no output {}; they count from 0", source.label(), edge.output));
    }
    inputs.push_back(outputs[source.repeatsOutput() ? 0 : edge.output]);
  }
  LayerPass pass(*this, layer, trace);
  auto [outputs, raw] = runLayer(own, pass, inputs);
  trace.raw[layer] = dynamic_cast<const Loss*>(&own) != nullptr ? inputs[0] : raw;
  trace.outputs[layer] = std::move(outputs);
}

Trace Network::trace(const Tensors& inputs, bool training, const Tensor& firstSample, Decoding* decoding) {
  const size_t count = graph_.vertices.size();
  Trace trace{training, inputs, firstSample, std::vector<Tensors>(count), Tensors(count), {}, decoding};
  std::vector<Tensors> fed(count);
  for (size_t i = 0; i < inputs.size(); ++i) fed[inputLayers_[i]].push_back(inputs[i]);
  for (const int layer : graph_.order) {
    const SiteScope scope(sites_[layer]);
    inLayer(layerAt(layer), [&] { traceLayer(layer, fed[layer], trace); });
    if (!quantizer_ || quantizer_->ranges().empty() || decoding != nullptr) continue;
    for (const Tensor& x : fed[layer]) LayerPass(*this, layer, trace).checkFinite(x);
  }
  return trace;
}

void Network::learn(Trace& trace, const Head& head, const Tensor& label) {
  const SiteScope scope(sites_[head.layer]);
  LayerPass pass(*this, head.layer, trace);
  inLayer(layerAt(head.layer), [&] { head.loss->learn(pass, trace.raw[head.layer], label); });
}

Tensor Network::loss(const Trace& trace, const Head& head, const Tensor& label) const {
  const SiteScope scope(sites_[head.layer]);
  const Tensor& x = head.loss->link() == "none" ? trace.outputs[head.layer][0] : trace.raw[head.layer];
  const Tensor loss =
      inLayer(layerAt(head.layer), [&] { return head.loss->loss(cast(x, DType::f32), label); });
  // An evaluation reads the logits for its accuracy too, and would compute them twice.
  return trace.training ? classifyInChunks(loss) : loss;
}

Tensors Network::results(const Trace& trace) const {
  Tensors results;
  for (size_t layer = 0; layer < graph_.vertices.size(); ++layer) {
    if (!graph_.vertices[layer].consumers.empty()) continue;
    const SiteScope scope(sites_[layer]);
    for (const Tensor& output : trace.outputs[layer]) results.push_back(cast(output, DType::f32));
  }
  return results;
}

Tensor Network::scores(const Trace& trace) const {
  const Tensor first = results(trace)[0];
  return first.node().op == &softmaxOp ? first.node().inputs[0] : first;
}

Tensors Network::inputsFor(int64_t batch) const {
  Tensors inputs;
  for (const Field& field : inputFields_)
    inputs.push_back(placeholder({DType::f32, batched(batch, field.shape)}));
  return inputs;
}

}  // namespace trestle
