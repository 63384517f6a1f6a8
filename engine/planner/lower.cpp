// Layouts flow forwards. An element-wise op follows its inputs, and a kernel that needs another layout gets
// a copy, which fusion usually folds into the map before it.
#include <set>

#include "engine/planner/rewrites.h"
#include "engine/planner/schedule.h"
#include "engine/steps.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/lists.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/iterate.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

bool satisfies(const Operand& have, const Operand& want) {
  return sameLayout(have.shape, have.strides, want.strides) && have.alignment >= want.alignment;
}

class Lowering {
 public:
  explicit Lowering(const Program& program) {
    Tensors roots = program.outputs;
    // An update that ends in an assignOp is made without it, and then that runs on the variable itself.
    std::vector<Update> updates = program.updates;
    std::vector<Update> patches;
    for (Update& update : updates) {
      const Node& node = update.value.node();
      if (node.op == &assignOp && isRowMajor(*update.variable)) {
        patches.push_back(update);
        roots.insert(roots.end(), node.inputs.begin(), node.inputs.end());
        update.value = node.inputs[0];
      }
      updated_.insert(update.variable.get());
      destinations_[&update.value.node()] = update.variable.get();
      roots.push_back(update.value);
    }
    for (const Tensor& input : program.inputs) {
      if (input.node().op != nullptr || input.node().variable)
        throw InputError("a program's inputs must be placeholders");
      Value value = allocate(contextOf(input.node()), Operand::dense(input.type()));
      if (program.borrowed) {
        const Layout& layout = program.layouts.at(schedule.inputs.size());
        value.operand.strides = layout.strides;
        value.operand.alignment = layout.alignment;
      }
      schedule.buffers.back().isInput = true;
      schedule.inputs.push_back(value.place.buffer);
      values_[&input.node()] = {value};
    }
    const Tensors nodes = sortedNodes(roots);
    findInnerConcats(nodes, countUses(program));
    for (const Tensor& first : nodes) lowerNode(first.node());
    for (const Tensor& output : program.outputs) addOutput(output, program.borrowed);
    // In two rounds, so that any transfers come before the first variable is written.
    std::vector<std::pair<Value, Value>> assignments;
    for (const auto& [variable, tensor] : updates) {
      layer_ = variable->site->layer;
      const Value value = moveTo(variable->context, valueOf(tensor));
      settle(*variable, axisOrder(value.operand.shape, value.operand.strides));
      assignments.emplace_back(value, valueOf(*variable));
    }
    std::vector<Task> last;
    for (const auto& [variable, value] : patches)
      last.push_back(assignTask(value.node(), valueOf(*variable)));
    for (const auto& [from, to] : assignments) {
      layer_ = schedule.buffers[to.place.buffer].variable->site->layer;
      const bool stays = from.place == to.place && satisfies(from.operand, to.operand);
      if (to.operand.bytes() > 0 && !stays) schedule.tasks.push_back(copyTask(from, to));
    }
    schedule.tasks.insert(schedule.tasks.end(), last.begin(), last.end());
  }

  Schedule schedule;

 private:
  Context& contextAt(const Value& value) const { return *schedule.buffers[value.place.buffer].context; }

  Value allocate(Context& context, Operand operand) {
    operand.alignment = bufferAlignment;
    operand.steady = false;
    schedule.buffers.push_back({&context, operand.bytes()});
    return {operand, {static_cast<int>(schedule.buffers.size()) - 1}};
  }

  /// Fixes a variable's layout, unless an earlier use has.
  static void settle(Variable& variable, const Dims& order) {
    if (!variable.strides) variable.strides = denseStrides(variable.type.shape, order);
  }

  /// Makes it so, unless that is too late.
  static bool isRowMajor(Variable& variable) {
    const Dims& shape = variable.type.shape;
    settle(variable, allAxes(shape.size()));
    return sameLayout(shape, variable.strides.value_or(Dims{}), denseStrides(shape));
  }

  Value valueOf(Variable& variable) {
    settle(variable, allAxes(variable.type.shape.size()));
    const auto [entry, isNew] = variables_.try_emplace(&variable, static_cast<int>(schedule.buffers.size()));
    if (isNew)
      schedule.buffers.push_back({&variable.context, variable.type.bytes(), variable.shared_from_this()});
    return {{variable.type.dtype, variable.type.shape, variable.strides.value_or(Dims{}), variable.alignment,
             !updated_.contains(&variable)},
            {entry->second}};
  }

  Value valueOf(const Tensor& tensor) {
    const Node& node = tensor.node();
    return node.variable ? valueOf(*node.variable) : values_.at(&node)[tensor.index()];
  }

  /// Null unless this is a variable whose layout is still open.
  static Variable* unsettled(const Tensor& tensor) {
    Variable* variable = tensor.node().variable.get();
    return variable != nullptr && !variable->strides ? variable : nullptr;
  }

  Task copyTask(const Value& from, const Value& to) const {
    return {copyCall(from.operand, to.operand), &contextAt(to), {from.place}, {to.place}, {layer_}};
  }

  /// A copy on `context` with these strides, made once however many ask. Between contexts the strides must
  /// match.
  Value copyOf(const Value& value, Context& context, const Dims& strides) {
    Operand operand = value.operand;
    operand.strides = strides;
    const std::string key =
        fmt::format("{} {} {} {} {} {}", value.place.buffer, value.place.offset, toString(operand.shape),
                    toString(value.operand.strides), toString(strides), context.name);
    const auto [entry, isNew] = copies_.try_emplace(key);
    if (!isNew) return entry->second;
    entry->second = allocate(context, operand);
    Task task = copyTask(value, entry->second);
    if (&context != &contextAt(value)) task.call = {&transferOp, {}, task.call.inputs, task.call.outputs};
    if (operand.bytes() > 0) schedule.tasks.push_back(std::move(task));
    return entry->second;
  }

  Value rowMajorCopyOf(const Value& value) {
    return copyOf(value, contextAt(value), denseStrides(value.operand.shape));
  }

  Value moveTo(Context& context, Value value) {
    if (&contextAt(value) == &context) return value;
    if (!value.operand.isDense()) value = rowMajorCopyOf(value);
    return copyOf(value, context, value.operand.strides);
  }

  void addOutput(const Tensor& tensor, bool borrowed) {
    layer_ = tensor.node().site->layer;
    Value value = valueOf(tensor);
    const Buffer& buffer = schedule.buffers[value.place.buffer];
    Operand wanted = Operand::dense(tensor.type());
    if (borrowed) wanted.require(axisOrder(wanted.shape, value.operand.strides));
    const bool taken =
        borrowed && (buffer.isInput || std::ranges::count(schedule.outputs, value.place.buffer) > 0);
    if (taken || buffer.variable || buffer.bytes != wanted.bytes() || !satisfies(value.operand, wanted)) {
      const Value own = allocate(contextAt(value), wanted);
      if (wanted.bytes() > 0) schedule.tasks.push_back(copyTask(value, own));
      value = own;
    }
    schedule.outputs.push_back(value.place.buffer);
    schedule.outputStrides.push_back(wanted.strides);
  }

  void lowerNode(const Node& node) {
    layer_ = node.site->layer;
    if (node.op == nullptr) {
      if (!node.variable && !values_.contains(&node))
        throw InputError("a placeholder is not among the program's inputs");
    } else if (node.op->view != nullptr) {
      values_[&node] = {lowerView(node)};
    } else if (node.op == &concatOp) {
      if (!innerConcats_.contains(&node)) values_[&node] = {lowerConcat(node)};
    } else if (isCollective(node.op)) {
      values_[&node] = lowerCollective(node);
    } else if (node.op == &assignOp) {
      const Value own = allocate(contextOf(node), Operand::dense(node.types[0]));
      schedule.tasks.push_back(copyTask(moveTo(contextOf(node), valueOf(node.inputs[0])), own));
      schedule.tasks.push_back(assignTask(node, own));
      values_[&node] = {own};
    } else {
      values_[&node] = lowerCall(node);
    }
  }

  Value lowerView(const Node& node) {
    Value value = valueOf(node.inputs[0]);
    for (;; value = rowMajorCopyOf(value)) {
      if (const auto view = node.op->view(value.operand.shape, value.operand.strides, node.attrs)) {
        value.operand.dtype = node.types[0].dtype;
        value.operand.shape = node.types[0].shape;
        value.operand.strides = view->strides;
        return value.advanced(view->offset);
      }
    }
  }

  /// The axis order that most bytes have, of the inputs that have a layout and are not broadcast.
  Dims inheritedOrder(const Node& node, const Tensors& inputs) {
    const Dims& shape = node.types[0].shape;
    Dims order = allAxes(shape.size());
    int64_t largest = 0;
    const auto destination = destinations_.find(&node);
    if (destination != destinations_.end() && destination->second->type == node.types[0]) {
      if (const auto& strides = destination->second->strides) order = axisOrder(shape, *strides);
    }
    std::map<std::string, int64_t> bytes;
    for (const Tensor& input : inputs) {
      const bool broadcast = node.op == &mapOp && input.shape() != shape;
      if (broadcast || unsettled(input) != nullptr) continue;
      const Dims own = axisOrder(input.shape(), valueOf(input).operand.strides);
      const int64_t total = bytes[toString(own)] += input.type().bytes();
      if (total > largest) order = own;
      largest = std::max(largest, total);
    }
    return order;
  }

  /// One that only another reads, as in padding along two axes, puts its parts straight into that one.
  void findInnerConcats(const Tensors& nodes, const std::unordered_map<const Node*, int>& uses) {
    for (const Tensor& outer : nodes) {
      if (outer.node().op != &concatOp) continue;
      for (const Tensor& input : outer.node().inputs) {
        const Node& inner = input.node();
        if (inner.op == &concatOp && uses.at(&inner) == 1 && input.dtype() == outer.dtype() &&
            &contextOf(inner) == &contextOf(outer.node()))
          innerConcats_.insert(&inner);
      }
    }
  }

  /// The inputs of a concatenation and of its inner ones, each with the index at which it starts.
  std::pair<Tensors, std::vector<Dims>> piecesOf(const Node& concat) const {
    std::pair<Tensors, std::vector<Dims>> pieces;
    std::vector<std::pair<const Node*, Dims>> pending{
        {&concat, Dims::filled(concat.types[0].shape.size(), 0)}};
    for (size_t i = 0; i < pending.size(); ++i) {
      auto [node, start] = pending[i];
      const int64_t axis = node->attrs.integer("axis");
      for (const Tensor& input : node->inputs) {
        if (innerConcats_.contains(&input.node())) {
          pending.emplace_back(&input.node(), start);
        } else {
          pieces.first.push_back(input);
          pieces.second.push_back(start);
        }
        start[axis] += input.shape()[axis];
      }
    }
    return pieces;
  }

  Value lowerConcat(const Node& node) {
    const auto [inputs, starts] = piecesOf(node);
    Operand operand = Operand::dense(node.types[0]);
    operand.require(inheritedOrder(node, inputs));
    const Value whole = allocate(contextOf(node), operand);
    std::vector<Task> parts;
    for (size_t i = 0; i < inputs.size(); ++i) {
      Value part = whole.advanced(dot(starts[i], operand.strides));
      part.operand.shape = inputs[i].shape();
      if (inputs[i].count() > 0) parts.push_back(copyTask(moveTo(contextOf(node), valueOf(inputs[i])), part));
    }
    addTogether(schedule.tasks, std::move(parts));
    return whole;
  }

  /// All its operands are row-major.
  Task assignTask(const Node& node, const Value& target) {
    Task task{{&assignOp, node.attrs, {target.operand}, {target.operand}},
              &contextAt(target),
              {target.place},
              {target.place},
              {node.site->layer}};
    for (const int i : {1, 2}) addRowMajorInput(task, valueOf(node.inputs[i]));
    return task;
  }

  void addRowMajorInput(Task& task, Value value) {
    value = moveTo(*task.context, value);
    if (!satisfies(value.operand, Operand::dense(value.operand.type()))) value = rowMajorCopyOf(value);
    task.call.inputs.push_back(value.operand);
    task.inputs.push_back(value.place);
  }

  /// See engine/planner/collectives.h. The tokens are the last operands.
  std::vector<Value> lowerCollective(const Node& node) {
    Task task{{node.op, node.attrs}, &contextOf(node), {}, {}, {layer_}};
    for (const Tensor& input : node.inputs) addRowMajorInput(task, valueOf(input));
    if (token_) {
      task.call.inputs.push_back(token_->operand);
      task.inputs.push_back(token_->place);
    }
    std::vector<Value> outputs;
    for (const TensorType& type : joined(node.types, {{DType::u8, {}}})) {
      token_ = outputs.emplace_back(allocate(*task.context, Operand::dense(type)));
      task.call.outputs.push_back(token_->operand);
      task.outputs.push_back(token_->place);
    }
    schedule.tasks.push_back(std::move(task));
    return outputs;
  }

  /// The call with the layouts that its inputs have, before the context has its say.
  Call proposeCall(const Node& node, Context& context) {
    Call call{node.op, node.attrs};
    for (const TensorType& type : node.types) call.outputs.push_back(Operand::dense(type));
    if (node.op == &mapOp || node.op == &reduceOp) call.outputs[0].require(inheritedOrder(node, node.inputs));
    for (const Tensor& input : node.inputs) {
      if (unsettled(input) == nullptr) {
        call.inputs.push_back(moveTo(context, valueOf(input)).operand);
        continue;
      }
      Operand& operand = call.inputs.emplace_back(Operand::dense(input.type()));
      if (node.op == &mapOp && operand.shape == call.outputs[0].shape)
        operand.strides = call.outputs[0].strides;
    }
    return call;
  }

  void checkStored(const Call& call, const Context& context) const {
    for (const auto* operands : {&call.inputs, &call.outputs}) {
      for (const Operand& operand : *operands) {
        if (context.stores(operand.dtype)) continue;
        throw InputError("[{}] the engine '{}' has no {}; choose another precision or engine", layer_,
                         context.name, toString(operand.dtype));
      }
    }
  }

  std::vector<Value> lowerCall(const Node& node) {
    Context& context = contextOf(node);
    Task task{proposeCall(node, context), &context, {}, {}, {layer_}};
    Call& call = task.call;
    const bool empty =
        std::ranges::all_of(call.outputs, [](const Operand& output) { return output.bytes() == 0; });
    checkStored(call, context);
    if (node.op == &iterateOp) {
      claimIteration(call);
    } else if (!empty && !context.factory.claim(call)) {
      throw InputError("[{}] the engine '{}' has no kernel for {}", layer_, context.name, toString(call));
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      Operand& operand = call.inputs[i];
      if (Variable* variable = unsettled(node.inputs[i]))
        settle(*variable, axisOrder(operand.shape, operand.strides));
      Value value = moveTo(context, valueOf(node.inputs[i]));
      if (!satisfies(value.operand, operand)) value = copyOf(value, context, operand.strides);
      operand.steady = value.operand.steady;
      task.inputs.push_back(value.place);
    }
    std::vector<Value> outputs;
    for (const Operand& operand : call.outputs)
      task.outputs.push_back(outputs.emplace_back(allocate(context, operand)).place);
    if (!empty) schedule.tasks.push_back(std::move(task));
    return outputs;
  }

  std::map<const Node*, std::vector<Value>> values_;
  std::map<const Variable*, int> variables_;
  std::map<std::string, Value> copies_;
  std::set<const Variable*> updated_;
  std::set<const Node*> innerConcats_;
  /// The variable that a node's value goes into.
  std::map<const Node*, const Variable*> destinations_;
  std::optional<Value> token_;
  std::string layer_;
};

}  // namespace

Schedule lower(const Program& program) { return Lowering(program).schedule; }

}  // namespace trestle
