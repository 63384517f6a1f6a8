#include "tensor/autograd.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "tensor/create.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

thread_local bool recording = true;

const Op detachOp{
    .name = "detach",
    .definition = [](const Tensors& in, const Attrs&) { return in; },
    .gradient = [](const Backward&) { return Tensors(1); },
};

struct Roots {
  Roots(const Tensors& outputs, const Tensors& given) {
    if (!given.empty() && given.size() != outputs.size())
      throw InputError("there are {} outputs but {} seeds", outputs.size(), given.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& y = outputs[i];
      const Tensor seed = given.empty() ? Tensor() : given[i];
      if (!y.requiresGrad())
        throw InputError(
            "this {} has no gradient: it was made under NoGrad, or from no tensor with requireGrad()",
            toString(y.type()));
      if (seed ? seed.shape() != y.shape() : y.count() != 1)
        throw InputError("the gradient of {} needs a seed of that shape; or reduce it to one value",
                         toString(y.type()));
      edges.push_back(historyOf(y));
      seeds.push_back(seed ? cast(seed.on(y.engine()), y.dtype()) : onesLike(y));
    }
  }

  std::vector<Edge> edges;
  Tensors seeds;
};

class UserStep final : public Step {
 public:
  UserStep(const Tensors& given, const Tensors& results, std::function<Tensors(const Gradient&)> backward,
           Saves saves)
      : Step(given, results.size()), backward_(std::move(backward)), saves_(saves) {
    saveAll(has(Saves::inputs) ? given : Tensors{}, has(Saves::outputs) ? results : Tensors{});
    for (const Tensors* tensors : {&given, &results}) {
      for (const Tensor& x : *tensors) slots_.emplace_back(x.type(), x.engine());
    }
  }

  Tensors propagate(const Tensors& upstream, const std::vector<bool>& wanted) override {
    Gradient given{Tensors(inputs.size()), Tensors(outputs), upstream};
    for (size_t i = 0; has(Saves::inputs) && i < inputs.size(); ++i) given.inputs[i] = restore(i);
    for (size_t i = 0; i < outputs; ++i) {
      const auto& [type, engine] = slots_[inputs.size() + i];
      if (has(Saves::outputs)) given.outputs[i] = restore(inputs.size() + i);
      const EngineScope scope(engine);
      if (!upstream[i]) given.upstream[i] = zeros(type.shape, type.dtype);
    }
    Tensors gradients = backward_(given);
    if (gradients.size() != inputs.size())
      throw InputError("a function of {} inputs returned {} gradients", inputs.size(), gradients.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto& [type, engine] = slots_[i];
      Tensor& gradient = gradients[i];
      if (!wanted[i] || !gradient) continue;
      if (gradient.shape() != type.shape)
        throw InputError("the gradient of input {} must be {}, not {}", i, toString(type.shape),
                         toString(gradient.shape()));
      gradient = cast(gradient.on(engine), type.dtype);
    }
    return gradients;
  }

 private:
  bool has(Saves part) const { return saves_ == part || saves_ == Saves::both; }

  std::function<Tensors(const Gradient&)> backward_;
  Saves saves_;
  /// The type and engine of each input, and then of each output.
  std::vector<std::pair<TensorType, std::string>> slots_;
};

}  // namespace

NoGrad::NoGrad(bool off) : wasRecording_(std::exchange(recording, !off)) {}
NoGrad::~NoGrad() { recording = wasRecording_; }
bool isRecording() { return recording; }

Tensor Tensor::requireGrad(bool required) const {
  Held& held = Held::of(*this);
  if (required && !isFloat(dtype()))
    throw InputError("only floats have gradients, not {}", toString(dtype()));
  if (required == requiresGrad()) return *this;
  if (!required && !leafOf(*this))
    throw InputError("only a leaf can stop requiring a gradient; use detach()");
  held.base = {};
  held.history = {required ? std::make_shared<Leaf>() : nullptr};
  if (required) held.history.step->trace = held.storage->trace;  // A captured tensor outlasts the trace.
  return *this;
}

bool Tensor::requiresGrad() const {
  const Held& held = Held::of(*this);
  return (held.base ? Held::of(held.base) : held).history.step != nullptr;
}

Tensor Tensor::grad() const {
  if (Tracer* trace = Tracer::current()) trace->watch(*this);
  if (const auto leaf = leafOf(*this)) return leaf->grad();
  if (requiresGrad())
    throw InputError("only a leaf collects a gradient; for a computed tensor call grad(outputs, inputs)");
  return {};
}

void Tensor::zeroGrad() const {
  if (Tracer* trace = Tracer::current()) trace->watch(*this);
  if (const auto leaf = leafOf(*this)) leaf->setGrad({});
}

Tensor Tensor::detach() const {
  if (!hasValues()) return apply(detachOp, {*this})[0];
  return hold(Held::of(*this).storage, Held::of(*this).view);
}

void Tensor::backward(const Tensor& seed, bool keepGraph) const {
  const NoGrad noGrad;
  const Roots roots({*this}, {seed});
  const std::vector<Edge> leaves =
      frontier(roots.edges, [](const Step& step) { return step.inputs.empty(); });
  Tensors found = propagate(roots.edges, roots.seeds, leaves, !keepGraph);
  for (size_t i = 0; i < leaves.size(); ++i) {
    const Tensor gradient = std::move(found[i]);
    if (gradient) static_cast<Leaf&>(*leaves[i].step).addToGrad(gradient);
  }
}

Tensors grad(const Tensors& outputs, const Tensors& inputs, const GradOptions& options) {
  const NoGrad scope(!options.createGraph);
  const Roots roots(outputs, options.seeds);
  std::vector<Edge> targets;
  for (const Tensor& x : inputs) {
    if (!x.requiresGrad())
      throw InputError("grad: input {} needs requireGrad() before the outputs are computed", targets.size());
    if (const Held& held = Held::of(x);
        held.base && held.view->wasCaptured && !frontier(roots.edges, &Step::skipsViews).empty())
      throw InputError("grad: input {} is a view that a compiled function captured; pass it as an argument",
                       targets.size());
    targets.push_back(historyOf(x));
  }
  Tensors found = propagate(roots.edges, roots.seeds, targets, !options.keepGraph && !options.createGraph);
  for (size_t i = 0; i < found.size(); ++i) {
    if (!found[i]) found[i] = zerosLike(inputs[i]);
    if (!Held::isAlone(found[i])) found[i] = copy(found[i]);
  }
  return found;
}

Tensors withGradient(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& forward,
                     std::function<Tensors(const Gradient&)> backward, Saves saves) {
  if (!std::ranges::all_of(inputs, &Tensor::hasValues))
    throw InputError(
        "withGradient is for tensors that have values; in a layer, declare an Op with a gradient");
  Tensors outputs;
  {
    const NoGrad noGrad;
    outputs = forward(inputs);
    // An output gets a history of its own, so it cannot be an input or anything else that is known elsewhere.
    for (Tensor& y : outputs) y = Held::isAlone(y) ? y.detach() : copy(y);
  }
  if (needsStep(inputs, outputs))
    attach(std::make_shared<UserStep>(inputs, outputs, std::move(backward), saves), outputs);
  return outputs;
}

}  // namespace trestle
