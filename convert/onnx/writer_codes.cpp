#include "convert/onnx/writer_codes.h"

#include "engine/planner/integers.h"
#include "engine/planner/keep.h"
#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/codes.h"
#include "graph/ops/conv.h"
#include "graph/ops/math.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"
#include "tensor/evaluate.h"

namespace trestle::onnx {
namespace {

/// (x, filter, bias [F]), with a convolution's attributes.
const Op biasedConv2dOp{.name = "biased_conv2d"};

Tensor constantOf(const Tensor& x, std::string_view role) {
  const auto variable =
      std::make_shared<Variable>(fmt::format("{}/{}", SiteScope::current()->layer, role), x.type());
  variable->borrow(Constant::of(std::move(evaluate({x})[0])).data);
  return variable->tensor();
}

/// ONNX has the zero point in the codes' type and the scale's shape.
Grid constantOf(const Grid& grid, DType dtype) {
  const Dims shape = broadcastShapes(grid.scale.shape(), grid.zero.shape());
  return {constantOf(broadcastTo(grid.scale, shape), "scale"),
          constantOf(cast(broadcastTo(grid.zero, shape), dtype), "zero")};
}

/// With scales that are positive, and at least `least`. A batch norm that was folded in may have left others.
Coded regraded(const Coded& weights, const Term& least) {
  const DType dtype = weights.codes.dtype();
  const Tensor zero = cast(weights.grid.zero, DType::f32);
  const Grid grid{maximum(abs(weights.grid.scale), least),
                  where(weights.grid.scale < 0,
                        minimum((dtype == DType::u8 ? 255 : 0) - zero, codeRange(dtype).second), zero)};
  return {quantizeLinear(dequantizeLinear(weights), grid, dtype), grid};
}

Tensor constantWeights(const Coded& weights) {
  return dequantizeLinear(
      {constantOf(weights.codes, "codes"), constantOf(weights.grid, weights.codes.dtype())});
}

class Freezing {
 public:
  explicit Freezing(const Program& program) : uses_(countUses(program)), fixed_(fixedNodes(program)) {}

  Tensors visit(const Tensor& first, const Tensors& inputs) {
    const Node& node = first.node();
    if (node.op == &quantizeLinearOp || node.op == &dequantizeLinearOp) {
      const DType dtype = (node.op == &quantizeLinearOp ? first : inputs[0]).dtype();
      // Weights wait for their readers.
      if (isFixed(first) || !isFixed(node.inputs[1]) || !isFixed(node.inputs[2])) return {};
      if (isFloat(dtype))
        throw InputError("fp8 activations cannot be exported; quantise them to uint8, or not at all");
      Grid& grid = grids_[{node.inputs[1].id(), node.inputs[2].id()}];
      if (!grid.scale) grid = constantOf({node.inputs[1], node.inputs[2]}, dtype);
      return makeNode(*node.op, {inputs[0], grid.scale, grid.zero}, node.attrs, node.types);
    }
    if (const Tensor biased = node.op == &mapOp ? withBias(node, inputs) : Tensor()) return {biased};
    if (!channelAxisOfWeights(node) || !isFixed(node.inputs[1])) return {};
    const Tensor& given = inputs[1];
    if (const std::optional<Coded> weights = weightsIn(node.inputs[1]); weights && node.op == &matmulOp)
      return makeNode(matmulOp, {inputs[0], asMatrix(*weights)}, {}, node.types);
    // Floats that a scale was folded into. Tools take only a constant for a weight.
    const auto isCoded = [](const Tensor& x) { return Coded::in(x).has_value(); };
    if (given.node().op != &mapOp || isCast(given.node()) ||
        std::ranges::any_of(sortedNodes({given}), isCoded))
      return {};
    return makeNode(*node.op, {inputs[0], constantOf(given, "weights")}, node.attrs, node.types);
  }

 private:
  bool isFixed(const Tensor& x) const { return fixed_.contains(&x.node()); }

  std::optional<Coded> weightsIn(const Tensor& x) const {
    const std::optional<Coded> coded = isFixed(x) ? Coded::in(x) : std::nullopt;
    return coded && (coded->codes.dtype() == DType::i8 || coded->codes.dtype() == DType::u8) ? coded
                                                                                             : std::nullopt;
  }

  /// With two axes up to the product, since nothing may come between the two.
  static Tensor asMatrix(const Coded& weights) {
    const auto lastTwo = [](const Tensor& x) {
      return reshape(x, x.shape().slice(std::max(x.rank() - 2, 0), x.rank()));
    };
    const Coded matrix{lastTwo(weights.codes), {lastTwo(weights.grid.scale), lastTwo(weights.grid.zero)}};
    return reshape(dequantizeLinear(matrix), weights.codes.shape());
  }

  /// No tensor unless the map adds a bias to a convolution of codes.
  Tensor withBias(const Node& map, const Tensors& inputs) {
    const Expr& body = map.attrs.expr("body");
    if (inputs.size() != 2 || body.code.size() != 3 || body.code[2].prim != Prim::add) return {};
    const Node& conv = map.inputs[0].node();
    if (withoutGroups(conv.op) != &conv2dOp || uses_[&conv] != 1 || !isFixed(map.inputs[1]) ||
        inputs[1].shape() != Dims{1, conv.types[0].shape[1], 1, 1})
      return {};
    const std::optional<Coded> x = Coded::in(conv.inputs[0]);
    const std::optional<Coded> weights = weightsIn(conv.inputs[1]);
    if (!x || !weights || x->grid.scale.count() != 1 || !isFixed(x->grid.scale) ||
        weights->grid.scale.count() != (weights->grid.scale.rank() == 4 ? weights->grid.scale.size(0) : 1))
      return {};
    const Tensor unit = reshape(x->grid.scale, {});
    const Tensor bias = permute(map.inputs[1], {1, 0, 2, 3});
    // Beside a bias that would not fit, the weights are too small to need their finer steps.
    const Coded filter = regraded(*weights, maximum(abs(bias) / unit * 0x1p-30, leastScale));
    const Tensor step = reshape(filter.grid.scale * unit, {-1});
    const Coded sums{cast(round(reshape(bias, {-1}) / step), DType::i32), {step, full({DType::f32, {}}, 0)}};
    return makeNode(biasedConv2dOp,
                    {inputs[0].node().inputs[0], dequantizeLinear(filter), dequantizeLinear(sums)},
                    conv.attrs, conv.types)[0];
  }

  std::unordered_map<const Node*, int> uses_;
  std::unordered_set<const Node*> fixed_;
  std::map<std::array<std::pair<uint64_t, int>, 2>, Grid> grids_;
};

}  // namespace

Program withConstantCodes(const Program& program) {
  const Program bare = rewrite(program, [](const Tensor& first, const Tensors& inputs) {
    return first.node().op == &keepOp ? inputs : Tensors{};
  });
  const Program folded = foldScales(dequantizeLate(bare));
  Freezing freezing(folded);
  const Program placed = rewrite(
      folded, [&](const Tensor& first, const Tensors& inputs) { return freezing.visit(first, inputs); });
  const std::unordered_set<const Node*> fixed = fixedNodes(placed);
  return rewrite(placed, [&](const Tensor& first, const Tensors&) -> Tensors {
    const std::optional<Coded> weights = fixed.contains(&first.node()) ? Coded::in(first) : std::nullopt;
    if (!weights) return {};
    const Grid& grid = weights->grid;
    if (isFloat(weights->codes.dtype()) ||
        squeeze(broadcastShapes(grid.scale.shape(), grid.zero.shape())).size() > 1)
      return {constantOf(first, "weights")};
    return {constantWeights(weights->codes.dtype() == DType::i32 ? *weights : regraded(*weights, 0x1p-100))};
  });
}

std::string writeCodes(Writer& out, const Node& node) {
  const bool quantizes = node.op == &quantizeLinearOp;
  const Tensor& scale = node.inputs[1];
  const Tensor& zero = node.inputs[2];
  const Dims list = squeeze(scale.shape());
  Writer::Attributes attributes;
  if (!list.empty()) attributes["axis"] = std::ranges::find(scale.shape(), list[0]) - scale.shape().end();
  const DType dtype = quantizes ? node.types[0].dtype : node.inputs[0].dtype();
  return out.add(quantizes ? "QuantizeLinear" : "DequantizeLinear",
                 {out.nameOf(node.inputs[0]), out.nameOf(scale, list),
                  out.cast(out.nameOf(zero, squeeze(zero.shape())), zero.dtype(), dtype)},
                 attributes);
}

}  // namespace trestle::onnx
