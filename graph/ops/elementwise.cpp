#include "graph/ops/elementwise.h"

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/ops/reduce.h"
#include "graph/per_thread.h"

namespace trestle {
namespace {

Tensors mapGradient(const Backward& backward) {
  const Tensor& y = backward.outputs[0];
  const size_t count = backward.inputs.size();
  Tensors operands = backward.inputs;
  operands.insert(operands.end(), {y, backward.upstream[0]});

  Tensors result(count);
  for (size_t i = 0; i < count; ++i) {
    if (!backward.wanted[i]) continue;
    const Tensor& x = backward.inputs[i];
    bool flows = false;
    // Terms that are about to be summed stay in full precision.
    const DType dtype = x.count() == y.count() ? x.dtype() : computeType(x.dtype());
    const Tensor terms = mapAll({dtype, y.shape()}, operands, [&](const Scalars& values) {
      const Scalars inputs(values.begin(), values.end() - 2);
      const auto derivative =
          derivatives(backward.attrs.expr("body"), inputs, values[count], values[count + 1])[i];
      flows = derivative.has_value();
      return derivative.value_or(0);
    });
    if (flows) result[i] = sumTo(terms, x.type());
  }
  return result;
}

/// Zeroes weights on axes of size 1, so that a body stays right when a larger map absorbs it.
void fitPositions(Expr& expr, const Dims& shape) {
  for (Dims& weights : expr.positions) {
    if (weights.size() > shape.size())
      throw InputError("map: a position over {} axes, in the shape {}", weights.size(), toString(shape));
    weights = broadcastStrides(shape.slice(shape.size() - weights.size(), shape.size()), weights, shape);
  }
}

const Attrs& copyingBody(DType dtype) {
  struct Bodies : std::map<DType, Attrs> {};
  Attrs& attrs = perThread<Bodies>()[computeType(dtype)];
  if (!attrs.entries().empty()) return attrs;
  const Expr body{.code = {{Prim::input, computeType(dtype)}}, .results = {0}, .inputs = 1};
  return attrs = {{"body", std::make_shared<const Expr>(body)}};
}

}  // namespace

const Op mapOp{.name = "map", .gradient = mapGradient};

Tensor mapAll(const TensorType& type, const Tensors& inputs, const Formula& formula) {
  type.bytes();  // Throws if the size would overflow.
  ExprBuilder builder;
  Scalars values;
  for (const Tensor& input : inputs) {
    if (broadcastShapes(type.shape, input.shape()) != type.shape) {
      throw InputError("map: {} does not broadcast to {}", toString(input.shape()), toString(type.shape));
    }
    const auto first = std::ranges::find(inputs, input.id(), &Tensor::id) - inputs.begin();
    values.push_back(builder.input(static_cast<int>(first), input.dtype()));
  }
  const Scalar result = formula(values);
  auto [body, used] = builder.finish({result.isLiteral() ? result.to(type.dtype) : result});
  fitPositions(body, type.shape);
  Tensors operands;
  for (const int number : used) operands.push_back(inputs[number]);
  const bool changesNothing = body.code.size() == 1 && operands.size() == 1 && operands[0].type() == type;
  if (changesNothing && !operands[0].hasValues()) return operands[0];
  std::optional<Beside> beside;
  if (operands.empty() && !inputs.empty()) beside.emplace(inputs[0]);
  return makeNode(mapOp, operands, {{"body", std::make_shared<const Expr>(std::move(body))}}, {type})[0];
}

TensorType commonType(const Tensors& tensors) {
  TensorType type = tensors.at(0).type();
  for (const Tensor& tensor : tensors)
    type = {promote(type.dtype, tensor.dtype()), broadcastShapes(type.shape, tensor.shape())};
  return {arithmeticType(type.dtype), type.shape};
}

Tensor full(const TensorType& type, double value) {
  return mapAs(type, [&] { return Scalar(value); });
}

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return copyAs(x, {dtype, x.shape()});
}

bool isCast(const Node& node) {
  return node.op == &mapOp && node.inputs.size() == 1 && node.attrs.expr("body").code.size() == 1 &&
         node.inputs[0].shape() == node.types[0].shape;
}

Tensor castForProduct(const Tensor& x) {
  return x.dtype() == DType::f32 ? cast(x, SiteScope::current()->productType) : x;
}

Tensor broadcastTo(const Tensor& x, const Dims& shape) {
  return mapAs({x.dtype(), shape}, std::identity(), x);
}

Attrs copyAttrs(DType dtype) { return copyingBody(dtype); }

Tensor copyAs(const Tensor& x, const TensorType& type) {
  if (x.hasValues()) return std::move(runNow(mapOp, {&x, 1}, copyingBody(x.dtype()), {&type, 1})[0]);
  return makeNode(mapOp, {x}, copyAttrs(x.dtype()), {type})[0];
}

Tensor copy(const Tensor& x) { return copyAs(x, x.type()); }

}  // namespace trestle
