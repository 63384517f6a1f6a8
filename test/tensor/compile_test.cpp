#include "test/tensor/support.h"

namespace trestle::test {
namespace {

TRESTLE_EAGERLY(Compile);

TEST_P(Compile, TracesOnceForEachShape) {
  int traces = 0;
  const Tensor scale = tensor({2.F});
  const auto total = compile([&](const Tensor& x) {
    ++traces;
    return (abs(x) * scale).sum();
  });
  EXPECT_EQ(total(counting({4})).item(), 12);
  scale += 1;
  EXPECT_EQ(total(counting({8})[Slice{.step = -2}]).item(), 48);
  EXPECT_EQ(traces, 1);
  EXPECT_EQ(total(counting({2})).item(), 3);
  EXPECT_EQ(traces, 2);
}

TEST_P(Compile, AFusedChainStoresNothingBetween) {
  if (engine() == "reference") GTEST_SKIP() << "it fuses nothing";
  const Tensor x = ones({1 << 18});
  const auto chain = compile([](const Tensor& x) { return (relu(x * 2 - 1) * x + 3).sum(); });
  resetPeakMemory(engine());
  EXPECT_EQ(chain(x).item(), 4 << 18);
  EXPECT_LT(memoryStats(engine()).peak - memoryStats(engine()).inUse, x.type().bytes() / 2);
}

TEST_P(Compile, AWholeStepMatchesTheEagerOne) {
  const auto train = [](bool compiled) {
    const Random random(3);
    const Tensor w = random.normal({4, 2}).requireGrad();
    const Tensor log = zeros({3});
    const auto step = [&](const Tensor& x) {
      const Tensor loss = square(tanh(matmul(x + random.normal({6, 4}), w))).mean();
      loss.backward();
      const NoGrad noGrad;
      w -= 0.5 * w.grad();
      w.zeroGrad();
      log[Slice{1}] = log[Slice{0, 2}];
      log[0] = loss;
    };
    const auto fast = compile(step);
    for (int i = 0; i < 6; ++i) compiled ? fast(ones({6, 4})) : step(ones({6, 4}));
    return concat({reshape(w, {-1}), log});
  };
  EXPECT_TRUE(holds(train(true), train(false).toVector<double>(), 1e-4));
}

TEST_P(Compile, GradientsAccumulateAcrossCalls) {
  const Tensor w = tensor({1.F, 2.F}).requireGrad();
  const auto captured = compile([&](const Tensor& x) { (w * x).sum().backward(); });
  const auto passed = compile([](const Tensor& leaf) { leaf.sum().backward(); });
  for (int i = 0; i < 3; ++i) captured(tensor({1.F, 10.F}));
  passed(w);
  EXPECT_TRUE(holds(w.grad(), {4, 31}));
  w.zeroGrad();
  captured(ones({2}));
  EXPECT_TRUE(holds(w.grad(), {1, 1}));
}

TEST_P(Compile, ItsResultsHaveGradients) {
  const Tensor w = tensor({1.F, 2.F}).requireGrad();
  const Tensor x = tensor({3.F, 4.F}).requireGrad();
  const auto f = compile([&](const Tensor& x) -> Tensors { return {square(w * x) * x.detach(), x > 3}; });
  for (int i = 0; i < 2; ++i) f(x * 1)[0].sum().backward();
  EXPECT_TRUE(holds(w.grad(), {108, 512}));
  EXPECT_TRUE(holds(x.grad(), {36, 256}));
  w.zeroGrad();
  w.requireGrad(false);
  f(x * 1)[0].sum().backward();
  EXPECT_FALSE(w.requireGrad().grad());
}

TEST_P(Compile, ChangesItsArguments) {
  const Tensor x = counting({2, 3});
  const auto bump = compile([](const Tensor& row) {
    const Tensor ramp = tensor({1.F, 2.F});
    ramp *= 10;
    row += ramp;
  });
  for (int i = 0; i < 2; ++i) bump(x[{Slice{.step = -1}, 1}]);
  EXPECT_TRUE(holds(x, {0, 41, 2, 3, 24, 5}));
}

TEST_P(Compile, AResultMayReadAWeightThatIsThenUpdated) {
  const Tensor w = tensor({1.F, 2.F});
  const auto step = compile([&] {
    Tensor norm = square(w.requireGrad()).sum();
    w.sum().backward();
    const NoGrad noGrad;
    w -= w.grad();
    return norm;
  });
  const Tensor norm = step();
  EXPECT_TRUE(holds(norm, {5}));
  EXPECT_TRUE(holds(w, {0, 1}));
  norm.backward();
  EXPECT_TRUE(holds(w.grad(), {3, 5}));
}

TEST(Compile, RefusesAliasesThatItCannotFollow) {
  const Tensor w = ones({2}).requireGrad();
  const auto both = compile([](const Tensor& a, const Tensor& b) { (a + b).sum().backward(); });
  EXPECT_TRUE(refuses([&] { both(w, w); }, {"grad of argument 0", "another way"}));
  EXPECT_TRUE(refuses([&] { compile([&](const Tensor& a) { both(a, w); })(w); }, {"another way"}));
  EXPECT_FALSE(w.grad());
  const Tensor x = ones({2});
  EXPECT_TRUE(refuses([&] { compile([&] { expand(x, {3, 2})[0] += 1; })(); }, {"expanded"}));
}

TEST(Compile, ItsGradientChangesNothingOutside) {
  const Tensor w = ones({2}).requireGrad();
  const auto withEffect = [&](const std::function<void(const Tensor&)>& effect) {
    const auto backward = [&](const Gradient& given) {
      effect(given.upstream[0]);
      return given.upstream;
    };
    compile([&] { return withGradient({w}, std::identity(), backward); })();
  };
  EXPECT_TRUE(refuses([&] { withEffect([&](const Tensor& seed) { w.backward(seed); }); }, {"from outside"}));
  EXPECT_TRUE(refuses([&] { withEffect([&](const Tensor& seed) { w += seed; }); }, {"from outside"}));
}

TEST(Compile, MistakesAreNamed) {
  const Tensor x = counting({3});
  EXPECT_TRUE(
      refuses([&] { compile([](const Tensor& x) { return x * x.sum().item(); })(x); }, {"inside compile()"}));
  EXPECT_TRUE(
      refuses([&] { compile([](const Tensor& x) -> Tensor { return x[x > 0]; })(x); }, {"mask", "where()"}));
  EXPECT_TRUE(refuses([&] { compile([&](const Tensor& y) { x += y; })(x); }, {"another way"}));
  const Tensor row = ones({2, 3}).requireGrad()[0];
  EXPECT_TRUE(
      refuses([&] { grad({compile([&] { return row.sum(); })()}, {row}); }, {"captured", "argument"}));
  Tensor escaped;
  compile([&](const Tensor& y) { escaped = y + 1; })(x);
  EXPECT_TRUE(refuses([&] { return escaped + 1; }, {"made inside compile()"}));
  const auto pick = compile([&](const Tensor& places) -> Tensor { return x[places]; });
  EXPECT_TRUE(holds(pick(tensor({-1})), {2}));
  EXPECT_TRUE(refuses([&] { pick(tensor({3})); }, {"is 3", "-3 to 2"}));
  const Tensor outside = copy(x).requireGrad() * 2;
  EXPECT_TRUE(refuses([&] { compile([&] { outside.sum().backward(); })(); }, {"cannot cross"}));
}

}  // namespace
}  // namespace trestle::test
