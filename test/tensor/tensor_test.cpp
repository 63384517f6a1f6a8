// What the random programs in programs_test.py cannot see: sharing, memory, printing and refusals.
#include <numbers>
#include <thread>

#include "formats/npy.h"
#include "tensor/evaluate.h"
#include "test/support/files.h"
#include "test/tensor/support.h"

namespace trestle::test {
namespace {

TRESTLE_EAGERLY(Values);

TEST_P(Values, AreMadeWithTheirTypes) {
  EXPECT_EQ(zeros({2, 0, 3}).type(), (TensorType{DType::f32, {2, 0, 3}}));
  EXPECT_EQ(full({2}, true).toVector<bool>(), (std::vector{true, true}));
  EXPECT_EQ(full({1}, INT64_MAX - 1).item<int64_t>(), INT64_MAX - 1);
  EXPECT_EQ((full({1}, 0) + (INT64_MAX - 1)).item<int64_t>(), INT64_MAX - 1);
  EXPECT_EQ(arange(5, -1, -2).toVector<int64_t>(), (std::vector<int64_t>{5, 3, 1}));
  EXPECT_TRUE(holds(arange(0, 1, 0.25), {0, 0.25, 0.5, 0.75}));
  EXPECT_EQ(arange(3, 1).count(), 0);
  EXPECT_EQ(onesLike(tensor<uint8_t>({7, 8})).type(), (TensorType{DType::u8, {2}}));
  EXPECT_EQ(tensor(std::vector{true, false, true}).sum().item<int64_t>(), 2);
  EXPECT_EQ(tensor({1.F, 2.F, 3.F, 4.F}, {-1, 2}).shape(), (Dims{2, 2}));
  EXPECT_EQ(zeros({1}).engine(), engine());
}

TEST_P(Values, ViewsShareTheirMemory) {
  const Tensor x = counting({3, 4});
  const Tensor corner = transpose(x)[{Slice{.step = -1}, Slice{1}}];
  corner[0] = tensor({-1.F, -2.F});
  x[{0, Slice{.step = 2}}] += 10;
  reshape(x, {12})[5] = 0.5;
  EXPECT_TRUE(holds(x, {10, 1, 12, 3, 4, 0.5, 6, -1, 8, 9, 10, -2}));
  EXPECT_TRUE(holds(corner, {-1, -2, 6, 10, 0.5, 9, 4, 8}));
}

TEST_P(Values, ResultsNeverShareMemoryWithOperands) {
  const Tensor x = ones({1, 2});
  for (const Tensor& y :
       {x + 0, x * 1, x.sum(0), sum(x, {0}), x.max(0), concat({x}), copy(x), floor(x), pow(x, 1)})
    y += 1;
  EXPECT_TRUE(holds(x, {1, 1}));
}

TEST_P(Values, AnOverlappingWriteReadsTheOldValues) {
  const Tensor x = counting({6});
  x[Slice{1}] = x[Slice{.stop = -1}];
  EXPECT_TRUE(holds(x, {0, 0, 1, 2, 3, 4}));
  x += x[Slice{.step = -1}];
  EXPECT_TRUE(holds(x, {4, 3, 3, 3, 3, 4}));
  const Tensor square = counting({2, 2});
  square.assign(transpose(square));
  EXPECT_TRUE(holds(square, {0, 2, 1, 3}));
}

TEST_P(Values, TensorsAsIndicesWriteBack) {
  const Tensor x = counting({5});
  x[x > 2.5] = -1;
  x[tensor({0, 1, 0})] = tensor({7.F, 8.F, 9.F});
  x[tensor({-3})] *= 10;
  EXPECT_TRUE(holds(x, {9, 8, 20, -1, -1}));
  auto picked = x[tensor({0})];
  picked += 1;
  picked = zeros({1});
  EXPECT_EQ(x[0].item(), 9);
}

TEST_P(Values, PackedTensorsHaveViewsToo) {
  const int64_t before = memoryStats(engine()).inUse;
  const Tensor bits = zeros({64, 128}, DType::u1);
  EXPECT_LE(memoryStats(engine()).inUse - before, 1024 + 256);
  const Tensor x = cast(counting({3, 3}), DType::u2);
  x[{Slice{}, 1}] = 3;
  EXPECT_TRUE(holds(x, {0, 3, 2, 3, 3, 1, 2, 3, 0}));
  EXPECT_TRUE(holds(transpose(x)[-1] * 100, {200, 100, 0}));
  EXPECT_TRUE(holds(concat({x[0], x[2]}), {0, 3, 2, 2, 3, 0}));
  EXPECT_EQ(x.sum().item(), 17);
  const Tensor eighths = cast(counting({2, 2}), DType::f8e4m3);
  EXPECT_EQ(matmul(eighths, eighths).dtype(), DType::f32);
  EXPECT_TRUE(holds(matmul(eighths, eighths), {2, 3, 6, 11}));
}

TEST_P(Values, MoveBetweenEnginesWithTheirGradients) {
  const EngineScope host("cpu");
  const Tensor x = counting({2, 3}).requireGrad();
  const Tensor y = square(transpose(x).on(engine()));
  EXPECT_EQ(y.engine(), engine());
  EXPECT_EQ(y[Slice{.stop = 0}].sum().engine(), engine());
  y.on("reference").sum().backward();
  EXPECT_TRUE(holds(x.grad(), {0, 2, 4, 6, 8, 10}));
  EXPECT_EQ(x.grad().engine(), "cpu");
}

TEST_P(Values, RandomNumbersAreTheSameOnEveryEngine) {
  const auto draw = [](const std::string& on) {
    const EngineScope scope(on);
    const Random random(7);
    return std::tuple{random.uniform({300}).toVector(), random.integers(-2, 3, {300}).toVector(),
                      random.permutation(50).toVector()};
  };
  EXPECT_EQ(draw(engine()), draw("reference"));
  const Random random(1);
  const Tensor normal = random.normal({40000});
  EXPECT_NEAR(normal.mean().item(), 0, 0.02);
  EXPECT_NEAR(normal.var().item(), 1, 0.03);
  EXPECT_NEAR(dot(normal, random.normal({40000})).item() / 40000, 0, 0.02);
  EXPECT_LT(random.uniform({40000}, DType::bf16).max().item(), 1);
  EXPECT_EQ(sort(random.permutation(50)).values.toVector(), arange(50).toVector());
}

TEST_P(Values, NormalNumbersAreTheQuantilesOfUniformOnes) {
  const std::vector<double> shares = Random(3).uniform({20000}).toVector<double>();
  const std::vector<double> normal = Random(3).normal({20000}).toVector<double>();
  for (size_t i = 0; i < shares.size(); ++i) {
    const double share = shares[i] + 0x1p-25;
    const double tail = std::erfc(std::abs(normal[i]) / std::numbers::sqrt2) / 2;
    ASSERT_NEAR(tail / std::min(share, 1 - share), 1, 2e-4) << normal[i];
    ASSERT_EQ(normal[i] > 0, share > 0.5);
  }
}

TEST_P(Values, ABadIndexThrowsBeforeAnythingIsRead) {
  const Tensor x = counting({2, 3});
  const Tensor many = concat({zeros({5000}, DType::i32), tensor({2})});
  EXPECT_TRUE(refuses([&] { x[many].sum().item(); }, {"is 2", "-2 to 1"}));
  EXPECT_TRUE(refuses([&] { x[{tensor({1}), tensor({1, -4})}].toVector(); }, {"is -4", "-3 to 2"}));
  const auto badThenGood = [&] {
    x[tensor<int64_t>({INT64_MIN})];
    x[tensor({0})];
    synchronize(engine());
  };
  EXPECT_TRUE(refuses(badThenGood, {"is -92233720368547758", "-2 to 1"}));
  EXPECT_TRUE(refuses([&] { x[tensor({0, 7})] = 1; }, {"is 7"}));
  EXPECT_TRUE(holds(x[tensor({-1, 0})], {3, 4, 5, 0, 1, 2}));

  // Another thread may find it first.
  const auto readLater = [&] {
    const Tensor wrong = x[tensor({9})];
    std::thread([&] { EXPECT_TRUE(refuses([&] { x.toVector(); }, {"is 9"})); }).join();
    wrong.toVector();
  };
  EXPECT_TRUE(refuses(readLater, {"is 9"}));
  EXPECT_EQ(x.sum().item(), 15);
}

TEST_P(Values, ThePoolCountsAndReusesMemory) {
  ones({1}).item();
  const int64_t before = memoryStats(engine()).inUse;
  resetPeakMemory(engine());
  constexpr int64_t bytes = 1 << 18;
  Tensor x = ones({bytes / 4});
  x = x + x;
  const int64_t reserved = memoryStats(engine()).reserved;
  for (int i = 0; i < 10; ++i) x = x + x;
  EXPECT_EQ(memoryStats(engine()).inUse - before, bytes);
  EXPECT_NEAR(static_cast<double>(memoryStats(engine()).peak - before), 2 * bytes, bytes / 4.0);
  EXPECT_EQ(memoryStats(engine()).reserved, reserved);
  x = {};
  releaseUnusedMemory(engine());
  EXPECT_EQ(memoryStats(engine()).reserved, before);
}

TEST_P(Values, PassBetweenThreads) {
  const Tensor shared = counting({64});
  Tensors sums(3);
  std::vector<std::jthread> threads;
  for (Tensor& sum : sums) {
    threads.emplace_back([&] {
      sum = zerosLike(shared);
      for (int i = 0; i < 200; ++i) sum = sum + shared * 2;
    });
  }
  threads.clear();
  for (const Tensor& sum : sums) EXPECT_EQ(sum.sum().item(), 400 * 2016);
}

TEST(Values, WrapUsersMemory) {
  auto memory = std::make_shared<std::vector<double>>(std::vector<double>{0, 1, 2, 3, 4, 5, 6});
  const std::weak_ptr watcher = memory;
  Tensor columns = wrap(memory->data() + 1, {2, 3}, Dims{1, 2}, memory)[1];
  columns *= -1;
  EXPECT_EQ(*memory, (std::vector<double>{0, 1, -2, 3, -4, 5, -6}));
  memory.reset();
  EXPECT_TRUE(holds(columns, {-2, -4, -6}));
  columns = {};
  EXPECT_TRUE(watcher.expired());
}

TEST_P(Values, WrappedMemoryIsKeptUntilItsWorkIsDone) {
  const Tensor memory = ones({1 << 16});
  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> watched = owner;
  Tensor x = wrap(DType::f32, memory.data(), memory.shape(), {}, std::move(owner));
  x += 1;
  EXPECT_FALSE(watched.expired());
  x = {};
  EXPECT_TRUE(watched.expired());
  EXPECT_TRUE(holds(memory.mean(), {2}));
}

TEST(Values, WorkInDestructorsThatRunAfterTheThreadsOwn) {
  struct Late {
    double* total;
    ~Late() { *total = (ones({1 << 20}) * 2).sum().item(); }  // NOLINT(*-exception-escape)
  };
  double total = 0;
  std::thread([&] {
    thread_local const Late late{&total};
    (ones({1 << 20}) * 2).sum();
  }).join();
  EXPECT_EQ(total, 2 << 20);
}

TEST_P(Values, FollowPyTorchAtTheEdges) {
  EXPECT_EQ(permute(zeros({2, 3, 4}), {-1, 0, -2}).shape(), (Dims{4, 2, 3}));
  EXPECT_TRUE(tensor<uint32_t>({7}) > -1);
  const Tensor x = tensor({NAN}).requireGrad();
  EXPECT_TRUE(isNan(sign(x)));
  EXPECT_TRUE(holds(grad({sign(x)}, {x})[0], {0}));
}

TEST(Values, PrintLikeNumPy) {
  EXPECT_EQ(toString(counting({2, 2}) * -2.5), "[[  -0, -2.5],\n [  -5, -7.5]] f32[2, 2] on cpu");
  EXPECT_EQ(toString(arange(2000)), "[   0,    1,    2, ..., 1997, 1998, 1999] i64[2000] on cpu");
  EXPECT_EQ(toString(arange(2) > 0), "[false,  true] bool[2] on cpu");
  EXPECT_EQ(toString(zeros({0, 2})), "[] f32[0, 2] on cpu");
}

TEST(Values, GoThroughNpyFiles) {
  const TempDir folder;
  for (const DType dtype : {DType::boolean, DType::f16, DType::f8e5m2, DType::i2}) {
    const Tensor x = transpose(cast(counting({2, 3}), dtype));
    writeNpy(folder.path() / "x.npy", toArray(x));
    const Tensor y = tensor(readNpy(folder.path() / "x.npy"));
    EXPECT_EQ(y.type(), (TensorType{arithmeticType(dtype), {3, 2}}));
    EXPECT_EQ(y.toVector(), x.toVector());
  }
}

TEST(Values, AreConstantsInARecordedGraph) {
  const Tensor table = counting({3});
  const Tensor x = placeholder(table.type());
  EXPECT_EQ(
      evaluate({where(x > 0, x * table, -1)}, {{x, Array({3}, std::vector{5.F, 0.F, 5.F})}})[0].toVector(),
      (std::vector{0.F, -1.F, 10.F}));
}

TEST(Values, KeepSubnormals) { EXPECT_EQ((tensor({0x1p-140F}) * 0.5).item(), 0x1p-141); }

TEST(Values, AComparisonIsACondition) {
  const Tensor x = counting({3});
  EXPECT_FALSE(x.sum() > 3);
  EXPECT_TRUE((x > 1).any());
  EXPECT_FALSE((x > 0).all());
  EXPECT_TRUE(refuses([&] { return static_cast<bool>(x > 1); }, {"bool[3] is not a single value"}));
}

TEST(Values, MistakesAreNamed) {
  const Tensor x = counting({2, 3});
  EXPECT_TRUE(refuses([&] { return x + zeros({2}); }, {"[2, 3] and [2] do not broadcast"}));
  EXPECT_TRUE(refuses([&] { return x + x.on("reference"); }, {"'cpu'", "'reference'", "on("}));
  EXPECT_TRUE(refuses([&] { return x[2]; }, {"is 2", "-2 to 1"}));
  EXPECT_TRUE(refuses([&] { return x[{0, tensor({1, -4})}]; }, {"is -4", "-3 to 2"}));
  EXPECT_TRUE(refuses([&] { return x[{0, 0, 0}]; }, {"has 2 axes"}));
  EXPECT_TRUE(refuses([&] { return x.size(2); }, {"f32[2, 3] has no axis 2"}));
  EXPECT_TRUE(refuses([&] { return x[x]; }, {"integers or bool"}));
  EXPECT_TRUE(refuses([&] { return x[arange(3) > 0]; }, {"a mask of [3]"}));
  EXPECT_TRUE(refuses([&] { return x[Slice{.step = 0}]; }, {"step of 0"}));
  EXPECT_TRUE(refuses([&] { return reshape(x, {4, -1}); }, {"-1"}));
  EXPECT_TRUE(refuses([&] { return x.sum({1, -1}); }, {"sum", "twice"}));
  EXPECT_TRUE(refuses([&] { return zeros({0}).max(); }, {"max", "has no maximum"}));
  EXPECT_TRUE(refuses([&] { expand(x, {2, 2, 3}).assign(0); }, {"expanded"}));
  EXPECT_TRUE(refuses([&] { x[0] = x; }, {"[2, 3] cannot be written to [3]"}));
  EXPECT_TRUE(refuses([&] { arange(3) += 0.5; }, {"float result", "i64"}));
  EXPECT_TRUE(refuses([&] { return arange(0, 1, 0); }, {"steps of 0"}));
  EXPECT_TRUE(refuses([&] { return zeros({-1}); }, {"negative"}));
  EXPECT_TRUE(refuses([&] { return tensor({1, 2, 3}, {2}); }, {"3 elements"}));
  EXPECT_TRUE(refuses([&] { return placeholder(x.type()).toVector(); }, {"has no values"}));
  EXPECT_TRUE(refuses([&] { setRunOptions({}); }, {"before the first op"}));
  EXPECT_TRUE(refuses<Error>([&] { return empty({int64_t{1} << 45}); }, {"out of memory", "MiB"}));
}

}  // namespace
}  // namespace trestle::test
