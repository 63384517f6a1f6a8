// Toom-Cook at five points and infinity turns 6 inputs and 3 taps into 4 results. A thread transforms one
// channel of one tile, along both of its axes.
#include "contexts/cuda/winograd.h"

#include "contexts/codegen/text.h"
#include "contexts/common/winograd.h"
#include "graph/error.h"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"

namespace trestle::cuda {
namespace {

using Matrix = std::vector<std::vector<double>>;

constexpr std::array<double, 5> points{0, nearWinogradPoint, -nearWinogradPoint, farWinogradPoint,
                                       -farWinogradPoint};
constexpr size_t side = points.size() + 1;
constexpr int threads = 256;

/// Row j has the coefficients of the polynomial whose roots are the points other than j.
Matrix imageTransform() {
  Matrix matrix(side, std::vector<double>(side));
  for (size_t j = 0; j < side; ++j) {
    std::vector<double>& row = matrix[j];
    row[0] = 1;
    for (size_t root = 0; root < points.size(); ++root) {
      for (size_t power = side; root != j && power-- > 0;)
        row[power] = (power > 0 ? row[power - 1] : 0) - (points[root] * row[power]);
    }
  }
  return matrix;
}

/// Row j has the powers of point j, over the product of its distances to the others.
Matrix filterTransform() {
  Matrix matrix;
  for (const double point : points) {
    double weight = 1;
    for (const double other : points) weight /= other == point ? 1 : point - other;
    matrix.push_back({weight, weight * point, weight * point * point});
  }
  matrix.push_back({0, 0, 1});
  return matrix;
}

Matrix resultTransform() {
  Matrix matrix(4);
  for (size_t power = 0; power < matrix.size(); ++power) {
    for (const double point : points) matrix[power].push_back(std::pow(point, power));
    matrix[power].push_back(power + 1 == matrix.size() ? 1 : 0);
  }
  return matrix;
}

/// How thread `n` finds element (i, j) of its square, and whether that exists.
struct Square {
  std::string offset;
  std::string exists = "true";
};

/// Each of `count` threads stores matrix x square x matrix'.
codegen::Routine transform(const Matrix& matrix, int64_t count, const Square& from, const Square& to) {
  codegen::Code code;
  code.line("const u64 n = (u64)BLOCK * THREADS + THREAD;\nif (n >= {}) return;", count);
  code.line("const auto load = [&](int i, int j) {{ return {} ? ((f32*)ARGUMENT(0))[{}] : 0.f; }};",
            from.exists, from.offset);
  code.line("const auto store = [&](int i, int j, f32 y) {{ if ({}) ((f32*)ARGUMENT(1))[{}] = y; }};",
            to.exists, to.offset);
  const auto combine = [&](const std::vector<double>& row, const auto& value) {
    std::vector<std::string> terms;
    for (size_t k = 0; k < row.size(); ++k) {
      if (row[k] != 0)
        terms.push_back(codegen::constantText({.real = row[k]}, DType::f32) + " * " + value(k));
    }
    return code.define("f32", join(terms, " + "));
  };
  const auto loaded = [&](size_t i, size_t j) {
    return code.define("f32", fmt::format("load({}, {})", i, j));
  };
  // All loads come before any store, so that they overlap.
  const size_t inputs = matrix[0].size();
  for (size_t k = 0; k < inputs * inputs; ++k) loaded(k / inputs, k % inputs);
  for (size_t i = 0; i < matrix.size(); ++i) {
    const auto column = [&](size_t j) { return combine(matrix[i], [&](size_t k) { return loaded(k, j); }); };
    for (size_t j = 0; j < matrix.size(); ++j)
      code.line("store({}, {}, {});", i, j, combine(matrix[j], column));
  }
  codegen::Routine routine({&conv2dOp, {}, {{}}, {{}}});
  routine.name = "winograd";
  routine.steps.push_back({code.text, divideUp(count, threads), threads});
  return routine;
}

}  // namespace

std::optional<Winograd> Winograd::of(const Call& call) {
  const Window window = Window::from(call.attrs);
  const bool back = call.op == &conv2dGradInputOp;
  if ((call.op != &conv2dOp && !back) || window.size != Dims{3, 3} || window.stride != Dims{1, 1} ||
      window.dilation != Dims{1, 1})
    return std::nullopt;
  const Dims& in = call.inputs[0].shape;
  const Dims& out = call.outputs[0].shape;
  const int64_t down = divideUp(out[2], 4);
  const int64_t across = divideUp(out[3], 4);
  const int64_t tiles = out[0] * down * across;
  const int64_t channels = call.inputs[1].shape[1];
  const int64_t pairs = in[1] * out[1];

  const auto inImage = [&](const Dims& shape, int64_t top, int64_t left) -> Square {
    const std::string y = fmt::format("(n / {} % {} * 4 + i + {})", shape[1] * across, down, top);
    const std::string x = fmt::format("(n / {} % {} * 4 + j + {})", shape[1], across, left);
    // These are unsigned, so a place before the start counts as past the end.
    return {fmt::format("((n / {} * {} + {}) * {} + {}) * {} + n % {}", shape[1] * across * down, shape[2], y,
                        shape[3], x, shape[1], shape[1]),
            fmt::format("{} < {} && {} < {}", y, shape[2], x, shape[3])};
  };
  const auto inPlanes = [](int64_t count) {
    return Square{fmt::format("(u64)(i * {} + j) * {} + n", side, count)};
  };
  const auto start = [&](int axis) { return back ? window.padBefore[axis] - 2 : -window.padBefore[axis]; };
  const Square taps{
      fmt::format("(n / {0} * 9 + {1}) * {0} + n % {0}", channels, back ? "8 - i * 3 - j" : "i * 3 + j")};

  const auto planes = [](int64_t rows, int64_t columns) {
    return Operand::dense({DType::f32, {side * side, rows, columns}});
  };
  Call product{&matmulOp, {}, {planes(tiles, in[1]), planes(in[1], out[1])}, {planes(tiles, out[1])}};
  if (!back) product.inputs[1].require({0, 2, 1});
  return Winograd{
      product,
      {transform(imageTransform(), tiles * in[1], inImage(in, start(0), start(1)), inPlanes(tiles * in[1])),
       transform(filterTransform(), pairs, taps, inPlanes(pairs)),
       transform(resultTransform(), tiles * out[1], inPlanes(tiles * out[1]), inImage(out, 0, 0))}};
}

}  // namespace trestle::cuda
