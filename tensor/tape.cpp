#include "tensor/tape.h"

#include <atomic>
#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

std::atomic<uint64_t> nextSerial = 0;

std::vector<Edge> historiesOf(std::span<const Tensor> tensors) {
  std::vector<Edge> edges;
  edges.reserve(tensors.size());
  for (const Tensor& x : tensors) edges.push_back(historyOf(x));
  return edges;
}

/// From a view straight to its base.
class ViewStep final : public Step {
 public:
  explicit ViewStep(const Held& held)
      : Step({&held.base, 1}, 1),
        last_(held.view),
        first_(Held::of(held.base).view.get()),
        base_(held.base.type()) {}

  Tensors propagate(const Tensors& upstream, const std::vector<bool>& /*wanted*/) override {
    Tensor gradient = upstream[0];
    for (const View* view = last_.get(); view != first_; view = view->parent.get()) {
      const Dims& shape = view->parent.get() == first_ ? base_.shape : view->parent->placement.shape;
      gradient = viewGradient(*view, {base_.dtype, shape}, gradient);
    }
    return {gradient};
  }

 private:
  std::shared_ptr<View> last_;
  const View* first_;
  TensorType base_;
};

/// Each step that the roots depend on, once, without going past those that `ends`.
std::vector<Step*> reachable(const std::vector<Edge>& roots, const std::function<bool(const Step&)>& ends) {
  std::vector<Step*> found;
  std::unordered_set<const Step*> seen;
  const auto visit = [&](const std::vector<Edge>& edges) {
    for (const Edge& edge : edges) {
      if (edge.step && seen.insert(edge.step.get()).second) found.push_back(edge.step.get());
    }
  };
  visit(roots);
  for (size_t i = 0; i < found.size(); ++i) {  // NOLINT(*-loop-convert): `found` grows.
    if (!ends(*found[i])) visit(found[i]->inputs);
  }
  return found;
}

}  // namespace

Step::Step(std::vector<Edge> inputs, size_t outputs)
    : inputs(std::move(inputs)), outputs(outputs), serial(nextSerial++), trace(Tracer::currentNumber()) {}
Step::Step(std::span<const Tensor> inputs, size_t outputs) : Step(historiesOf(inputs), outputs) {}

Step::~Step() {
  // Takes over the inputs of steps that die with this one: left to recurse, a long chain overflows the stack.
  while (!inputs.empty()) {
    const std::shared_ptr<Step> input = std::move(inputs.back().step);
    inputs.pop_back();
    if (input.use_count() != 1) continue;
    std::ranges::move(input->inputs, std::back_inserter(inputs));
    input->inputs.clear();
  }
}

void Step::spend() {
  saved_.clear();
  spent_ = true;
}

void Step::save(size_t slot, const Tensor& x) {
  const std::shared_ptr<Storage>& storage = Held::of(x).storage;
  Tracer* tracing = Tracer::current();
  saved_.push_back({slot,
                    tracing != nullptr ? tracing->hold(*storage->context, tracing->symbolOf(x)) : x.detach(),
                    storage, storage->version});
}

void Step::saveAll(std::span<const Tensor> given, std::span<const Tensor> results) {
  for (size_t i = 0; i < given.size(); ++i) save(i, given[i]);
  for (size_t i = 0; i < results.size(); ++i) save(inputs.size() + i, results[i]);
}

Tensor Step::restore(size_t slot) {
  const auto saved = std::ranges::find(saved_, slot, &Saved::slot);
  if (saved == saved_.end()) {
    throw InputError(
        "the values that this gradient needs were freed by an earlier backward; have that one keep the "
        "graph, or detach what you carry over");
  }
  if (saved->source->version != saved->version) {
    throw InputError(
        "a gradient needs a tensor of {} that was changed in place after it was used; change a copy instead",
        toString(saved->value.type()));
  }
  if (!isRecording() || !isFloat(saved->value.dtype())) return saved->value;
  Tensor x = saved->value.detach();
  Held::of(x).history =
      slot < inputs.size() ? inputs[slot] : Edge{shared_from_this(), static_cast<int>(slot - inputs.size())};
  return x;
}

Tensor Leaf::grad() {
  return trace == Tracer::currentNumber() || Tracer::current() == nullptr ? grad_
                                                                          : Tracer::current()->gradOf(*this);
}

void Leaf::setGrad(Tensor value) {
  if (trace == Tracer::currentNumber() || Tracer::current() == nullptr) {
    grad_ = std::move(value);
  } else {
    Tracer::current()->setGrad(*this, std::move(value));
  }
}

Edge historyOf(const Tensor& x) {
  Held& held = Held::of(x);
  if (!held.base) return held.history;
  const Edge& source = Held::of(held.base).history;
  const Step* known = held.history.step.get();
  if (!source.step) return {};
  if (known == nullptr || known->inputs[0].step != source.step || known->trace != Tracer::currentNumber())
    held.history = {std::make_shared<ViewStep>(held)};
  return held.history;
}

std::shared_ptr<Leaf> leafOf(const Tensor& x) {
  return std::dynamic_pointer_cast<Leaf>(Held::of(x).history.step);
}

bool needsStep(std::span<const Tensor> inputs, const Tensors& outputs) {
  return std::ranges::any_of(inputs, &Tensor::requiresGrad) && isRecording() &&
         std::ranges::any_of(outputs, isFloat, &Tensor::dtype);
}

void attach(const std::shared_ptr<Step>& step, const Tensors& outputs) {
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (isFloat(outputs[i].dtype())) Held::of(outputs[i]).history = {step, i};
  }
}

std::vector<Edge> frontier(const std::vector<Edge>& roots, const std::function<bool(const Step&)>& ends) {
  std::vector<Edge> found;
  std::set<std::pair<const Step*, int>> seen;
  const auto take = [&](const std::vector<Edge>& edges) {
    for (const Edge& edge : edges) {
      if (edge.step && ends(*edge.step) && seen.emplace(edge.step.get(), edge.output).second)
        found.push_back(edge);
    }
  };
  take(roots);
  for (const Step* step : reachable(roots, ends)) {
    if (!ends(*step)) take(step->inputs);
  }
  return found;
}

Tensors propagate(const std::vector<Edge>& roots, const Tensors& seeds, const std::vector<Edge>& targets,
                  bool spend) {
  const uint64_t trace = Tracer::currentNumber();
  std::vector<Step*> steps = reachable(roots, [&](const Step& step) { return step.trace != trace; });
  std::ranges::sort(steps, {}, &Step::serial);

  // Only the steps that lead to a target get an entry.
  struct Sums {
    Tensors byOutput;
    bool isTarget = false;
  };
  std::unordered_map<const Step*, Sums> sums;
  const auto leads = [&](const Edge& edge) { return sums.contains(edge.step.get()); };
  for (const Edge& target : targets) sums[target.step.get()] = {Tensors(target.step->outputs), true};
  std::erase_if(steps, [&](Step* step) {
    if (step->trace != trace && !sums.contains(step) && !step->inputs.empty())
      throw InputError(
          "a gradient cannot cross into or out of compile() here; pass the tensor in, or detach it");
    if (step->trace != trace || std::ranges::none_of(step->inputs, leads)) return true;
    sums[step].byOutput.resize(step->outputs);
    return false;
  });

  const auto add = [&](const Edge& edge, const Tensor& term) {
    if (!term || !leads(edge)) return;
    Tensor& sum = sums[edge.step.get()].byOutput[edge.output];
    sum = sum ? cast(sum + term, term.dtype()) : term;
  };
  for (size_t i = 0; i < roots.size(); ++i) add(roots[i], seeds[i]);
  for (Step* step : steps | std::views::reverse) {
    Sums& own = sums[step];
    const Tensors upstream = own.isTarget ? own.byOutput : std::move(own.byOutput);
    if (std::ranges::none_of(upstream, &Tensor::operator bool)) continue;
    std::vector<bool> wanted;
    for (const Edge& input : step->inputs) wanted.push_back(leads(input));
    const Tensors terms = step->propagate(upstream, wanted);
    if (spend) step->spend();
    for (size_t i = 0; i < terms.size(); ++i) add(step->inputs[i], terms[i]);
  }
  Tensors found;
  for (const Edge& target : targets) found.push_back(sums[target.step.get()].byOutput[target.output]);
  return found;
}

}  // namespace trestle
