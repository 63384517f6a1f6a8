// In inference a batch norm only scales and shifts each channel. The scale moves into the weights of the
// product before it, and the shift is left as a bias, which kernels add for nothing.
#include <set>

#include "engine/planner/rewrites.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

enum class Form : uint8_t { constant, shifted, scaled, other };

/// How a body's result depends on one of its inputs.
Form formOf(const Expr& body, int64_t input) {
  std::vector<Form> forms;
  for (const Instr& instr : body.code) {
    std::array args{Form::constant, Form::constant, Form::constant};
    for (int a = 0; a < instr.arity(); ++a) args[a] = forms[instr.args[a]];
    Form form = std::ranges::max(args);
    const bool both = args[0] != Form::constant && args[1] != Form::constant;
    const bool scales =
        instr.prim == Prim::multiply || (instr.prim == Prim::divide && args[1] == Form::constant);
    if (instr.prim == Prim::input) {
      form = instr.immediate.integer == input ? Form::shifted : Form::constant;
    } else if (form != Form::constant && scales && !both) {
      form = std::max(form, Form::scaled);
    } else if (instr.prim == Prim::position || !isFloat(instr.type) ||
               (form != Form::constant && instr.prim != Prim::add && instr.prim != Prim::subtract)) {
      form = Form::other;
    }
    forms.push_back(form);
  }
  return forms[body.results[0]];
}

/// A product that nothing else reads, times `scale`, plus `shift`.
struct Affine {
  Tensor product;
  int axis;
  Tensor scale;
  Tensor shift;
};

class Folding {
 public:
  explicit Folding(const Program& program) : uses_(countUses(program)) {
    for (const Update& update : program.updates) updated_.insert(update.variable.get());
  }

  Tensors visit(const Tensor& first, const Tensors& inputs) {
    const Node& node = first.node();
    if (node.op == nullptr) {
      if (node.variable && !updated_.contains(node.variable.get())) fixed_.insert(first.id().first);
      return {};
    }
    Tensors outputs = makeNode(*node.op, inputs, node.attrs, node.types);
    if (std::ranges::all_of(inputs, [&](const Tensor& x) { return isFixed(x); })) {
      fixed_.insert(outputs[0].id().first);
      return outputs;
    }
    std::optional<Affine> affine = start(outputs[0]);
    if (node.op == &mapOp) affine = extend(outputs[0]);
    if (affine && uses_[&node] == 1) chains_.emplace(outputs[0].id().first, *affine);
    return outputs;
  }

 private:
  bool isFixed(const Tensor& x) const { return fixed_.contains(x.id().first); }

  std::optional<Affine> start(const Tensor& y) const {
    const Op* op = y.node().op;
    if ((op != &matmulOp && op != &conv2dOp && op != &groupedConv2dOp) || !isFixed(y.node().inputs[1]))
      return std::nullopt;
    const int axis = op == &matmulOp ? y.rank() - 1 : 1;
    const TensorType channels{computeType(y.dtype()), Dims::filled(y.rank(), 1).with(axis, y.size(axis))};
    return Affine{y, axis, full(channels, 1), full(channels, 0)};
  }

  /// If the map scales, `y` becomes the folded product plus its shift.
  std::optional<Affine> extend(Tensor& y) const {
    const Node& node = y.node();
    const auto moving = std::ranges::find_if(node.inputs, [&](const Tensor& x) { return !isFixed(x); });
    const auto chain = chains_.find(moving->id().first);
    if (chain == chains_.end() || moving->type() != y.type() ||
        &contextOf(moving->node()) != &contextOf(node))
      return std::nullopt;
    Affine affine = chain->second;
    const TensorType channels = affine.scale.type();
    const auto number = moving - node.inputs.begin();
    Tensors operands = node.inputs;
    operands[number] = affine.shift;
    for (const Tensor& x : node.inputs) {
      if (&x != &*moving && (!isFixed(x) || broadcastShapes(x.shape(), channels.shape) != channels.shape))
        return std::nullopt;
    }
    const Expr& body = node.attrs.expr("body");
    const Form form = formOf(body, number);
    if (form != Form::shifted && form != Form::scaled) return std::nullopt;

    const auto value = [&](const Scalars& values) {
      return ExprBuilder::current().splice(body, values)[body.results[0]];
    };
    affine.shift = mapAll(channels, operands, value);
    operands.push_back(affine.scale);
    affine.scale = mapAll(channels, operands, [&](const Scalars& values) {
      return derivatives(body, values, value(values), values.back())[number].value_or(0);
    });
    if (form == Form::scaled) y = folded(affine);
    return affine;
  }

  static Tensor folded(const Affine& affine) {
    const Node& product = affine.product.node();
    const SiteScope scope(product.site);
    const Tensor& narrow = product.inputs[1];
    // From before any cast, so that the weights are rounded once.
    const Tensor& weights = isCast(narrow.node()) ? narrow.node().inputs[0] : narrow;
    const Tensor scale = product.op == &matmulOp ? affine.scale : permute(affine.scale, {1, 0, 2, 3});
    const Tensor y =
        makeNode(*product.op, {product.inputs[0], mapAs(narrow.type(), std::multiplies(), weights, scale)},
                 product.attrs, product.types)[0];
    return y + cast(affine.shift, y.dtype());
  }

  std::unordered_map<const Node*, int> uses_;
  std::set<const Variable*> updated_;
  /// These are by the serial numbers of the new nodes. A fixed one has the same value at every run.
  std::set<uint64_t> fixed_;
  std::map<uint64_t, Affine> chains_;
};

}  // namespace

Program foldScales(const Program& program) {
  Folding folding(program);
  return rewrite(program,
                 [&](const Tensor& first, const Tensors& inputs) { return folding.visit(first, inputs); });
}

}  // namespace trestle
