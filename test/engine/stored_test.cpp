#include "engine/stored.h"

#include <gmock/gmock.h>

#include "engine/plan.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;

/// With `skip` bytes before it, as in a file whose header is not padded.
StoredRows rowsOf(const Array& array, Quantization quantization = Quantization::none, size_t skip = 0) {
  const auto memory = std::make_shared<std::vector<std::byte>>(skip);
  memory->insert(memory->end(), array.bytes().begin(), array.bytes().end());
  return {array.type(), quantization, {memory, memory->data() + skip}};
}

/// Row r holds (r + 1) * (0, 1, ... 31) / 2.
StoredRows rampsInQ8(int64_t rows) {
  std::vector<uint8_t> bytes;
  for (int64_t row = 0; row < rows; ++row) {
    const uint16_t scale = Float16(0.5F * static_cast<float>(row + 1)).bits;
    bytes.insert(bytes.end(), {static_cast<uint8_t>(scale), static_cast<uint8_t>(scale >> 8U)});
    for (uint8_t code = 0; code < 32; ++code) bytes.push_back(code);
  }
  return rowsOf(Array({rows, 34}, bytes), Quantization::q8_0);
}

std::shared_ptr<Variable> weightOf(const Dims& shape, std::vector<StoredRows> pieces, bool transposed) {
  auto weight = std::make_shared<Variable>("weight", TensorType{DType::f32, shape});
  store(*weight, std::move(pieces), transposed);
  return weight;
}

std::vector<float> outputOf(Plan& plan, const Dims& shape) {
  plan.run();
  return fetch(plan, 0, {DType::f32, shape}).toVector();
}

TRESTLE_ON_EVERY_ENGINE(Stored);

TEST_P(Stored, PiecesOfSeveralFormatsMakeOneWeight) {
  const SiteScope scope(Site{"test", engine()});
  Runtime runtime;
  const Array threes = Array({1, 32}, std::vector<float>(32, 3)).to(DType::bf16);
  const auto weight = weightOf({1, 32, 3}, {rampsInQ8(2), rowsOf(threes, Quantization::none, 1)}, true);
  Plan plan(runtime, {.outputs = {matmul(full({DType::f32, {1, 1, 32}}, 127), weight->tensor())}});
  EXPECT_THAT(outputOf(plan, {1, 1, 3}), ElementsAre(127 * 248, 127 * 496, 127 * 96));
  Plan back(
      runtime,
      {.outputs = {slice(matmul(full({DType::f32, {1, 1, 3}}, 1), transpose(weight->tensor())), 2, 1, 3)}});
  EXPECT_THAT(outputOf(back, {1, 1, 2}), ElementsAre(4.5, 6));
  EXPECT_EQ(read(runtime, *weight).values<float>()[4], 1);
  EXPECT_TRUE(weight->stored());
}

TEST_P(Stored, ALookUpReadsOnlyItsRows) {
  const SiteScope scope(Site{"test", engine()});
  Runtime runtime;
  const auto table = weightOf({1, 1000, 32}, {rampsInQ8(1000)}, false);
  const Tensor ids = mapAs({DType::i64, {3}}, [] { return indexAlong(-1) * 999; });
  Plan plan(runtime, {.outputs = {slice(gather(table->tensor(), ids, 1), 2, 2, 3)}});
  EXPECT_THAT(outputOf(plan, {1, 3, 1}), ElementsAre(1, 1000, 0));
  EXPECT_LT(plan.memoryBytes(), table->type.bytes() / 3);
}

TEST(StoredWeights, FloatsThatLieAsTheWeightDoesAreCastOnceAndNotInEachStep) {
  const auto weight = weightOf({64, 48}, {rowsOf(Array(DType::f16, {64, 48}))}, false);
  const Tensor x = placeholder({DType::f32, {2, 64}});
  const Schedules schedules = makeSchedules({{x}, {matmul(x, weight->tensor())}});
  EXPECT_EQ(schedules.step.tasks.size(), 1);
  EXPECT_EQ(schedules.prologue.tasks.size(), 1);
}

TEST_P(Stored, AChangeOutdatesThePlansThatReadThePieces) {
  const SiteScope scope(Site{"test", engine()});
  Runtime runtime;
  const auto weight = weightOf({1, 2}, {rowsOf(Array({1, 2}, std::vector<float>{1, 2}))}, false);
  const Program reading{.outputs = {weight->tensor() + 1}};
  Plan before(runtime, reading);
  EXPECT_THAT(outputOf(before, {1, 2}), ElementsAre(2, 3));
  Plan(runtime, {.updates = {{weight, weight->tensor() * 10}}}).run();
  EXPECT_TRUE(before.isOutdated());
  EXPECT_THROW(before.run(), Error);
  Plan after(runtime, reading);
  EXPECT_THAT(outputOf(after, {1, 2}), ElementsAre(11, 21));
}

TEST(StoredWeights, MustFit) {
  EXPECT_THROW(weightOf({32, 3}, {rampsInQ8(2)}, true), InputError);
  EXPECT_THROW(weightOf({1, 32}, {rowsOf(Array(DType::u8, {1, 33}), Quantization::q8_0)}, false), InputError);
}

}  // namespace
}  // namespace trestle::test
