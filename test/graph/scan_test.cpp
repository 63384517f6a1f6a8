// cumsum on every engine, against a plain loop.
#include <random>

#include "tensor/tensor.h"
#include "test/support/engines.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

TRESTLE_ON_EVERY_ENGINE(Cumsum);

TEST_P(Cumsum, MatchesALoopAlongEachAxisInBothDirections) {
  const EngineScope scope(engine());
  const Dims shape{3, 18, 5};
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  std::vector<float> values(shape.count());
  for (float& value : values) value = static_cast<float>(random() % 100);
  for (const int axis : {-3, 1, 2}) {
    const bool reverse = axis == 1;
    const int64_t stride = denseStrides(shape)[axis];
    std::vector<float> expected = values;
    for (int64_t i = 0; i < shape.count(); ++i) {
      if (i / stride % shape[axis] == 0) continue;
      const int64_t at = reverse ? shape.count() - 1 - i : i;
      expected[at] += expected[reverse ? at + stride : at - stride];
    }
    EXPECT_EQ(cumsum(tensor(values, shape), axis, reverse).toVector(), expected) << axis;
  }
}

TEST_P(Cumsum, CarriesAlongOneLongLine) {
  if (engine() != "cpu" && engine() != "cuda") GTEST_SKIP() << "the definition treats all lengths alike";
  const EngineScope scope(engine());
  constexpr int64_t gap = 8000;
  std::vector<float> values(200 * gap);
  for (size_t i = 0; i < values.size(); i += gap) values[i] = 1;
  const Tensor x = tensor(values);
  for (const DType dtype : {DType::f32, DType::f64, DType::f16, DType::bf16, DType::i64}) {
    const std::vector<float> forward = cumsum(cast(x, dtype), 0).toVector();
    const std::vector<float> backward = cumsum(cast(x, dtype), 0, true).toVector();
    for (int64_t i = 0; i < x.count(); i += 997) {
      ASSERT_EQ(forward[i], (i / gap) + 1) << toString(dtype);
      ASSERT_EQ(backward[i], (x.count() - i) / gap) << toString(dtype);
    }
  }
}

TEST_P(Cumsum, WidensIntegersAndSumsNarrowFloatsInF32) {
  const EngineScope scope(engine());
  const Tensor bytes = cumsum(tensor<uint8_t>({200, 200, 200}), 0);
  EXPECT_EQ(bytes.dtype(), DType::i64);
  EXPECT_EQ(bytes.toVector<int64_t>(), (std::vector<int64_t>{200, 400, 600}));
  EXPECT_EQ(cumsum(tensor<bool>({true, false, true}), 0).toVector<int64_t>(),
            (std::vector<int64_t>{1, 1, 2}));
  // In bf16, 256 + 1 is 256.
  const Tensor narrow = cumsum(ones({512}, DType::bf16), 0);
  EXPECT_EQ(narrow.dtype(), DType::bf16);
  EXPECT_EQ(narrow.toVector().back(), 512);
}

TEST_P(Cumsum, TakesEmptyAndSingleElementsButNoMissingAxis) {
  const EngineScope scope(engine());
  EXPECT_EQ(cumsum(zeros({4, 0}), 1).shape(), (Dims{4, 0}));
  const Tensor one = tensor({2.F});
  const Tensor sum = cumsum(one, 0);
  one.assign(0);
  EXPECT_EQ(sum.item(), 2);
  EXPECT_TRUE(refuses([&] { cumsum(one, 1); }, {"cumsum", "no axis 1"}));
}

}  // namespace
}  // namespace trestle::test
