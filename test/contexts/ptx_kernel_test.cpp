// Each kernel of the ptx engine on a GPU, at the sizes where its paths change.
#include <bit>
#include <cmath>
#include <random>
#include <thread>

#include "conformance/case.h"
#include "engine/plan.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "layers/activation.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

using conformance::Case;
using conformance::Input;
using conformance::Variant;
using Build = std::function<Tensors(const Tensors&)>;

class PtxKernel : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = whyUnavailable("ptx"); !reason.empty()) GTEST_SKIP() << reason;
  }
};

/// The op is one launch of `kernel`, and it and its gradients match the reference engine.
void expectKernel(const std::string& kernel, const std::vector<Input>& inputs, const Build& build) {
  const Case which{kernel, inputs, build};
  SCOPED_TRACE(kernel + " on " + toString(inputs[0].shape));
  conformance::Instance instance(which, Variant::f32, "ptx");
  instance.program.outputs.resize(instance.forwardOutputs);
  Runtime runtime;
  Plan plan(runtime, instance.program);
  for (size_t i = 0; i < instance.values.size(); ++i) plan.feed(i, instance.values[i].bytes());
  std::vector<std::string> launched;
  for (const Plan::Timing& timing : plan.profile()) launched.push_back(timing.kernel);
  EXPECT_EQ(join(launched), kernel);
  for (const Variant variant : {Variant::f32, Variant::strided, Variant::bf16})
    EXPECT_EQ(conformance::check(which, variant, "ptx").value_or(""), "") << toString(variant);
}

std::vector<float> onPtx(const Build& build, const std::vector<Array>& values,
                         const RunOptions& options = {}) {
  const SiteScope scope(Site{"test", "ptx"});
  Tensors inputs;
  std::vector<Feed> feeds;
  for (const Array& array : values) feeds.push_back({inputs.emplace_back(placeholder(array.type())), array});
  return evaluate(build(inputs), feeds, options)[0].toVector();
}

/// Special values, then in turn any bits at all and ordinary sizes.
std::vector<float> awkwardFloats() {
  std::vector<float> values;
  for (const float size :
       {0.0F, 1e-42F, 1e-20F, 0.5F, 1.0F, 2.0F, 3.0F, 88.7F, 103.0F, 3e38F, HUGE_VALF, std::nanf("")})
    values.insert(values.end(), {size, -size});
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  while (values.size() < 40000) {
    values.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
    values.push_back(std::uniform_real_distribution<float>(-4, 4)(random));
  }
  return values;
}

/// Within a millionth of the value itself, unless that is subnormal.
bool isClose(float got, double exact) {
  if (std::isnan(exact)) return std::isnan(got);
  return got == static_cast<float>(exact) ||
         (std::isfinite(exact) && std::abs(got - exact) <= 1e-6 * std::abs(exact) + 1e-38);
}

TEST_F(PtxKernel, FunctionsMatchTheCLibraryOverTheWholeRange) {
  struct Function {
    const char* name;
    Scalar (*ours)(Scalar);
    double (*exact)(double);
  };
  const std::vector<float> x = awkwardFloats();
  for (const Function& function : std::initializer_list<Function>{
           {"exp", exp, std::exp},
           {"expm1", expm1, std::expm1},
           {"log", log, std::log},
           {"log1p", log1p, std::log1p},
           {"tanh", tanh, std::tanh},
           {"erf", erf, std::erf},
           {"sin", sin, std::sin},
           {"cos", cos, std::cos},
           {"sqrt", sqrt, std::sqrt},
           {"sigmoid", sigmoid, [](double v) { return 1 / (1 + std::exp(-v)); }}}) {
    const std::vector<float> y =
        onPtx([&](const Tensors& in) -> Tensors { return {map(function.ours, in[0])}; },
              {Array({std::ssize(x)}, x)});
    size_t i = 0;
    while (i < x.size() && isClose(y[i], function.exact(x[i]))) ++i;
    EXPECT_EQ(i, x.size()) << fmt::format("{}({}) is not {}", function.name, x[i], y[i]);
  }
}

TEST_F(PtxKernel, PowMatchesTheCLibrary) {
  std::vector<float> x = awkwardFloats();
  x.resize(200);
  x.insert(x.end(), {0.999F, 1.0001F, 50000, -7, 30, -1e-10F});
  const int64_t n = std::ssize(x);
  const std::vector<float> y = onPtx(
      [](const Tensors& in) -> Tensors {
        return {map([](Scalar a, Scalar b) { return pow(a, b); }, in[0], in[1])};
      },
      {Array({n, 1}, x), Array({n}, x)});
  for (int64_t i = 0; i < n * n; ++i)
    ASSERT_TRUE(isClose(y[i], std::pow(double{x[i / n]}, double{x[i % n]})))
        << x[i / n] << " ^ " << x[i % n] << " is not " << y[i];
}

TEST_F(PtxKernel, VectorOps) {
  for (const int64_t width : {1, 255, 256, 1028})
    expectKernel("map", {{{5, width}}, {{width}}},
                 [](const Tensors& x) -> Tensors { return {x[0] * 3 + x[1], x[0] * x[1]}; });
}

TEST_F(PtxKernel, ALongVectorWithATail) {
  expectKernel("map+map", {{{1050003}}}, [](const Tensors& x) -> Tensors { return {x[0] * 3}; });
}

TEST_F(PtxKernel, VectorsOfEveryDtype) {
  for (const DType dtype : {DType::f16, DType::i64, DType::i32, DType::u32, DType::i8, DType::u8}) {
    const double low = dtype == DType::u8 || dtype == DType::u32 ? 0 : -100;
    expectKernel("map", {{{2048}, low, 100, 1, dtype}},
                 [](const Tensors& x) -> Tensors { return {x[0] * x[0]}; });
    expectKernel("row_reduction", {{{3, 2048}, low, 100, 1, dtype}}, [](const Tensors& x) -> Tensors {
      return {sum(x[0], {1}), max(x[0], {1}), min(x[0], {1})};
    });
  }
}

TEST_F(PtxKernel, ActivationsAndTheirGradientsAreOneKernel) {
  for (const std::string name : {"relu", "sigmoid", "tanh", "gelu", "swish"}) {
    const Build forward = [&](const Tensors& x) -> Tensors { return {activate(name, x[0])}; };
    expectKernel("map", {{{9, 128}, -6, 6}}, forward);
    expectKernel("map", {{{9, 128}, -6, 6}, {{9, 128}}},
                 [&](const Tensors& x) { return gradients(forward(x), {x[1]}, {x[0]}); });
  }
}

TEST_F(PtxKernel, RowReduction) {
  const Build rows = [](const Tensors& x) -> Tensors { return {sum(x[0], {1}), max(x[0], {1})}; };
  for (const Dims& shape : {Dims{300, 2}, {67, 33}, {9, 1024}, {3, 4099}})
    expectKernel("row_reduction", {{shape}}, rows);
  expectKernel("row_reduction+row_reduction", {{{1, 100000}}}, rows);
  expectKernel("row_reduction+column_reduction", {{{3, 40001}}}, rows);
}

TEST_F(PtxKernel, ColumnReduction) {
  const Build columns = [](const Tensors& x) -> Tensors { return {sum(x[0], {0}), min(x[0], {0})}; };
  for (const Dims& shape : {Dims{2, 300}, {200, 3}, {100, 132}})
    expectKernel("column_reduction", {{shape}}, columns);
  for (const Dims& shape : {Dims{1001, 132}, {3000, 7}})
    expectKernel("column_reduction+column_reduction", {{shape}}, columns);
}

TEST_F(PtxKernel, SquaredErrorAndItsGradientAreOneKernel) {
  expectKernel("row_reduction", {{{33, 100}}, {{33, 100}}}, [](const Tensors& x) -> Tensors {
    const Tensor loss = mean((x[0] - x[1]) * (x[0] - x[1]), {1});
    return {loss, gradients({loss}, {full(loss.type(), 1)}, {x[0]})[0]};
  });
}

TEST_F(PtxKernel, CrossEntropy) {
  const Build loss = [](const Tensors& x) -> Tensors { return {crossEntropy(x[0], x[1])}; };
  for (const Dims& shape : {Dims{3, 1}, {129, 10}, {5, 1000}, {2, 5001}})
    expectKernel("cross_entropy", {{shape, -9, 9}, {shape, 0, 2.0 / shape[1]}}, loss);
  EXPECT_EQ(onPtx(loss, {Array({2, 3}, std::vector<float>{1000, 0, -1000, -HUGE_VALF, 5, -HUGE_VALF}),
                         Array({2, 3}, std::vector<float>{0, 0, 1, 0, 1, 0})}),
            (std::vector<float>{2000, 0}));
}

Tensors product(const Tensors& x) { return {matmul(x[0], x[1])}; }

TEST_F(PtxKernel, SimpleMatmul) {
  expectKernel("simple_matmul", {{{3, 1, 9, 31}}, {{2, 31, 17}}}, product);
  expectKernel("simple_matmul+column_reduction", {{{3, 1001}}, {{1001, 5}}}, product);
}

// The gradients are the products with A and with B transposed.
TEST_F(PtxKernel, TiledMatmul) {
  expectKernel("tiled_matmul", {{{128, 8}}, {{8, 128}}}, product);
  expectKernel("tiled_matmul", {{{132, 100}}, {{100, 260}}}, product);
  expectKernel("tiled_matmul", {{{2, 129, 67}}, {{67, 127}}}, product);
  expectKernel("tiled_matmul+column_reduction", {{{64, 516}}, {{516, 68}}}, product);
}

TEST_F(PtxKernel, Gather) {
  for (const int64_t width : {1, 33, 64})
    expectKernel("gather", {{{3, 50, width}}, {{70}, -3, 55, 1, DType::i64}},
                 [](const Tensors& x) -> Tensors { return {gather(x[0], x[1], 1)}; });
}

TEST_F(PtxKernel, ScatterAdd) {
  const Build scatter = [](const Tensors& x) -> Tensors { return {scatterAdd(x[0], x[1], 0, 2)}; };
  expectKernel("map+scatter_add", {{{500, 33}}, {{500}, -1, 3, 1, DType::i64}}, scatter);

  // If it must be deterministic, it adds in the order of the index.
  std::vector<float> x(5000);
  float total = 0;
  for (size_t i = 0; i < x.size(); ++i) total += x[i] = std::sin(static_cast<float>(i));
  EXPECT_EQ(onPtx(scatter, {Array({5000}, x), Array(DType::i64, {5000})}, {.deterministic = true}),
            (std::vector<float>{total, 0}));
}

TEST_F(PtxKernel, RunsInSeveralThreadsAtOnce) {
  const Case which{"product", {{{70, 90}}, {{90, 80}}}, product};
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads)
    thread =
        std::jthread([&] { EXPECT_EQ(conformance::check(which, Variant::f32, "ptx").value_or(""), ""); });
}

}  // namespace
}  // namespace trestle::test
