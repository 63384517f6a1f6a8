#include "tensor/compile.h"

#include "graph/error.h"
#include "graph/lists.h"
#include "graph/recent.h"
#include "tensor/create.h"
#include "tensor/function.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

/// The gradient of a compiled function, which was traced along with it. Its operands are numbered: the
/// function's inputs, all its outputs, and then the gradient of each result.
struct Pullback {
  std::shared_ptr<Function> function;
  std::vector<size_t> reads;
  std::vector<TensorType> results;
  size_t firstSeed = 0;
  Context* context = nullptr;
};

class CompiledStep final : public Step {
 public:
  CompiledStep(std::vector<Edge> targets, std::shared_ptr<const Pullback> pullback, const Tensors& operands)
      : Step(std::move(targets), pullback->results.size()), pullback_(std::move(pullback)) {
    for (const size_t operand : pullback_->reads) {
      if (operand < pullback_->firstSeed) save(operand, operands[operand]);
    }
  }

  bool skipsViews() const override { return true; }

  Tensors propagate(const Tensors& upstream, const std::vector<bool>& /*wanted*/) override {
    if (isRecording())
      throw InputError("to differentiate a compiled function twice, take the first gradient inside it");
    const EngineScope scope(pullback_->context->name);
    Tensors arguments;
    for (const size_t operand : pullback_->reads) {
      if (operand < pullback_->firstSeed) {
        arguments.push_back(restore(operand));
        continue;
      }
      const size_t result = operand - pullback_->firstSeed;
      const TensorType& type = pullback_->results[result];
      arguments.push_back(upstream[result] ? upstream[result] : zeros(type.shape, type.dtype));
    }
    return pullback_->function->run(arguments);
  }

 private:
  std::shared_ptr<const Pullback> pullback_;
};

/// One trace of a function. The plan's outputs are the results, the gradients that it leaves in leaves, the
/// bounds to check, and what its own gradient needs.
class Traced {
 public:
  Traced(const std::function<Tensors(const Tensors&)>& function, const Tensors& arguments)
      : arguments_(arguments.size()) {
    Tracer trace;
    Tensors standIns;
    for (const Tensor& x : arguments) standIns.push_back(trace.addArgument(x));
    const Tensors results = function(standIns);
    results_ = results.size();
    Tensors outputs = results;
    for (const Tracer::GradUse& use : trace.gradUses) {
      if (use.isSet && use.value) outputs.push_back(use.value);
    }
    checks_ = std::exchange(trace.checks, {});
    for (const RangeCheck& check : checks_) outputs.push_back(check.bounds);
    Subgraph graph;
    for (const Tensor& y : outputs) graph.outputs.push_back(trace.symbolOf(y));
    Tensors seeds;
    trace.isSealed = true;
    const Tensors gradients = traceGradient(trace, standIns, results, seeds);

    Tensors newValues;
    for (const Tracer::Input& input : trace.inputs) {
      const Tensor value = trace.symbolOf(input.standIn);
      if (value.id() != input.placeholder.id()) {
        changed_.push_back(graph.inputs.size());
        newValues.push_back(value);
        outputs.push_back(input.standIn);
      }
      graph.inputs.push_back(input.placeholder);
    }
    Context& context = outputs.empty() ? currentContext() : contextOf(outputs[0]);
    if (!gradients.empty()) {
      graph.outputs = joined(graph.outputs, residuals(graph.outputs, gradients));
      Pullback pullback{.results = typesOf(results),
                        .firstSeed = graph.inputs.size() + graph.outputs.size(),
                        .context = &context};
      const SiteScope scope(siteOn(context));
      pullback.function = std::make_shared<Function>(
          context, cutAt(gradients, joined(joined(graph.inputs, graph.outputs), seeds), pullback.reads));
      pullback_ = std::make_shared<const Pullback>(std::move(pullback));
    }
    graph.outputs = joined(graph.outputs, newValues);
    function_ = std::make_shared<Function>(context, std::move(graph), changed_);
    sources_ = part(trace.inputs, arguments.size());
    gradUses_ = std::move(trace.gradUses);
    switches_ = std::move(trace.switches);
  }

  bool holdsFor(const Tensors& arguments) const {
    if (std::ranges::any_of(switches_, [](const Switch& one) { return one.read() != one.value; }))
      return false;
    return std::ranges::all_of(gradUses_, [&](const Tracer::GradUse& use) {
      return !use.existed || *use.existed == static_cast<bool>(leafFor(use, arguments)->grad());
    });
  }

  Tensors run(const Tensors& arguments) const {
    Tensors inputs = arguments;
    for (const Tracer::Input& source : sources_)
      inputs.push_back(source.captured ? source.captured : leafFor(*source.gradOf, arguments)->grad());
    checkChanged(inputs);
    checkLeaves(arguments);
    const Tensors before = pullback_ ? valuesBefore(inputs) : Tensors{};
    const Tensors outputs = function_->run(inputs);
    auto next = outputs.begin() + static_cast<ptrdiff_t>(results_);
    for (const Tracer::GradUse& use : gradUses_) {
      if (use.isSet) leafFor(use, arguments)->setGrad(use.value ? *next++ : Tensor());
    }
    for (RangeCheck check : checks_) {
      check.bounds = *next++;
      check.runOrDefer();
    }
    Tensors results = part(outputs, 0, results_);
    if (!pullback_) return results;
    std::vector<Edge> targets;
    for (const auto& [edge, argument] : targets_)
      targets.push_back(argument < arguments.size() ? historyOf(arguments[argument]) : edge);
    const auto step = std::make_shared<CompiledStep>(std::move(targets), pullback_, joined(before, outputs));
    for (const int result : differentiable_) Held::of(results[result]).history = {step, result};
    return results;
  }

 private:
  static std::shared_ptr<Leaf> leafFor(const Tracer::GradUse& use, const Tensors& arguments) {
    return use.argument >= 0 ? leafOf(arguments[use.argument]) : use.leaf;
  }

  /// Runs the tape from the results that still have one to where it leaves the trace. Returns graphs.
  Tensors traceGradient(Tracer& trace, const Tensors& standIns, const Tensors& results, Tensors& seeds) {
    std::vector<Edge> roots;
    Tensors heldSeeds;
    for (int i = 0; i < std::ssize(results); ++i) {
      const SiteScope scope(siteOn(contextOf(results[i])));
      seeds.push_back(placeholder(results[i].type()));
      const Edge root = isRecording() ? historyOf(results[i]) : Edge{};
      const auto isSpent = [](const Step& step) {
        return step.trace == Tracer::currentNumber() && step.isSpent();
      };
      if (!root.step || !frontier({root}, isSpent).empty()) continue;
      differentiable_.push_back(i);
      roots.push_back(root);
      heldSeeds.push_back(trace.hold(contextOf(results[i]), seeds.back()));
    }
    const NoGrad noGrad;
    const std::vector<Edge> ends =
        frontier(roots, [](const Step& step) { return step.trace != Tracer::currentNumber(); });
    const Tensors found = propagate(roots, heldSeeds, ends, false);
    Tensors gradients;
    for (size_t i = 0; i < ends.size(); ++i) {
      if (!found[i]) continue;
      gradients.push_back(trace.symbolOf(found[i]));
      const auto standsIn = [&](const Tensor& x) { return leafOf(x) == ends[i].step; };
      targets_.emplace_back(ends[i], std::ranges::find_if(standIns, standsIn) - standIns.begin());
    }
    return gradients;
  }

  void checkChanged(const Tensors& inputs) const {
    for (const size_t changed : changed_) {
      const Tensor& x = inputs[changed];
      if (extent(x.shape(), x.strides()) < x.count() || (isPacked(x.dtype()) && Held::of(x).view))
        throw InputError(
            "a compiled function cannot change an argument that is expanded, or a view of a packed tensor");
      // Captured tensors were told apart when they were traced.
      for (size_t other = 0; other < (changed < arguments_ ? inputs.size() : arguments_); ++other) {
        if (other != changed && overlap(x, inputs[other]))
          throw InputError(
              "a compiled function changes a tensor that it also gets in another way; pass a copy");
      }
    }
  }

  /// The trace took each argument for a leaf of its own.
  void checkLeaves(const Tensors& arguments) const {
    for (const Tracer::GradUse& passed : gradUses_) {
      if (passed.argument < 0 || !(passed.isSet || passed.existed)) continue;
      for (const Tracer::GradUse& other : gradUses_) {
        const bool clash = other.isSet || (passed.isSet && other.existed);
        if (clash && &other != &passed && leafFor(other, arguments) == leafFor(passed, arguments))
          throw InputError(
              "a compiled function changes the grad of argument {}, which it also gets in another way; pass "
              "or capture it once",
              passed.argument);
      }
    }
  }

  /// The gradient reads the inputs as they were.
  Tensors valuesBefore(Tensors inputs) const {
    const NoGrad noGrad;
    for (const size_t changed : changed_) {
      if (std::ranges::count(pullback_->reads, changed) > 0) inputs[changed] = copy(inputs[changed]);
    }
    return inputs;
  }

  std::shared_ptr<Function> function_;
  size_t arguments_;
  size_t results_ = 0;
  /// The inputs after the arguments.
  std::vector<Tracer::Input> sources_;
  std::vector<size_t> changed_;
  std::list<Tracer::GradUse> gradUses_;
  std::vector<RangeCheck> checks_;
  std::vector<Switch> switches_;
  std::shared_ptr<const Pullback> pullback_;
  std::vector<int> differentiable_;
  /// Where each gradient goes: along the edge, unless the number is that of an argument.
  std::vector<std::pair<Edge, size_t>> targets_;
};

/// All about a call that a trace depends on.
struct Key {
  explicit Key(const Tensors& arguments) {
    for (const Tensor& x : arguments)
      operands.emplace_back(x.type(), &contextOf(x), x.requiresGrad(), leafOf(x) != nullptr);
  }
  bool operator==(const Key&) const = default;

  std::vector<std::tuple<TensorType, const Context*, bool, bool>> operands;
  std::string engine = SiteScope::current()->engine;
  DType productType = SiteScope::current()->productType;
  bool recording = isRecording();
};

}  // namespace

struct Compiled::State {
  std::function<Tensors(const Tensors&)> function;
  /// The latest first.
  std::list<std::pair<Key, Traced>> traces;
};

Compiled::Compiled(std::function<Tensors(const Tensors&)> function)
    : state_(std::make_shared<State>(std::move(function))) {}

size_t Compiled::traces() const { return state_->traces.size(); }

Tensors Compiled::operator()(const Tensors& arguments) const {
  if (Tracer::current() != nullptr || !std::ranges::all_of(arguments, &Tensor::hasValues))
    return state_->function(arguments);
  constexpr size_t mostTraces = 64;
  auto& traces = state_->traces;
  const Key key(arguments);
  const auto fits = [&](const auto& entry) { return entry.first == key && entry.second.holdsFor(arguments); };
  if (!bringToFront(traces, mostTraces, fits)) traces.emplace_front(key, Traced(state_->function, arguments));
  return traces.front().second.run(arguments);
}

}  // namespace trestle
