// The cpu engine's vector functions and conversions over the whole range, against the host's scalar ones.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <limits>

#include "conformance/case.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/math.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"
#include "tensor/create.h"
#include "tensor/evaluate.h"
#include "tensor/indexing.h"

namespace trestle::test {
namespace {

/// Special values, and sizes from the smallest subnormal to the largest number, closer together near 1.
template <class T>
std::vector<T> everySize() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values{
      0, 0.5, 1, 2, 3, 0x1p31, 0x1p63, Limits::max(), Limits::infinity(), Limits::quiet_NaN()};
  for (T x = Limits::denorm_min(); std::isfinite(x); x *= x > 1e-3 && x < 1e3 ? T{1.01} : T{1.7})
    values.push_back(x);
  for (const T x : std::vector(values)) values.push_back(-x);
  return values;
}

template <class T>
void checkFunctions() {
  using Limits = std::numeric_limits<T>;
  const SiteScope scope(Site{"test", "cpu"});
  const std::vector<T> values = everySize<T>();
  const std::vector<T> exponents{-2.5, -1, 0, 0.3, 3, 40, Limits::infinity(), Limits::quiet_NaN()};
  const Dims shape{std::ssize(exponents), std::ssize(values)};
  const Feed a{placeholder({dtypeOf<T>(), {shape[1]}}), Array({shape[1]}, values)};
  const Feed b{placeholder({dtypeOf<T>(), {shape[0], 1}}), Array({shape[0], 1}, exponents)};
  for (auto number = static_cast<int>(Prim::divide); number < static_cast<int>(Prim::quotient); ++number) {
    const Instr instr{static_cast<Prim>(number), dtypeOf<T>()};
    const Tensor y = mapAll({instr.type, shape}, {a.placeholder, b.placeholder}, [&](Scalars arguments) {
      arguments.resize(instr.arity());
      return ExprBuilder::current().apply(instr.prim, arguments);
    });
    const std::vector<T> results = evaluate({y}, {a, b})[0].template toVector<T>();
    for (size_t i = 0; i < results.size(); ++i) {
      const T x = values[i % values.size()];
      const T other = exponents[i / values.size()];
      const auto expected = static_cast<T>(evaluate(instr, instr.type, {x}, {other}).real);
      if (results[i] == expected || (std::isnan(results[i]) && std::isnan(expected))) continue;
      // A plan flushes subnormal results.
      const T allowed = (6 * Limits::epsilon() * std::abs(expected)) + Limits::min();
      if (std::isfinite(expected) && std::abs(results[i] - expected) <= allowed) continue;
      ADD_FAILURE() << info(instr.prim).name << " of " << x << " and " << other << " is " << results[i]
                    << ", not " << expected;
      break;
    }
  }
}

TEST(CpuMath, FunctionsOfF32HoldEverywhere) {
  for (const int64_t target : {HWY_AVX2, HWY_SCALAR | HWY_EMU128, 0LL}) {
    if (target != 0 && (hwy::SupportedTargets() & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    checkFunctions<float>();
    hwy::SetSupportedTargetsForTest(0);
  }
}
TEST(CpuMath, FunctionsOfF64HoldEverywhere) { checkFunctions<double>(); }

TEST(CpuMath, FloatsOfAnySizeBecomeIntegersAsOnTheHost) {
  const SiteScope scope(Site{"test", "cpu"});
  const std::vector<double> values = everySize<double>();
  for (const DType from : {DType::f32, DType::f64}) {
    const Array given = Array({std::ssize(values)}, values).to(from);
    const Feed x{placeholder(given.type()), given};
    for (const DType to : {DType::i64, DType::i32, DType::u32, DType::i8, DType::u8}) {
      EXPECT_EQ(evaluate({cast(x.placeholder, to)}, {x})[0].toVector<int64_t>(),
                given.to(to).toVector<int64_t>())
          << toString(from) << " to " << toString(to);
    }
  }
}

TEST(CpuMath, StoresToEverySecondElementLeaveTheOthers) {
  const Tensor x = zeros({2 * 37L});
  x[Slice{.start = 1, .step = 2}] = arange(1, 38);
  const std::vector<int> values = x.toVector<int>();
  for (int i = 0; i < std::ssize(values); ++i) EXPECT_EQ(values[i], i % 2 * (i + 1) / 2) << i;
}

TEST(CpuMath, ANanAnywhereIsTheExtreme) {
  for (int64_t place = 0; place < 200; ++place) {
    const Tensor x = reshape(arange(0, 200, 1, DType::f32), {5, 40});
    x[{place / 40, place % 40}] = NAN;
    for (const Tensor& y :
         Tensors{x.max(), x.min(), x.max(0)[place % 40], x.min(0)[place % 40], x.min(1)[place / 40]})
      ASSERT_TRUE(std::isnan(y.item())) << place;
  }
}

TEST(CpuMath, OpsOnMoreThanTheCachesHoldCountEveryElement) {
  constexpr int64_t rows = 2100;
  constexpr int64_t columns = 1001;
  const Tensor x = reshape(cast(arange(2 * rows * columns) < 3 * columns, DType::f32), {rows, 2 * columns});
  EXPECT_EQ(x.sum().item(), 3 * columns);
  EXPECT_EQ(x.sum(1)[1].item(), columns);
  const Tensor odd = x[{Slice{}, Slice{.start = 1, .step = 2}}];
  odd += x[{Slice{}, Slice{.step = 2}}] + 1;
  odd *= odd;
  EXPECT_EQ(odd.sum().item(), (rows * columns) + (8 * 1501L) + 3);
}

TEST(CpuMath, ProductsOfF64CrossEveryBlock) {
  const conformance::Case product{
      "product", {{{2, 7, 270}}, {{2, 290, 270}}}, [](const Tensors& x) -> Tensors {
        return {matmul(x[0], transpose(x[1]))};
      }};
  for (const int threads : {1, 3})
    EXPECT_EQ(conformance::check(product, conformance::Variant::f64, "cpu", threads).value_or(""), "");
}

}  // namespace
}  // namespace trestle::test
