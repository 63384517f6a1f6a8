// Ops on 8-bit codes. Scales are powers of two, so every step is exact and so are the roundings.
#include "conformance/case.h"
#include "graph/ops/codes.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/integer.h"
#include "graph/ops/shape.h"
#include "graph/ops/window.h"

namespace trestle::conformance {
namespace {

using enum DType;

Input codes(const Dims& shape, DType dtype = u8) {
  return {shape, codeRange(dtype).first, codeRange(dtype).second, 1, dtype};
}

struct Convolution {
  std::string name;
  Dims image;
  int64_t filters;
  Window window;
  int64_t groups = 1;
  DType weights = i8;
  DType result = u8;
  std::optional<DType> addend;
  bool rounds = false;
};

Case convolution(const Convolution& how) {
  const Dims result = how.window.slide(how.image).with(1, how.filters);
  const Dims filter{how.filters, how.image[1] / how.groups, how.window.size[0], how.window.size[1]};
  const auto build = [=](const Tensors& in) -> Tensors {
    const Tensor& each = in[2];
    const auto perFilter = [&](Scalar (*formula)(Scalar)) {
      return mapAs({f32, each.shape()}, formula, each);
    };
    Tensors numbers;
    for (const double value : {77.0, -40.0, 90.0, 0.5, 100.25, 0.25, 3.0, 250.0})
      numbers.push_back(full({f32, {1}}, value));
    Tensors inputs{in[0],
                   in[1],
                   how.weights == u8 ? cast(each, f32) : full({f32, each.shape()}, 0),
                   perFilter([](Scalar n) { return select(n & 1, 0x1p-9, -0x1p-10); }),
                   perFilter([](Scalar n) { return n.to(f32) / 4; }),
                   concat(numbers)};
    if (how.addend) inputs.push_back(cast(in[3], *how.addend));
    return apply(integerConv2dOp, inputs,
                 how.window.attrs()
                     .with("groups", how.groups)
                     .with("rounds", int64_t{how.rounds ? 1 : 0})
                     .with("dtype", static_cast<int64_t>(how.result)));
  };
  return {"integer_conv2d_" + how.name,
          {codes(how.image), codes(filter, how.weights), codes({1, how.filters, 1, 1}), codes(result)},
          build,
          false};
}

Case roundTrip(DType dtype) {
  const auto build = [=](const Tensors& in) -> Tensors {
    const Grid grid{full({f32, {}}, 0.125), full({f32, {}}, dtype == u8 ? 101 : 0)};
    return {quantizeLinear(cast(in[0], f32), grid, dtype), fakeQuantize(in[0], grid, dtype)};
  };
  return {std::string("quantize_linear_") += toString(dtype), {{{3, 77}, -14, 14, 0.0625}}, build, false};
}

const Window threeByThree{.size = {3, 3}, .padBefore = {1, 1}, .padAfter = {1, 1}};

const bool added = addCases({
    roundTrip(u8),
    roundTrip(i8),
    convolution({"matrix", {13, 70, 1, 1}, 83, {{1, 1}}, 1, i8, f32}),
    convolution({"stem", {2, 3, 11, 9}, 20, {{5, 5}, {2, 2}, {1, 1}, {2, 1}, {2, 2}}}),
    convolution({"residual", {1, 8, 7, 7}, 64, threeByThree, 1, i8, u8, u8, true}),
    convolution({"groups", {2, 12, 6, 5}, 18, {{2, 3}, {1, 1}, {2, 1}}, 2, u8, f32, f32}),
    convolution({"depthwise", {1, 70, 5, 6}, 70, threeByThree, 70, u8}),
    {"integer_max_pool",
     {codes({2, 71, 7, 6})},
     [](const Tensors& in) {
       return apply(integerMaxPoolOp, in, Window{{3, 3}, {2, 2}, {1, 1}, {1, 1}, {1, 1}}.attrs());
     },
     false},
});

}  // namespace
}  // namespace trestle::conformance
