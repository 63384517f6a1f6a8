#include "engine/planner/rewrites.h"

#include <set>
#include <unordered_map>

#include "engine/engine.h"
#include "engine/planner/keep.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/scaled_matmul.h"
#include "graph/views.h"

namespace trestle {
namespace {

/// Whether computing a map again costs less than storing it and reading it back.
bool isCheap(const Node& node) {
  constexpr size_t mostInstructions = 12;
  if (node.op != &mapOp || node.attrs.expr("body").code.size() > mostInstructions) return false;
  int64_t bytesRead = 0;
  for (const Tensor& input : node.inputs) bytesRead += input.type().bytes();
  return bytesRead < node.types[0].bytes();
}

/// Whether a map's result is sines, cosines or remainders that the reader broadcasts. Each is worth working
/// out just once.
bool isTable(const Tensor& x, const Node& reader) {
  return x.count() < reader.types[0].shape.count() &&
         std::ranges::any_of(
             x.node().attrs.expr("body").code,
             [](const Instr& instr) {
               return instr.prim == Prim::sin || instr.prim == Prim::cos || instr.prim == Prim::remainder;
             });
}

/// A map's result, as the next op would load it.
Scalar spliceMap(const Expr& body, const Scalars& inputs, DType dtype) {
  return ExprBuilder::current().resultOf(body, inputs).to(dtype);
}

Tensor absorbCheapInputs(const Node& node, const Tensors& inputs) {
  const auto absorbs = [&](const Tensor& input) {
    return isCheap(input.node()) && !isTable(input, node) &&
           (input.node().inputs.empty() || &contextOf(input.node()) == &contextOf(node));
  };
  Tensors operands;
  for (const Tensor& input : inputs) {
    const Tensors parts = absorbs(input) ? input.node().inputs : Tensors{input};
    operands.insert(operands.end(), parts.begin(), parts.end());
  }
  return mapAll(node.types[0], operands, [&](const Scalars& values) {
    Scalars arguments;
    auto next = values.begin();
    for (const Tensor& input : inputs) {
      const auto last = next + (absorbs(input) ? std::ssize(input.node().inputs) : 1);
      arguments.push_back(
          absorbs(input) ? spliceMap(input.node().attrs.expr("body"), {next, last}, input.dtype()) : *next);
      next = last;
    }
    return ExprBuilder::current().resultOf(node.attrs.expr("body"), arguments);
  });
}

bool isConstant(const Node& node) {
  return node.op == &mapOp && node.inputs.empty() && node.attrs.expr("body").positions.empty();
}

/// Null unless it is a variable or a view of one.
const Variable* variableBehind(const Tensor& x) {
  const Node* node = &x.node();
  while (isView(*node)) node = &node->inputs[0].node();
  return node->variable.get();
}

std::shared_ptr<Variable> derivedFrom(const Variable& source, const TensorType& type) {
  return std::make_shared<Variable>("a value derived from " + source.name, type);
}

/// One variable for all the plans that derive this value, since a generator has many.
std::shared_ptr<Variable> sharedCopy(const Tensor& value) {
  std::string key;
  std::unordered_map<const Node*, size_t> numbers;
  Variable* source = nullptr;
  for (const Tensor& first : sortedNodes({value})) {
    const Node& node = first.node();
    numbers.emplace(&node, numbers.size());
    if (node.variable && (source == nullptr || node.variable->type.bytes() > source->type.bytes()))
      source = node.variable.get();
    key += fmt::format(";{} {} {} {} {}", static_cast<const void*>(node.op),
                       static_cast<const void*>(node.variable.get()), node.site->engine, toString(node.attrs),
                       toString(first.type()));
    for (const Tensor& input : node.inputs)
      key += fmt::format(" {}.{}", numbers[&input.node()], input.index());
  }
  if (source == nullptr) return std::make_shared<Variable>("a constant", value.type());
  std::erase_if(source->copies, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Variable> copy = source->copies[key].lock();
  if (!copy) source->copies[key] = copy = derivedFrom(*source, value.type());
  return copy;
}

std::string keyOf(const Node& node) {
  std::string key =
      fmt::format("{} {} {}", static_cast<const void*>(node.op), contextOf(node).name, toString(node.attrs));
  for (const Tensor& input : node.inputs) key += fmt::format(" {}.{}", input.id().first, input.index());
  for (const TensorType& type : node.types) key += toString(type);
  return key;
}

/// `head` with the map `follower` as its epilogue, or as the rest of the one it has.
Tensor withEpilogue(const Tensor& head, const Node& follower, const Tensors& followerInputs) {
  const Node& node = head.node();
  const Expr* earlier = node.attrs.has("epilogue") ? &node.attrs.expr("epilogue") : nullptr;
  const auto firstExtra = node.inputs.end() - (earlier != nullptr ? earlier->inputs - 1 : 0);
  Tensors extras(firstExtra, node.inputs.end());

  ExprBuilder builder;
  Scalars values{builder.input(0, head.dtype())};
  for (const Tensor& extra : extras)
    values.push_back(builder.input(static_cast<int>(values.size()), extra.dtype()));
  const Scalar result = earlier != nullptr ? builder.resultOf(*earlier, values) : values[0];
  Scalars arguments;
  for (const Tensor& input : followerInputs) {
    if (input.id() != head.id()) extras.push_back(input);
    arguments.push_back(
        input.id() == head.id() ? result : builder.input(static_cast<int>(extras.size()), input.dtype()));
  }
  const Expr& body = follower.attrs.expr("body");
  auto [epilogue, used] = builder.finish({builder.resultOf(body, arguments)});
  if (used.size() != extras.size() + 1) return {};

  Tensors inputs(node.inputs.begin(), firstExtra);
  inputs.insert(inputs.end(), extras.begin(), extras.end());
  const SiteScope scope(node.site);
  return makeNode(*node.op, inputs,
                  node.attrs.with("epilogue", std::make_shared<const Expr>(std::move(epilogue))),
                  node.types)[0];
}

}  // namespace

Tensors rootsOf(const Program& program) {
  Tensors roots = program.outputs;
  for (const Update& update : program.updates) roots.push_back(update.value);
  return roots;
}

Program rewrite(Program program, const std::function<Tensors(const Tensor&, const Tensors&)>& rule) {
  const Tensors roots = rewrite(rootsOf(program), rule);
  auto root = roots.begin();
  for (Tensor& output : program.outputs) output = *root++;
  for (Update& update : program.updates) update.value = *root++;
  return program;
}

std::unordered_map<const Node*, int> countUses(const Program& program) {
  std::unordered_map<const Node*, int> uses;
  const Tensors roots = rootsOf(program);
  for (const Tensor& root : roots) ++uses[&root.node()];
  for (const Tensor& first : sortedNodes(roots)) {
    for (const Tensor& input : first.node().inputs) ++uses[&input.node()];
  }
  return uses;
}

Context& contextOf(const Node& node) { return Engine::Global().getRegisteredContext(node.site->engine); }

bool isClaimed(const Node& node) {
  Call call{node.op, node.attrs};
  for (const Tensor& input : node.inputs) call.inputs.push_back(Operand::dense(input.type()));
  for (const TensorType& type : node.types) call.outputs.push_back(Operand::dense(type));
  const Context& context = contextOf(node);
  const auto isFit = [&](const Operand& operand) {
    return operand.shape.count() > 0 && (!isEncoded(operand.dtype) || node.op == &scaledMatmulOp) &&
           context.stores(operand.dtype);
  };
  return std::ranges::all_of(call.inputs, isFit) && std::ranges::all_of(call.outputs, isFit) &&
         context.factory.claim(call);
}

Program pruneOutputs(const Program& program) {
  std::set<std::pair<uint64_t, int>> read;
  const Tensors roots = rootsOf(program);
  for (const Tensor& root : roots) read.insert(root.id());
  for (const Tensor& first : sortedNodes(roots)) {
    for (const Tensor& input : first.node().inputs) read.insert(input.id());
  }
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (node.op == nullptr || node.op->prune == nullptr) return {};
    std::vector<bool> used;
    for (const Tensor& output : first.siblings()) used.push_back(read.contains(output.id()));
    return node.op->prune(inputs, node.attrs, used);
  });
}

Program expandDeclined(Program program) {
  constexpr int deepest = 32;
  for (int depth = 0; depth < deepest; ++depth) {
    bool expanded = false;
    program = rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
      const Node& node = first.node();
      if (node.op == nullptr || node.op->definition == nullptr || isClaimed(node)) return {};
      if (node.op == &keepOp && !program.borrowed) return {};
      expanded = true;
      Tensors outputs = node.op->definition(inputs, node.attrs);
      if (!std::ranges::equal(outputs, node.types, {}, &Tensor::type)) {
        throw Error("the definition of {} does not give the types that the op declares", node.op->name);
      }
      return outputs;
    });
    if (!expanded) return program;
  }
  throw Error("op definitions nest more than {} deep; is an op defined in terms of itself?", deepest);
}

Program simplify(const Program& program) {
  std::unordered_map<std::string, Tensor> known;
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (node.op == nullptr || isCollective(node.op)) return {};
    Tensor built;
    if (node.op == &mapOp) {
      built = absorbCheapInputs(node, inputs);
      // A map that changes nothing has become its input, which is already in its final form.
      if (built.node().op != &mapOp || built.node().site != node.site) return {built};
    } else if (isView(node) && isConstant(inputs[0].node())) {
      built = makeNode(mapOp, {}, inputs[0].node().attrs, node.types)[0];
    } else {
      built = makeNode(*node.op, inputs, node.attrs, node.types)[0];
    }
    return known.try_emplace(keyOf(built.node()), built).first->second.siblings();
  });
}

Hoisted hoistVariableWork(const Program& program) {
  auto updated = updatedBy(program);

  Hoisted hoisted;
  // For each new variable that stands for unchanging work, that work in terms of the program's variables.
  std::map<const Variable*, Tensor> sources;
  std::vector<std::pair<const Variable*, std::shared_ptr<Variable>>> casts;
  const auto fromSources = [&](const Tensors& tensors) {
    return rewrite(tensors, [&](const Tensor& x, const Tensors&) {
      const auto source = sources.find(x.node().variable.get());
      return source != sources.end() ? Tensors{source->second} : Tensors{};
    });
  };
  const auto hoist = [&](const std::shared_ptr<Variable>& kept, const Tensor& value) {
    if (sources.emplace(kept.get(), value).second) hoisted.prologue.updates.push_back({kept, value});
    return Tensors{kept->tensor()};
  };
  const std::unordered_set<const Node*> fixed = fixedNodes(program);
  hoisted.step = rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (node.op == &keepOp) {
      if (!fixed.contains(&node)) return inputs;
      const Tensor value = fromSources(inputs)[0];
      return hoist(sharedCopy(value), value);
    }
    if (node.op != &mapOp) return {};
    bool changes = false;
    bool fullSized = false;
    for (const Tensor& input : inputs) {
      const Variable* variable = variableBehind(input);
      if (variable == nullptr) return {};
      changes = changes || updated.contains(variable);
      fullSized = fullSized || input.count() == first.count();
    }
    const bool narrows =
        isCast(node) && inputs[0].node().variable && first.type().bytes() < inputs[0].type().bytes();
    if (!fullSized || (changes && !narrows)) return {};

    const Tensor value = makeNode(mapOp, fromSources(inputs), node.attrs, node.types)[0];
    // Products take a matrix in any layout, so plans can share it.
    const auto kept = !changes && isCast(node) && squeeze(first.shape()).size() == 2
                          ? sharedCopy(value)
                          : derivedFrom(*variableBehind(inputs[0]), first.type());
    if (changes) {
      updated.insert(kept.get());
      casts.emplace_back(inputs[0].node().variable.get(), kept);
    }
    return hoist(kept, value);
  });

  std::map<const Variable*, Tensor> newValues;
  for (const Update& update : hoisted.step.updates) newValues[update.variable.get()] = update.value;
  for (const auto& [source, kept] : casts) {
    const SiteScope scope(kept->site);
    newValues[kept.get()] = cast(newValues.at(source), kept->type.dtype);
    hoisted.step.updates.push_back({kept, newValues[kept.get()]});
  }
  // Links in the middle of a hoisted chain need no variable.
  std::set<const Variable*> read;
  for (const Tensor& first : sortedNodes(rootsOf(hoisted.step))) read.insert(first.node().variable.get());
  std::erase_if(hoisted.prologue.updates,
                [&](const Update& update) { return !read.contains(update.variable.get()); });
  return hoisted;
}

Program attachEpilogues(const Program& program) {
  std::unordered_map<const Node*, int> uses = countUses(program);
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    for (size_t i = 0; node.op == &mapOp && i < inputs.size(); ++i) {
      const Node& head = inputs[i].node();
      if (head.op == nullptr || head.op == &mapOp || head.types != node.types ||
          uses[&node.inputs[i].node()] != 1 || &contextOf(head) != &contextOf(node)) {
        continue;
      }
      // Rows of a variable are read as early as can be, so that its update need not wait.
      if (head.op == &gatherOp && head.inputs[0].node().variable && inputs.size() > 1) continue;
      const Tensor fused = withEpilogue(inputs[i], node, inputs);
      if (fused && isClaimed(fused.node())) return {fused};
    }
    return {};
  });
}

}  // namespace trestle
