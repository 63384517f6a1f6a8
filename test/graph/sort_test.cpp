// Sorting and its relatives on every engine, against std::stable_sort.
#include "graph/ops/sort.h"

#include <numeric>
#include <random>

#include "graph/ops/reduce.h"
#include "tensor/create.h"
#include "tensor/evaluate.h"
#include "tensor/indexing.h"
#include "test/support/engines.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

TRESTLE_ON_EVERY_ENGINE(Sort);

/// Many ties, and in floats now and then a NaN, an infinity or -0.
Array drawn(const TensorType& type) {
  std::mt19937 random(type.shape.count());
  const std::array specials{std::nan(""), -std::nan(""), HUGE_VAL, -HUGE_VAL, -0.0, 0.0};
  std::vector<double> values(type.shape.count());
  for (double& value : values) {
    value = std::normal_distribution<double>(0, isFloat(type.dtype) ? 9 : 3e5)(random);
    if (random() % 4 == 0) value = std::round(value);
    if (isFloat(type.dtype) && random() % 500 == 0) value = specials[random() % specials.size()];
  }
  return Array(type.shape, values).to(type.dtype);
}

bool isBelow(double a, double b) { return std::isnan(b) ? !std::isnan(a) : a < b; }
bool isSame(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

struct Problem {
  TensorType type;
  int axis;
  int64_t k;
  bool largest;
};

void check(const Problem& problem) {
  const auto& [type, axis, k, largest] = problem;
  SCOPED_TRACE(fmt::format("the first {} of {} along {}", k, toString(type), axis));
  const Tensor x = placeholder(type);
  const Array given = drawn(type);
  const Sorted sorted = topK(x, k, axis, largest);
  const std::vector<Array> results =
      evaluate({sorted.values, sorted.indices, (largest ? argmax : argmin)(x, axis)}, {{x, given}});
  const std::vector<double> input = given.toVector<double>();
  const std::vector<double> values = results[0].toVector<double>();
  const std::vector<int64_t> indices = results[1].toVector<int64_t>();
  const std::vector<int64_t> extremes = results[2].toVector<int64_t>();

  const int64_t length = type.shape[axis];
  const int64_t inner = denseStrides(type.shape)[axis];
  std::vector<int64_t> order(length);
  for (int64_t row = 0; row < std::ssize(extremes); ++row) {
    const double* first = input.data() + (row / inner * length * inner) + (row % inner);
    std::iota(order.begin(), order.end(), 0);
    const auto nan = std::ranges::find_if(order, [&](int64_t i) { return std::isnan(first[i * inner]); });
    const int64_t firstNan = nan == order.end() ? -1 : *nan;
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
      return isBelow(first[(problem.largest ? b : a) * inner], first[(problem.largest ? a : b) * inner]);
    });
    ASSERT_EQ(extremes[row], firstNan >= 0 ? firstNan : order[0]) << "row " << row;
    for (int64_t i = 0; i < k; ++i) {
      const int64_t at = (((row / inner * k) + i) * inner) + (row % inner);
      ASSERT_EQ(indices[at], order[i]) << "row " << row << ", place " << i;
      ASSERT_TRUE(isSame(values[at], first[order[i] * inner])) << "row " << row << ", place " << i;
    }
  }
}

TEST_P(Sort, ShortRowsMatchTheStandardLibrary) {
  const SiteScope scope(Site{"sort", engine()});
  check({{DType::f32, {9, 130}}, 1, 130, false});
  if (isSampled(engine())) return;
  check({{DType::f32, {2, 33, 5}}, 1, 4, true});
  check({{DType::bf16, {300, 2}}, 1, 2, true});
  check({{DType::f16, {700}}, 0, 700, true});
  check({{DType::i64, {17, 3}}, 0, 17, false});
  check({{DType::u8, {600}}, 0, 1, false});
}

TEST_P(Sort, LongRowsMatchTheStandardLibrary) {
  if (engine() != "cpu" && !engine().starts_with("cuda"))
    GTEST_SKIP() << "the definition is too slow for these";
  const SiteScope scope(Site{"sort", engine()});
  for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::i32, DType::i8}) {
    check({{dtype, {2, 20001}}, 1, 20001, dtype != DType::f32});
    check({{dtype, {50000}}, 0, 100, dtype == DType::f32});
  }
  if (engine() != "cpu") check({{DType::f32, {3000000}}, 0, 3000000, false});
  check({{DType::f32, {300000}}, 0, 3000, true});
  check({{DType::f32, {9000, 3}}, 0, 1000, false});
  check({{DType::f32, {5, 4096}}, 1, 4096, true});
  check({{DType::i64, {3, 2048}}, 1, 2048, true});
  check({{DType::u32, {5000}}, 0, 5000, true});
}

TEST_P(Sort, NothingToSortGivesNothing) {
  const SiteScope scope(Site{"sort", engine()});
  const Tensor x = placeholder({DType::f32, {0, 3}});
  const Tensor y = placeholder({DType::f32, {2, 3}});
  const std::vector<Array> results = evaluate({sort(x).values, argsort(x, 0), argmax(x), topK(y, 0).values},
                                              {{x, drawn(x.type())}, {y, drawn(y.type())}});
  EXPECT_EQ(results[0].shape(), (Dims{0, 3}));
  EXPECT_EQ(results[1].shape(), (Dims{0, 3}));
  EXPECT_EQ(results[2].shape(), (Dims{0, 1}));
  EXPECT_EQ(results[3].shape(), (Dims{2, 0}));
}

TEST_P(Sort, TakesEncodedTypes) {
  if (isSampled(engine())) GTEST_SKIP() << "kernels compile slowly here";
  const EngineScope scope(engine());
  const Tensor x = tensor({1.5F, -2.0F, 0.0F, 1.0F, -2.0F});
  const Sorted floats = sort(cast(x, DType::f8e4m3));
  EXPECT_EQ(floats.values.dtype(), DType::f8e4m3);
  EXPECT_EQ(floats.values.toVector(), (std::vector<float>{-2, -2, 0, 1, 1.5}));
  EXPECT_EQ(argsort(cast(x, DType::i2)).toVector<int>(), (std::vector{1, 4, 2, 0, 3}));
  EXPECT_EQ(argmin(cast(x, DType::boolean)).item<int>(), 2);
}

TEST_P(Sort, NonzeroListsWhatIsSet) {
  const EngineScope scope(engine());
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  for (const auto& [length, percent] : {std::pair{0, 50}, {70, 0}, {513, 100}, {3000001, 30}}) {
    std::vector<bool> flags(length);
    std::vector<int64_t> expected;
    for (int i = 0; i < length; ++i) {
      flags[i] = std::cmp_less(random() % 100, percent);
      if (flags[i]) expected.push_back(i);
    }
    EXPECT_TRUE(nonzero(tensor(flags, {length})).toVector<int64_t>() == expected) << length;
  }
}

TEST(SortErrors, NameTheOpAndTheValues) {
  const Tensor x = placeholder({DType::f32, {0, 3}});
  EXPECT_TRUE(refuses([&] { sort(x, 2); }, {"sort", "f32[0, 3]", "no axis 2"}));
  EXPECT_TRUE(refuses([&] { argsort(x, -3); }, {"argsort", "no axis -3"}));
  EXPECT_TRUE(refuses([&] { topK(x, 4); }, {"topK", "k is 4", "0 to 3"}));
  EXPECT_TRUE(refuses([&] { topK(x, -1); }, {"topK", "k is -1"}));
  EXPECT_TRUE(refuses([&] { argmin(x, 0); }, {"argmin", "axis 0", "empty"}));
}

}  // namespace
}  // namespace trestle::test
