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

/// One view op. Each has a step of its own, so that grad() can be asked about any view on the way.
class ViewStep final : public Step {
 public:
  ViewStep(Edge input, const TensorType& inputType, std::shared_ptr<View> view, const Step* origin)
      : Step({std::move(input)}, 1), origin(origin), input_(inputType), view_(std::move(view)) {}

  Tensors propagate(const Tensors& upstream, const std::vector<bool>& /*wanted*/) override {
    return {viewGradient(*view_, input_, upstream[0])};
  }

  /// The history that the base had when this was made. A write to the base gives it another.
  const Step* const origin;

 private:
  TensorType input_;
  std::shared_ptr<View> view_;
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
  // Left to recurse, a long chain overflows the stack, so the first step to die lets go of all the others.
  thread_local std::vector<Edge>* orphans = nullptr;
  if (orphans != nullptr) {
    std::ranges::move(inputs, std::back_inserter(*orphans));
    return;
  }
  orphans = &inputs;
  while (!inputs.empty()) {
    const Edge last = std::move(inputs.back());
    inputs.pop_back();
  }
  orphans = nullptr;
}

void Step::spend() {
  if (saved_.empty()) return;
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
  // What a trace saves is a graph, which no later write changes.
  if (trace == 0 && saved->source->version != saved->version) {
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

Tracer* Leaf::keeper() const { return trace == Tracer::currentNumber() ? nullptr : Tracer::current(); }

Tensor Leaf::grad() {
  const std::scoped_lock lock(mutex_);
  return keeper() != nullptr ? keeper()->gradOf(*this) : grad_;
}

void Leaf::setGrad(Tensor value) {
  const std::scoped_lock lock(mutex_);
  if (keeper() != nullptr) {
    keeper()->setGrad(*this, std::move(value));
  } else {
    grad_ = std::move(value);
  }
}

void Leaf::addToGrad(const Tensor& term) {
  const std::scoped_lock lock(mutex_);
  if (const Tensor earlier = grad()) {
    setGrad(cast(earlier + term, term.dtype()));
  } else {
    // Users change gradients in place, so no two may share memory.
    setGrad(Held::isAlone(term) ? term : copy(term));
  }
}

Edge historyOf(const Tensor& x) {
  const Held& held = Held::of(x);
  if (!held.base) return held.history;
  const Held& base = Held::of(held.base);
  Edge edge = base.history;
  const Step* origin = edge.step.get();
  if (origin == nullptr) return {};

  static std::mutex mutex;  // Threads may share a view.
  const std::scoped_lock lock(mutex);
  const uint64_t trace = Tracer::currentNumber();
  const size_t slot = trace == 0 ? 0 : 1;
  std::vector<std::shared_ptr<View>> missing;
  for (std::shared_ptr<View> view = held.view; view != base.view; view = view->parent) {
    const auto known = std::static_pointer_cast<ViewStep>(view->steps[slot].lock());
    if (known && known->origin == origin && known->trace == trace) {
      edge = {known};
      break;
    }
    missing.push_back(view);
  }
  for (const std::shared_ptr<View>& view : missing | std::views::reverse) {
    const TensorType input{x.dtype(), (view->parent ? view->parent->placement : held.storage->whole).shape};
    edge = {std::make_shared<ViewStep>(std::move(edge), input, view, origin)};
    view->steps[slot] = edge.step;
    view->wasCaptured = view->wasCaptured || trace != 0;
  }
  return edge;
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
