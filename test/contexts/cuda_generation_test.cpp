// The kernels of a step of generation, at sizes that take them round their rings and across blocks.
#include "conformance/case.h"
#include "engine/planner/bundles.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/norm.h"
#include "graph/ops/quantized.h"
#include "graph/ops/shape.h"
#include "test/contexts/cuda_plans.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

using conformance::Case;
using conformance::Input;
using enum Quantization;

Input floats(const Dims& shape, DType dtype) { return {shape, -1, 1, 0x1p-6, dtype}; }

/// Any two of these bytes make a small, finite f16.
Input rows(int64_t count, int64_t columns, Quantization format, DType dtype) {
  if (format == none) return floats({count, columns}, dtype);
  return {{count, columns / info(format).elements * info(format).bytes}, 0, 0x27, 1, DType::u8};
}

struct Product {
  int64_t m;
  int64_t k;
  int64_t n;
  DType dtype;
  Quantization first = none;
  Quantization second = none;
  DType stored = DType::bf16;

  std::string name() const {
    return fmt::format("{}x{}x{}_{}_{}_{}", m, k, n, toString(dtype), info(first).name, info(second).name);
  }
  std::vector<Input> inputs(int64_t other) const {
    return {floats({m, k}, dtype), rows(n, k, first, stored), rows(other, k, second, stored)};
  }
};

/// Two matrices side by side, and a residual.
Case joined(const Product& p) {
  std::vector<Input> inputs = p.inputs(21);
  inputs.push_back(floats({p.m, p.n + 21}, p.dtype));
  return {"joined_" + p.name(), inputs, [=](const Tensors& x) -> Tensors {
            return {storedProduct(x[0], {{x[1], p.first}, {x[2], p.second}}) + x[3] * 8};
          }};
}

/// A sum that others read too, its norm, and a gated pair of products.
Case gated(const Product& p, bool centres = false) {
  std::vector<Input> inputs = p.inputs(p.n);
  inputs.push_back(floats({p.k}, DType::f32));
  return {"gated_" + p.name(), inputs, [=](const Tensors& x) -> Tensors {
            const Tensor sum = x[0] + 0.25;
            const Tensor y = centres ? layerNorm(sum, x[3], x[3], {1}, 0.01) : rmsNorm(sum, x[3], 0.01);
            const Tensor gate =
                map([](Scalar s) { return sigmoid(s * 0.05); }, storedProduct(y, {{x[1], p.first}}));
            return {gate * storedProduct(y, {{x[2], p.second}}), sum};
          }};
}

/// `query` is [B, heads, Q, D]. The keys are turned on their way in, and others read them too.
Case attending(const Dims& query, int64_t groups, int64_t pages, int64_t window, DType dtype = DType::bf16) {
  const int64_t heads = query[1];
  const Dims cache{40, groups, 16, query[3]};
  const auto longest = static_cast<double>(pages * 16);
  return {fmt::format("attending_{}_{}_{}_{}", toColonString(query), groups, pages, window),
          {floats({query[0], query[2], heads + (2 * groups), query[3]}, dtype),
           floats(cache, dtype),
           floats(cache, dtype),
           {{query[0], pages}, -1, 39, 1, DType::i64},
           {{query[0]}, query[0] == 1 ? longest - 40 : 0, longest, 1, DType::i64}},
          [=](const Tensors& x) -> Tensors {
            Tensors parts = split(x[0], {heads, groups, groups}, 2);
            for (const int i : {0, 1}) parts[i] = rotate(parts[i], 1, Pairing::halves, 100);
            for (Tensor& part : parts) part = transpose(part, 1, 2);
            return {
                cachedAttention(parts[0], parts[1], parts[2], {x[1], x[2], x[3], x[4]}, {1, true, window}),
                parts[1]};
          }};
}

const std::vector<Case>& generationCases() {
  using enum DType;
  static const std::vector<Case> all{
      joined({1, 576, 570, bf16}),
      joined({1, 4096, 50, bf16, q8_0, q4_0}),
      joined({3, 96, 17011, f16, q5_0, none, f16}),
      joined({33, 2080, 100, bf16, none, q4_1, f32}),
      joined({64, 1024, 40, bf16, q6_k, q4_k}),
      joined({20, 64, 9000, bf16}),
      joined({1, 3072, 40, f32, q4_k, none}),
      joined({32, 1056, 33, f32, none, q8_0, f32}),
      gated({1, 576, 1536, bf16}),
      gated({4, 2048, 70, bf16, q4_0, q6_k}),
      gated({2, 160, 4400, f16, q8_0, q8_0}, true),
      gated({16, 608, 50, bf16}),
      gated({3, 1056, 24, f32, q5_0, none}, true),
      attending({1, 9, 1, 64}, 3, 150, 0),
      attending({7, 4, 1, 128}, 1, 70, 0),
      attending({5, 2, 3, 32}, 2, 90, 700, f16),
      attending({1, 4, 1, 64}, 2, 600, 0),
      attending({1, 16, 1, 128}, 1, 80, 0),
      attending({3, 6, 37, 96}, 2, 12, 0),
      attending({2, 3, 20, 64}, 3, 3, 5),
  };
  return all;
}

class CudaGeneration : public ::testing::TestWithParam<Case> {};
INSTANTIATE_TEST_SUITE_P(Steps, CudaGeneration, ::testing::ValuesIn(generationCases()),
                         [](const auto& info) { return testName(info.param.name); });

TEST_P(CudaGeneration, MatchesTheReference) {
  if (const std::string reason = whyUnavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  EXPECT_EQ(conformance::check(GetParam(), conformance::Variant::steady, "cuda").value_or(""), "");
}

TEST(CudaCompile, TheCallsOfAStepOfGenerationAreBundled) {
  Programs programs;
  for (const Case& which : generationCases()) {
    const Program program =
        conformance::Instance(which, conformance::Variant::steady, planningEngine()).program;
    collect(program, false, programs);
    const std::vector<Task> tasks = makeSchedules(program).step.tasks;
    const auto parts =
        std::ranges::max(tasks, {}, [](const Task& task) { return task.call.parts.size(); }).call.parts;
    if (which.name.starts_with("gated_1x") || which.name.starts_with("attending_1:")) {
      EXPECT_EQ(parts.size(), 3) << which.name;
    }
  }
  EXPECT_EQ(programs["thin_product"].size(), 13);
  EXPECT_EQ(programs["paged_attention"].size(), 7);
  expectToCompile({{"products", programs["thin_product"]}, {"attention", programs["paged_attention"]}}, 13);
}

TEST(CudaCompile, AStepOfGenerationHasAPathOnOtherCards) {
  for (const Card& card : otherCards) {
    SCOPED_TRACE(card.name);
    std::vector<Program> programs;
    for (const Case& which : generationCases())
      programs.push_back(
          conformance::Instance(which, conformance::Variant::steady, planningEngine(card)).program);
    EXPECT_TRUE(expectToFit(programs, card)
                    .contains(card.architecture >= 80 ? "paged_attention" : "cached_attention"));
  }
}

}  // namespace
}  // namespace trestle::test
