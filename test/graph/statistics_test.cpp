#include "tensor/tensor.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

TRESTLE_ON_EVERY_ENGINE(Variance);

// The part that gives the centre is as far from the rest as it can be, and both are far from 0.
TEST_P(Variance, OfALargeTensorKeepsItsDigits) {
  if (engine() == "reference") GTEST_SKIP() << "it is too slow for this";
  const EngineScope scope(engine());
  constexpr int64_t count = 1 << 22;
  std::vector<float> values(count, 10000);
  std::fill_n(values.begin(), count / 32, 10001);
  const Tensor x = tensor(values).requireGrad();
  const Tensor variance = x.var({}, false, 0);
  EXPECT_NEAR(variance.item(), 31.0 / 1024, 1e-5);
  variance.backward();
  const std::vector<double> gradient = x.grad().toVector<double>();
  EXPECT_NEAR(gradient.front() * count, 2 * 31.0 / 32, 1e-5);
  EXPECT_NEAR(gradient.back() * count, -2.0 / 32, 1e-5);
}

TRESTLE_ON_EVERY_ENGINE(HugeColumns);

TEST_P(HugeColumns, AreEachReadOnce) {
  if (engine() == "reference" || isSampled(engine())) GTEST_SKIP() << "it is too slow for this";
  const EngineScope scope(engine());
  constexpr int64_t rows = 60001;
  constexpr int64_t columns = 1204;
  // Column c has a 1 in every row, and a 3 in row 49 c.
  const Tensor x =
      mapAs({DType::f32, {rows, columns}}, [] { return 1 + 2 * equal(indexAlong(-2), 49 * indexAlong(-1)); });
  EXPECT_EQ(x.sum(0).toVector(), std::vector<float>(columns, rows + 2));
  EXPECT_EQ(argmax(x, 0).toVector<int>(), arange(0, 49 * columns, 49).toVector<int>());
}

}  // namespace
}  // namespace trestle::test
