// In inference a batch norm only scales and shifts each channel. The scale moves into the weights of the
// product before it, and the shift is left as a bias, which kernels add for nothing.
#include "engine/planner/fold.h"

#include <set>

#include "engine/planner/keep.h"
#include "engine/planner/rewrites.h"
#include "graph/ops/codes.h"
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

/// A product that nothing else reads, and what has been done to its channels since.
struct Chain {
  Tensor product;
  Affine affine;
};

class Folding {
 public:
  explicit Folding(const Program& program) : uses_(countUses(program)), updated_(updatedBy(program)) {}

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
    const std::optional<Chain> chain = node.op == &mapOp ? extend(outputs[0]) : start(outputs[0]);
    if (chain && uses_[&node] == 1) chains_.emplace(outputs[0].id().first, *chain);
    return outputs;
  }

 private:
  bool isFixed(const Tensor& x) const { return fixed_.contains(x.id().first); }

  std::optional<Chain> start(const Tensor& y) const {
    const Op* op = y.node().op;
    if ((op != &matmulOp && op != &conv2dOp && op != &groupedConv2dOp) || !isFixed(y.node().inputs[1]))
      return std::nullopt;
    const int axis = op == &matmulOp ? y.rank() - 1 : 1;
    const TensorType channels{computeType(y.dtype()), Dims::filled(y.rank(), 1).with(axis, y.size(axis))};
    return Chain{y, {full(channels, 1), full(channels, 0)}};
  }

  /// If the map scales, `y` becomes the folded product plus its shift.
  std::optional<Chain> extend(Tensor& y) const {
    const Node& node = y.node();
    const auto moving = std::ranges::find_if(node.inputs, [&](const Tensor& x) { return !isFixed(x); });
    const auto chain = chains_.find(moving->id().first);
    if (chain == chains_.end() || moving->type() != y.type() ||
        &contextOf(moving->node()) != &contextOf(node))
      return std::nullopt;
    const auto number = moving - node.inputs.begin();
    const bool isAlone =
        std::all_of(moving + 1, node.inputs.end(), [&](const Tensor& x) { return isFixed(x); });
    const std::optional<Affine> affine = isAlone ? chain->second.affine.then(node, number) : std::nullopt;
    if (!affine) return std::nullopt;
    Chain longer{chain->second.product, *affine};
    if (formOf(node.attrs.expr("body"), number) == Form::scaled) y = folded(longer);
    return longer;
  }

  static Tensor scaled(const Tensor& weights, const Tensor& scale) {
    if (const std::optional<Coded> coded = Coded::in(weights))
      return dequantizeLinear({coded->codes, {coded->grid.scale * scale, coded->grid.zero}});
    // From before any cast, so that the weights are rounded once.
    return mapAs(weights.type(), std::multiplies(),
                 isCast(weights.node()) ? weights.node().inputs[0] : weights, scale);
  }

  static Tensor folded(const Chain& chain) {
    const Node& product = chain.product.node();
    const SiteScope scope(product.site);
    const auto& [scale, shift] = chain.affine;
    const Tensor weights =
        scaled(product.inputs[1], product.op == &matmulOp ? scale : permute(scale, {1, 0, 2, 3}));
    const Tensor y = makeNode(*product.op, {product.inputs[0], weights}, product.attrs, product.types)[0];
    return y + cast(shift, y.dtype());
  }

  std::unordered_map<const Node*, int> uses_;
  std::unordered_set<const Variable*> updated_;
  /// These are by the serial numbers of the new nodes. A fixed one has the same value at every run.
  std::set<uint64_t> fixed_;
  std::map<uint64_t, Chain> chains_;
};

}  // namespace

std::optional<Affine> Affine::then(const Node& map, size_t number) const {
  const TensorType& channels = scale.type();
  Tensors operands = map.inputs;
  operands[number] = shift;
  const auto fits = [&](const Tensor& x) {
    return broadcastShapes(x.shape(), channels.shape) == channels.shape;
  };
  const Expr& body = map.attrs.expr("body");
  const Form form = formOf(body, static_cast<int64_t>(number));
  if (!std::ranges::all_of(operands, fits) || (form != Form::shifted && form != Form::scaled))
    return std::nullopt;

  const auto value = [&](const Scalars& values) { return ExprBuilder::current().resultOf(body, values); };
  const Tensor moved = mapAll(channels, operands, value);
  operands.push_back(scale);
  const auto slope = [&](const Scalars& values) {
    return derivatives(body, values, value(values), values.back())[number].value_or(0);
  };
  return Affine{mapAll(channels, operands, slope), moved};
}

Program foldScales(const Program& program) {
  Folding folding(program);
  return rewrite(program,
                 [&](const Tensor& first, const Tensors& inputs) { return folding.visit(first, inputs); });
}

}  // namespace trestle
