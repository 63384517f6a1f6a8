#include "tensor/function.h"

#include <set>

#include "engine/variable.h"
#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"
#include "graph/views.h"
#include "tensor/create.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

std::byte* lowestAddress(const Held& held) {
  const Placement& placement = held.placement();
  int64_t offset = placement.offset;
  for (int axis = 0; axis < placement.shape.size(); ++axis) {
    if (placement.strides[axis] < 0) offset += placement.strides[axis] * (placement.shape[axis] - 1);
  }
  return held.storage->data + (offset == 0 ? 0 : byteSize(held.storage->dtype, offset));
}

/// In three steps only, so that the rows of a matrix share their kernels.
int64_t alignmentOf(const Held& held) {
  constexpr int64_t vectorBytes = 16;
  const auto address = reinterpret_cast<uintptr_t>(lowestAddress(held));
  if (address % bufferAlignment == 0) return bufferAlignment;
  return address % vectorBytes == 0 ? vectorBytes : byteSize(held.storage->dtype, 1);
}

Tensor flipped(Tensor x, const Dims& strides) {
  for (int axis = 0; axis < x.rank(); ++axis) x = strides[axis] < 0 ? flip(x, axis) : x;
  return x;
}

bool isPackedView(const Tensor& x) { return Held::of(x).view && isPacked(x.dtype()); }

/// Strides cannot point into a byte, so the views are taken of a wide copy.
Tensor withoutPackedView(const Tensor& x) {
  if (!isPackedView(x)) return x;
  const Held& held = Held::of(x);
  return cast(contiguous(applyViews(cast(hold(held.storage), arithmeticType(x.dtype())), held.viewsFrom())),
              x.dtype());
}

class FunctionStep final : public Step {
 public:
  FunctionStep(std::shared_ptr<Function> function, Arguments inputs, const Tensors& outputs)
      : Step(inputs, outputs.size()), function_(std::move(function)) {
    // With several outputs, what is read depends on which of them get a gradient.
    if (outputs.size() > 1) {
      saveAll(inputs, outputs);
      return;
    }
    for (const size_t operand : function_->derivative(flagsFor({}, outputs)).reads) {
      if (operand <= inputs.size()) save(operand, operand < inputs.size() ? inputs[operand] : outputs[0]);
    }
  }

  Tensors propagate(const Tensors& upstream, const std::vector<bool>& wanted) override {
    const size_t firstUpstream = inputs.size() + outputs;
    const auto operand = [&](size_t number) {
      return number < firstUpstream ? restore(number) : upstream[number - firstUpstream];
    };
    const Function::Derivative& derivative = function_->derivative(flagsFor(wanted, upstream));
    Tensors computed;
    for (const size_t number : derivative.reads) computed.push_back(operand(number));
    if (derivative.function) computed = derivative.function->call(computed);
    Tensors gradients(inputs.size());
    for (const auto& [input, source, views] : derivative.routes) {
      Tensor x =
          source < firstUpstream + outputs ? operand(source) : computed[source - firstUpstream - outputs];
      for (const Tensor& view : views) x = viewNow(*view.node().op, x, view.node().attrs, view.shape());
      gradients[input] = x;
    }
    return gradients;
  }

 private:
  std::string flagsFor(const std::vector<bool>& wanted, const Tensors& given) const {
    std::string flags;
    for (size_t i = 0; i < inputs.size(); ++i)
      flags += inputs[i].step && (wanted.empty() || wanted[i]) ? 'y' : 'n';
    for (const Tensor& x : given) flags += x ? 'y' : 'n';
    return flags;
  }

  std::shared_ptr<Function> function_;
};

}  // namespace

Function::Function(Context& context, Subgraph graph, std::vector<size_t> changed)
    : queue_(Queue::of(context)), graph_(std::move(graph)), changed_(std::move(changed)) {
  for (size_t i = 0; i < graph_.inputs.size(); ++i) {
    if (std::ranges::count(changed_, i) == 0) order_.push_back(i);
  }
  order_ = joined(order_, changed_);
}

Tensors Function::run(Arguments arguments) {
  Context& context = queue_->context;
  Tensors outputs;
  if (Tracer* trace = Tracer::current()) {
    Tensors symbols;
    for (const Tensor& x : arguments) symbols.push_back(trace->symbolOf(x));
    for (const Tensor& symbol : replay(graph_, symbols)) outputs.push_back(trace->hold(context, symbol));
    return outputs;
  }
  if (std::ranges::any_of(arguments, isPackedView)) {
    std::ranges::transform(arguments, std::back_inserter(outputs), withoutPackedView);
    return run(outputs);
  }
  const std::scoped_lock lock(queue_->mutex);
  Executable& executable = executableFor(arguments);
  addresses_.clear();
  for (const size_t input : order_) addresses_.push_back(lowestAddress(Held::of(arguments[input])));
  for (size_t i = 0; i + changed_.size() < graph_.outputs.size(); ++i) {
    outputs.push_back(allocate(context, graph_.outputs[i].type(), executable.outputStrides(i)));
    addresses_.push_back(Held::of(outputs.back()).storage->data);
  }
  executable.run(addresses_);
  for (const size_t input : changed_) arguments[input].touch();
  return outputs;
}

Tensors Function::call(Arguments arguments) {
  Tensors outputs = run(arguments);
  if (needsStep(arguments, outputs))
    attach(std::make_shared<FunctionStep>(shared_from_this(), arguments, outputs), outputs);
  return outputs;
}

Executable& Function::executableFor(Arguments arguments) {
  layouts_.clear();
  for (const Tensor& x : arguments) {
    const Held& held = Held::of(x);
    checkReal(*held.storage);
    const Placement& placement = held.placement();
    for (int axis = 0; axis < placement.shape.size(); ++axis) {
      if (placement.shape[axis] > 1) layouts_.push_back(placement.strides[axis]);
    }
    layouts_.push_back(alignmentOf(held));
  }
  for (const auto& [layouts, executable] : executables_) {
    if (layouts == layouts_) return *executable;
  }
  constexpr size_t mostLayouts = 64;
  if (executables_.size() == mostLayouts) executables_.erase(executables_.begin());
  const SiteScope scope(siteOn(queue_->context));
  auto executable = std::make_unique<Executable>(queue_, programFor(arguments));
  return *executables_.emplace_back(layouts_, std::move(executable)).second;
}

// Kernels get only positive strides: the graph flips and broadcasts what needs it.
Program Function::programFor(Arguments arguments) const {
  Program program{.borrowed = true};
  Tensors symbols(arguments.size());
  for (const size_t input : order_) {
    const Tensor& x = arguments[input];
    TensorType type = x.type();
    Layout layout{denseStrides(type.shape), alignmentOf(Held::of(x))};
    for (int axis = 0; axis < x.rank() && x.count() > 0; ++axis) {
      if (x.strides()[axis] == 0) type.shape[axis] = 1;
      if (type.shape[axis] > 1) layout.strides[axis] = std::abs(x.strides()[axis]);
    }
    Tensor symbol;
    if (std::ranges::count(changed_, input) == 0) {
      symbol = program.inputs.emplace_back(placeholder(type));
      program.layouts.push_back(layout);
    } else {
      Variable& variable =
          *program.updates.emplace_back(std::make_shared<Variable>("a tensor", type)).variable;
      variable.strides = layout.strides;
      variable.alignment = layout.alignment;
      symbol = variable.tensor();
    }
    symbols[input] = broadcastTo(flipped(symbol, x.strides()), x.shape());
  }
  program.outputs = replay(graph_, symbols);
  for (size_t i = changed_.size(); i-- > 0; program.outputs.pop_back())
    program.updates[i].value = flipped(program.outputs.back(), arguments[changed_[i]].strides());
  return program;
}

const Function::Derivative& Function::derivative(const std::string& flags) {
  const std::scoped_lock lock(queue_->mutex);
  const auto known = derivatives_.find(flags);
  return known != derivatives_.end() ? known->second
                                     : derivatives_.emplace(flags, differentiate(flags)).first->second;
}

Function::Derivative Function::differentiate(const std::string& flags) const {
  const SiteScope scope(siteOn(queue_->context));
  const Tensors upstream = placeholdersFor(graph_.outputs);
  Derivative derivative;
  Tensors wrt;
  Tensors ends;
  Tensors seeds;
  for (size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] == 'y' && i < graph_.inputs.size()) {
      wrt.push_back(graph_.inputs[i]);
      derivative.routes.push_back({i});
    } else if (flags[i] == 'y') {
      ends.push_back(graph_.outputs[i - graph_.inputs.size()]);
      seeds.push_back(upstream[i - graph_.inputs.size()]);
    }
  }
  const Tensors operands = joined(joined(graph_.inputs, graph_.outputs), upstream);
  Tensors computed;
  auto route = derivative.routes.begin();
  for (const Tensor& gradient : gradients(ends, seeds, wrt)) {
    Tensor x = gradient;
    for (; isView(x.node()); x = x.node().inputs[0]) route->views.insert(route->views.begin(), x);
    route->source = std::ranges::find(operands, x.id(), &Tensor::id) - operands.begin();
    if (route->source == operands.size()) {
      route->source += computed.size();
      computed.push_back(x);
    }
    ++route;
  }
  if (!computed.empty())
    derivative.function =
        std::make_shared<Function>(queue_->context, cutAt(computed, operands, derivative.reads));
  return derivative;
}

Tensors residuals(const Tensors& forward, const Tensors& backward) {
  std::set<const Node*> computed;
  for (const Tensor& first : sortedNodes(forward)) computed.insert(&first.node());
  std::set<std::pair<uint64_t, int>> seen;
  for (const Tensor& output : forward) seen.insert(output.id());
  Tensors kept;
  for (Tensors pending = backward; !pending.empty();) {
    const Tensor x = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(x.id()).second) continue;
    const Node& node = x.node();
    if (computed.contains(&node) && !node.inputs.empty() && !isView(node)) {
      kept.push_back(x);
    } else {
      pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    }
  }
  return kept;
}

Subgraph cutAt(const Tensors& outputs, const Tensors& cuts, std::vector<size_t>& reads) {
  std::map<std::pair<uint64_t, int>, Tensor> standIns;
  for (const Tensor& x : cuts) standIns.emplace(x.id(), placeholder(x.type()));
  Subgraph graph;
  graph.outputs = rewrite(outputs, [&](const Tensor& first, const Tensors& inputs) {
    const Node& node = first.node();
    Tensors results =
        node.op == nullptr ? Tensors{first} : makeNode(*node.op, inputs, node.attrs, node.types);
    for (int i = 0; i < std::ssize(results); ++i) {
      if (const auto cut = standIns.find({node.serial, i}); cut != standIns.end()) results[i] = cut->second;
    }
    return results;
  });
  std::set<const Node*> read;
  for (const Tensor& first : sortedNodes(graph.outputs)) read.insert(&first.node());
  for (size_t i = 0; i < cuts.size(); ++i) {
    const Tensor& standIn = standIns[cuts[i].id()];
    if (read.erase(&standIn.node()) == 0) continue;
    graph.inputs.push_back(standIn);
    reads.push_back(i);
  }
  return graph;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const Held& first = Held::of(a);
  const Held& second = Held::of(b);
  if (first.storage == second.storage) return true;
  if (first.storage->context != second.storage->context) return false;
  const auto end = [](const Tensor& x) {
    return lowestAddress(Held::of(x)) + byteSize(x.dtype(), extent(x.shape(), x.strides()));
  };
  return std::less()(lowestAddress(first), end(b)) && std::less()(lowestAddress(second), end(a));
}

}  // namespace trestle
