// The layer is traced whole, so that its ops fuse, and runs as one step of the tape.
#include "layers/module.h"

#include <atomic>

#include "graph/lists.h"
#include "graph/ops/classes.h"
#include "graph/ops/shape.h"
#include "graph/random.h"
#include "graph/recent.h"
#include "layers/initializer.h"
#include "layers/loss.h"
#include "layers/run_layer.h"
#include "tensor/create.h"
#include "tensor/function.h"
#include "tensor/indexing.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

/// Numbers the layers that have no name, so that two of a type do not start alike.
std::atomic<int64_t> unnamed = 0;

Tensor withFourAxes(const Tensor& x) {
  if (x.rank() == 0 || x.rank() > 4)
    throw InputError("takes a batch of up to three axes, not {}", toString(x.type()));
  Tensor y = x;
  while (y.rank() < 4) y = unsqueeze(y, 1);
  return y;
}

/// Without the leading axes of size 1 that the caller did not have either.
Tensor shapedFor(const Tensor& input, Tensor y) {
  if (y.shape() == withFourAxes(input).shape()) return reshape(y, input.shape());
  int rank = input.rank() < 4 && y.size(1) == 1 ? 3 : 4;
  if (y.size(1) == 1 && y.size(2) == 1) rank = 2;
  if (y.shape().slice(1, 3) == withFourAxes(input).shape().slice(1, 3)) rank = std::max(input.rank(), 2);
  while (y.rank() > rank) y = squeeze(y, 1);
  return y;
}

/// What lasts from call to call.
struct Weights {
  std::shared_ptr<Layer> layer;
  ModuleOptions options;
  std::string name;
  std::map<std::string, Tensor> byName;
  Parameters trained;
  /// i64: the number of calls that have drawn random numbers.
  Tensor draws;

  const Tensor& declare(const WeightSpec& spec, const std::string& engine) {
    if (const auto known = byName.find(spec.name); known != byName.end()) {
      if (known->second.shape() == spec.shape) return known->second;
      throw InputError("needs {} to be {} for this input, but it was made as {}", spec.name,
                       toColonString(spec.shape), toColonString(known->second.shape()));
    }
    const Untraced untraced;
    const EngineScope scope("cpu");  // So that every engine starts from the same bits.
    const Tensor first =
        initialValues(spec.initializer, spec.shape, options.seed, name + ":" + spec.name) * spec.scale;
    const Tensor weight =
        cast(first, spec.hasGradient ? options.dtype : computeType(options.dtype)).on(engine);
    if (spec.hasGradient && *layer->trainable && !spec.frozen) {
      Parameter& parameter = trained.emplace_back(weight.requireGrad());
      parameter.name = name + ":" + spec.name;
      parameter.decay = spec.decay;
      parameter.l2 = spec.l2;
      parameter.clipNorm = *layer->clipGradByNorm;
    }
    return byName[spec.name] = weight;
  }
};

/// The layer on inputs of one set of types. Its function takes those, the weights, and the number of the
/// draw. It gives the results, the weights' new values, the bounds of the ids, and what its gradient needs.
class LayerCall final : public Pass {
 public:
  using Body = std::function<Tensors(Pass& pass, const Tensors& inputs)>;

  LayerCall(Weights& weights, const Tensors& inputs, bool training, const Body& body)
      : weights_(weights), training_(training), batchSize_(inputs[0].size(0)) {
    Context& context = contextOf(inputs[0]);
    const SiteScope scope(Site{weights.name, context.name, SiteScope::current()->productType});
    Subgraph graph{placeholdersFor(inputs)};
    const Tensors results = body(*this, graph.inputs);
    results_ = results.size();
    graph.inputs = joined(graph.inputs, symbols_);
    graph.outputs = results;
    for (const auto& [weight, value] : updates_) graph.outputs.push_back(cast(value, used_[weight].dtype()));
    for (const RangeCheck& check : checks_) graph.outputs.push_back(check.bounds);
    if (isRecording()) graph.outputs = joined(graph.outputs, keptFor(results, graph));
    if (draw_) graph.inputs.push_back(draw_);
    function_ = std::make_shared<Function>(context, captureValues(std::move(graph), constants_));
  }

  Tensors run(const Tensors& inputs) const {
    Tensors arguments = joined(inputs, used_);
    if (draw_) {
      arguments.push_back(copy(weights_.draws));
      weights_.draws += 1;
    }
    const Tensors outputs = function_->call(joined(arguments, constants_));
    auto next = outputs.begin() + static_cast<ptrdiff_t>(results_ + updates_.size());
    for (RangeCheck check : checks_) {
      check.bounds = *next++;
      check.runOrDefer();
    }
    const NoGrad noGrad;
    next = outputs.begin() + static_cast<ptrdiff_t>(results_);
    for (const auto& update : updates_) used_[update.first].assign(*next++);
    return part(outputs, 0, results_);
  }

  bool training() const override { return training_; }
  int64_t batchSize() const override { return batchSize_; }

  Tensor weight(const WeightSpec& spec) override {
    const Tensor& weight = weights_.declare(spec, SiteScope::current()->engine);
    const size_t number = std::ranges::find(used_, weight.id(), &Tensor::id) - used_.begin();
    if (number < used_.size()) return symbols_[number];
    used_.push_back(weight);
    return symbols_.emplace_back(placeholder(weight.type()));
  }

  void update(const Tensor& weight, const std::function<Tensor(const Tensor&)>& change) override {
    const size_t number = std::ranges::find(symbols_, weight.id(), &Tensor::id) - symbols_.begin();
    if (number == symbols_.size()) throw InputError("only a weight can be updated");
    Tensor& value = updates_.try_emplace(number, weight).first->second;
    value = change(value);
  }

  Tensor mapRandom(const std::function<Scalar(Scalar, Scalar)>& formula, const Tensor& x) override {
    if (!draw_) draw_ = placeholder({DType::i64, {}});
    const std::string stream = fmt::format("{}:{}", weights_.name, streams_++);
    const auto withUniform = [&](Scalar value, Scalar draw) {
      const RandomKey key = foldIn(randomKey(weights_.options.seed, stream), draw);
      return formula(value, randomUniform(key, position(denseStrides(x.shape()))));
    };
    return mapAs(x.type(), withUniform, x, draw_);
  }

  Tensor ids(const Tensor& x, int64_t count) override {
    const Tensor marked =
        mapAs({DType::i64, x.shape()}, [](Scalar id) { return select(equal(id, id), id, -1); }, x);
    if (x.count() > 0)
      checks_.push_back(RangeCheck::of(marked, 0, count - 1, weights_.layer->label() + " an id or a length"));
    return cast(x, DType::i64);
  }

 private:
  static Tensors keptFor(Tensors results, const Subgraph& graph) {
    std::erase_if(results, [](const Tensor& y) { return !isFloat(y.dtype()); });
    return residuals(graph.outputs, gradients(results, placeholdersFor(results), graph.inputs));
  }

  /// Tensors with values that the layer holds become inputs too.
  static Subgraph captureValues(Subgraph graph, Tensors& captured) {
    graph.outputs = rewrite(graph.outputs, [&](const Tensor& x, const Tensors&) {
      if (!x.hasValues()) return Tensors{};
      captured.push_back(x);
      return Tensors{graph.inputs.emplace_back(placeholder(x.type()))};
    });
    return graph;
  }

  Weights& weights_;
  bool training_;
  int64_t batchSize_;
  /// The weights, and what stands for each.
  Tensors used_;
  Tensors symbols_;
  std::map<size_t, Tensor> updates_;
  std::vector<RangeCheck> checks_;
  Tensor draw_;
  int streams_ = 0;
  Tensors constants_;
  size_t results_ = 0;
  std::shared_ptr<Function> function_;
};

}  // namespace

struct Module::State : std::enable_shared_from_this<State> {
  Weights weights;
  bool training = true;
  struct Key {
    std::vector<TensorType> types;
    std::array<bool, 3> modes;
    DType productType;
    bool operator==(const Key&) const = default;
  };
  /// The latest first.
  std::list<std::pair<Key, LayerCall>> calls;

  Tensors run(Tensors inputs, bool isLoss, const LayerCall::Body& body) {
    if (!weights.draws) {
      const Untraced untraced;
      const EngineScope scope(weights.layer->engine.valueOr(inputs[0].engine()));
      weights.draws = zeros({}, DType::i64);
    }
    for (Tensor& x : inputs) {
      if (weights.layer->engine.has()) x = x.on(weights.draws.engine());
      if (x.engine() != weights.draws.engine())
        throw InputError("is on '{}', but an input is on '{}'; move it with on()", weights.draws.engine(),
                         x.engine());
    }
    if (Tracer* tracer = Tracer::current())
      tracer->switches.push_back({[self = shared_from_this()] { return self->training; }, training});
    const Key key{typesOf(inputs), {isLoss, training, isRecording()}, SiteScope::current()->productType};
    constexpr size_t mostCalls = 64;
    if (!bringToFront(calls, mostCalls, [&](const auto& entry) { return entry.first == key; }))
      calls.emplace_front(std::piecewise_construct, std::tie(key), std::tie(weights, inputs, training, body));
    return calls.front().second.run(inputs);
  }
};

Module::Module(std::shared_ptr<Layer> layer, const ModuleOptions& options)
    : state_(std::make_shared<State>()) {
  if (!layer) throw InputError("a Module needs a layer");
  layer->checkRequired();
  if (layer->sharedFrom.has()) throw layer->sharedFrom.error("to share weights, call one Module twice");
  if (!isFloat(options.dtype) || isEncoded(options.dtype))
    throw layer->error(
        fmt::format("can have weights of f32, f64, f16 or bf16, not {}", toString(options.dtype)));
  const std::string name =
      layer->name.has() ? *layer->name : fmt::format("{} {}", layer->getType(), unnamed++);
  state_->weights = {std::move(layer), options, name};
}

Tensor Module::operator()(const Tensor& x) const {
  const Tensors outputs = (*this)(Tensors{x});
  if (outputs.size() > 1) throw state_->weights.layer->error("has several outputs; call it with Tensors{x}");
  return outputs[0];
}

Tensors Module::operator()(const Tensors& inputs) const {
  const Layer& layer = *state_->weights.layer;
  const DType dtype = state_->weights.options.dtype;
  return inLayer(layer, [&] {
    // A layer that takes no input still needs the size of the batch.
    const Layer::Arity arity = layer.inputCount().most == 0 ? Layer::Arity{} : layer.inputCount();
    if (inputs.size() < std::max<size_t>(arity.least, 1) || inputs.size() > arity.most)
      throw InputError("cannot take {} inputs", inputs.size());
    return state_->run(inputs, false, [&](Pass& pass, const Tensors& given) {
      Tensors batch;
      std::ranges::transform(given, std::back_inserter(batch), withFourAxes);
      Tensors outputs = runLayer(layer, pass, layer.inputCount().most == 0 ? Tensors{} : batch).outputs;
      for (Tensor& y : outputs) {
        // Some layers keep their states in f32, whatever their weights are.
        if (!state_->weights.byName.empty() && given[0].dtype() == dtype && dtype != DType::f32)
          y = cast(y, dtype);
        y = shapedFor(given[0], y);
      }
      return outputs;
    });
  });
}

Tensor Module::loss(const Tensor& x, const Tensor& label) const {
  const Layer& layer = *state_->weights.layer;
  const auto* loss = dynamic_cast<const Loss*>(&layer);
  if (loss == nullptr) throw layer.error("is not a loss");
  const auto body = [&](Pass& pass, const Tensors& given) -> Tensors {
    const Tensor input =
        withFourAxes(cast(given[0], isFloat(x.dtype()) ? computeType(x.dtype()) : DType::f32));
    const Tensor scores = loss->link() == "none" ? runLayer(layer, pass, {input}).outputs[0] : input;
    Tensor target = withFourAxes(given[1]);
    if (!isFloat(label.dtype()) && label.count() * scores.size(3) == scores.count() && scores.size(3) > 1) {
      const Tensor ids = reshape(given[1], scores.shape().with(3, 1));
      pass.ids(loss->countsRows() ? map([](Scalar id) { return maximum(id, 0); }, ids) : ids, scores.size(3));
      target = oneHot(ids, scores.size(3), scores.dtype());
    }
    if (target.shape() != scores.shape())
      throw InputError("the label {} does not fit {}", toString(label.type()), toString(x.type()));
    target = cast(target, scores.dtype());
    if (pass.training()) loss->learn(pass, input, target);
    return {loss->loss(scores, target)};
  };
  return inLayer(layer, [&] { return state_->run({x, label}, true, body)[0]; });
}

void Module::setTraining(bool training) const {
  if (Tracer::current() != nullptr)
    throw state_->weights.layer->error("setTraining belongs outside a compiled function");
  state_->training = training;
}

Parameters Module::parameters() const {
  weights();
  return state_->weights.trained;
}

const std::map<std::string, Tensor>& Module::weights() const {
  if (!state_->weights.draws) throw state_->weights.layer->error("has no weights before its first call");
  return state_->weights.byName;
}

Parameters parametersOf(const std::vector<Module>& modules) {
  Parameters all;
  for (const Module& module : modules) all = joined(std::move(all), module.parameters());
  return all;
}

}  // namespace trestle
