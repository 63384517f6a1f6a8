#include "graph/ops/codes.h"

#include "graph/error.h"
#include "graph/ops/math.h"
#include "graph/ops/scaled_matmul.h"

namespace trestle {

const Op quantizeLinearOp{
    .name = "quantize_linear",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const auto dtype = static_cast<DType>(attrs.integer("dtype"));
      const auto formula = [dtype, range = codeRange(dtype)](Scalar x, Scalar scale, Scalar zero) {
        const Scalar steps = x.to(DType::f32) / scale.to(DType::f32);
        const Scalar code = (isFloat(dtype) ? steps : round(steps)) + zero.to(DType::f32);
        return minimum(maximum(code, range.first), range.second);
      };
      return {mapAs({dtype, in[0].shape()}, formula, in[0], in[1], in[2])};
    },
};

const Op dequantizeLinearOp{
    .name = "dequantize_linear",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const auto formula = [](Scalar code, Scalar scale, Scalar zero) {
        return (code.to(DType::f32) - zero.to(DType::f32)) * scale.to(DType::f32);
      };
      return {mapAs({DType::f32, in[0].shape()}, formula, in[0], in[1], in[2])};
    },
};

const Op straightThroughOp{
    .name = "straight_through",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      if (in[0].type() != in[1].type())
        throw InputError("{} cannot stand for {}", toString(in[1].type()), toString(in[0].type()));
      return {in[1]};
    },
    .gradient = [](const Backward& b) -> Tensors { return {b.upstream[0], {}}; },
};

std::optional<Coded> Coded::in(const Tensor& x) {
  const Node& node = x.node();
  if (node.op != &dequantizeLinearOp) return std::nullopt;
  return Coded{node.inputs[0], {node.inputs[1], node.inputs[2]}};
}

Tensor quantizeLinear(const Tensor& x, const Grid& grid, DType dtype) {
  return apply(quantizeLinearOp, {x, grid.scale, grid.zero}, {{"dtype", static_cast<int64_t>(dtype)}})[0];
}

Tensor dequantizeLinear(const Coded& coded) {
  return apply(dequantizeLinearOp, {coded.codes, coded.grid.scale, coded.grid.zero})[0];
}

Tensor straightThrough(const Tensor& x, const Tensor& y) { return apply(straightThroughOp, {x, y})[0]; }

std::pair<double, double> codeRange(DType dtype) {
  if (dtype == DType::u8) return {0, 255};
  if (dtype == DType::i8) return {-128, 127};
  if (dtype != DType::f8e4m3) throw InputError("codes are i8, u8 or f8e4m3, not {}", toString(dtype));
  return {-largestOf(dtype), largestOf(dtype)};
}

Grid gridFor(const Tensor& low, const Tensor& high, DType dtype) {
  const auto range = codeRange(dtype);
  const auto step = [&](Scalar low, Scalar high) {
    const Scalar wanted = isFloat(dtype)
                              ? maximum(-low, high) / range.second
                              : (maximum(high, 0) - minimum(low, 0)) / (range.second - range.first);
    return maximum(wanted, leastScale);
  };
  const Tensor scale = map(step, low, high);
  if (isFloat(dtype)) return {scale, full({DType::f32, {}}, 0)};
  return {scale, map([&](Scalar low, Scalar scale) { return range.first - round(minimum(low, 0) / scale); },
                     low, scale)};
}

Tensor fakeQuantize(const Tensor& x, const Grid& grid, DType dtype) {
  const auto end = [&](double code) { return cast((code - grid.zero) * grid.scale, x.dtype()); };
  const auto [low, high] = codeRange(dtype);
  return straightThrough(clip(x, end(low - 0.5), end(high + 0.5)),
                         cast(dequantizeLinear({quantizeLinear(x, grid, dtype), grid}), x.dtype()));
}

std::optional<int> axisAfter(const Node& view, int axis) {
  const Dims& before = view.inputs[0].shape();
  const Dims& after = view.types[0].shape;
  const auto layout = view.op->view(before, Dims::filled(before.size(), 0).with(axis, 1), view.attrs);
  if (!layout) return std::nullopt;
  for (int each = 0; each < after.size(); ++each) {
    if (layout->strides[each] == 1 && after[each] == before[axis]) return each;
  }
  return std::nullopt;
}

}  // namespace trestle
