#include <thread>

#include "test/tensor/support.h"

namespace trestle::test {
namespace {

TRESTLE_EAGERLY(Autograd);

TEST_P(Autograd, GradientsAddUpUntilTheyAreCleared) {
  const Tensor a = tensor({1.F, 2.F}).requireGrad();
  const Tensor b = tensor({3.F, 4.F}).requireGrad();
  EXPECT_FALSE(a.grad());
  (a + b).backward(tensor({1.F, 10.F}));
  a.grad() *= 2;
  (a * b).sum().backward();
  EXPECT_TRUE(holds(a.grad(), {5, 24}));
  EXPECT_TRUE(holds(b.grad(), {2, 12}));
  a.zeroGrad();
  EXPECT_FALSE(a.grad());
}

TEST_P(Autograd, NothingFlowsThroughDetachOrNoGrad) {
  const Tensor x = tensor({3.F}).requireGrad();
  Tensor constant;
  {
    const NoGrad noGrad;
    constant = x * x[0];
  }
  EXPECT_FALSE(constant.requiresGrad());
  (x * x.detach() * constant).backward();
  EXPECT_TRUE(holds(x.grad(), {27}));
}

TEST_P(Autograd, AViewSeesAWriteThatCameAfterIt) {
  const Tensor x = tensor({2.F, 3.F}).requireGrad();
  const Tensor board = zeros({2, 2});
  const Tensor column = board[{Slice{}, -1}];
  board[Slice{.step = -1}][0] = square(x);
  column.sum().backward();
  EXPECT_TRUE(holds(x.grad(), {0, 6}));
}

TEST_P(Autograd, AViewHasAGradientThroughItsOwnViews) {
  const Tensor x = counting({2, 3}).requireGrad();
  const Tensor row = x[1];
  const Tensor loss = matmul(row, ones({3, 2})).sum() + row[0] + x.sum();
  compile([&] { return square(row); })();
  const Tensors found = grad({loss}, {row, x});
  EXPECT_TRUE(holds(found[0], {3, 2, 2}));
  EXPECT_TRUE(holds(found[1], {1, 1, 1, 4, 3, 3}));
}

TEST_P(Autograd, AnEmptySelectionHasAGradientOfZeros) {
  const Tensor x = ones({2}).requireGrad();
  x[x > 5].sum().backward();
  matmul(zeros({0, 2}), x).sum().backward();
  EXPECT_TRUE(holds(x.grad(), {0, 0}));
}

TEST_P(Autograd, ThreadsAddToOneGradient) {
  const Tensor x = ones({2}).requireGrad();
  const Tensor shared = flip(x, 0);
  const auto work = [&] {
    for (int i = 0; i < 2000; ++i) (shared * 2).sum().backward();
  };
  std::thread other(work);
  work();
  other.join();
  EXPECT_TRUE(holds(x.grad(), {8000, 8000}));
}

TEST_P(Autograd, AUsersFunctionHasItsOwnGradient) {
  const auto straightThrough = [](const Tensor& x) {
    return withGradient(
        {x}, [](const Tensors& in) -> Tensors { return {round(in[0])}; },
        [](const Gradient& given) { return given.upstream; }, Saves::nothing)[0];
  };
  const auto hostExp = [](const Tensor& x) {
    return withGradient(
        {x}, [](const Tensors& in) -> Tensors { return {full({1}, std::exp(in[0].item()))}; },
        [](const Gradient& given) -> Tensors { return {given.upstream[0] * given.outputs[0]}; })[0];
  };
  const Tensor x = tensor({0.8F}).requireGrad();
  const Tensor slope = grad({hostExp(2 * straightThrough(x))}, {x}, {.createGraph = true})[0];
  EXPECT_TRUE(holds(slope, {2 * std::exp(2)}));
  EXPECT_TRUE(holds(grad({slope}, {x})[0], {4 * std::exp(2)}));
}

TEST_P(Autograd, GoesToAnyOrder) {
  const Tensor x = tensor({0.5F}).requireGrad();
  Tensor y = sin(x);
  for (const double expected : {std::cos(0.5), -std::sin(0.5), -std::cos(0.5), std::sin(0.5)}) {
    y = grad({y}, {x}, {.createGraph = true})[0];
    EXPECT_TRUE(holds(y, {expected}));
  }
}

TEST(Autograd, ChangingWhatIsStillNeededIsAnError) {
  const Tensor x = tensor({1.F, 2.F}).requireGrad();
  const Tensor factor = ones({2});
  const Tensor product = (x * factor).sum();
  const Tensor sum = (x + factor).sum();
  factor[0] = 5;
  EXPECT_TRUE(refuses([&] { product.backward(); }, {"f32[2]", "changed in place"}));
  sum.backward();
  EXPECT_TRUE(holds(x.grad(), {1, 1}));
  const Tensor y = exp(x);
  y += 1;
  EXPECT_TRUE(refuses([&] { y.sum().backward(); }, {"changed in place"}));
}

TEST(Autograd, KeepsOnlyWhatItNeedsAndOnlyUntilBackward) {
  constexpr int64_t bytes = 1 << 20;
  const Tensor x = ones({bytes / 4}).requireGrad();
  const int64_t before = memoryStats().inUse;
  const auto held = [&] { return (memoryStats().inUse - before) / bytes; };
  Tensor loss = tanh((x + 1) * 2 - 3).sum();
  EXPECT_EQ(held(), 1);
  grad({loss}, {x});
  EXPECT_EQ(held(), 0);
  loss = tanh(x).sum().detach();
  EXPECT_EQ(held(), 0);
}

TEST(Autograd, AMillionOpsDoNotOverflowTheStack) {
  const Tensor x = tensor({1.F, 1.F}, {1, 2}).requireGrad();
  Tensor y = x;
  for (int i = 0; i < 500'000; ++i) y = -y;
  for (int i = 0; i < 500'000; ++i) y = transpose(y);
  y.sum().backward();
  EXPECT_TRUE(holds(x.grad(), {1, 1}));
  y = x;
  for (int i = 0; i < 1'000'000; ++i) y = -y;
  y.sum().backward();
  EXPECT_TRUE(holds(x.grad(), {2, 2}));
}

TEST(Autograd, MistakesAreNamed) {
  const Tensor x = tensor({1.F, 2.F}).requireGrad();
  EXPECT_TRUE(refuses([&] { x += 1; }, {"leaf", "NoGrad"}));
  EXPECT_TRUE(refuses([&] { x[0] = 1; }, {"leaf", "NoGrad"}));
  EXPECT_TRUE(refuses([&] { (x * 2).backward(); }, {"f32[2]", "seed"}));
  EXPECT_TRUE(refuses([&] { ones({}).backward(); }, {"requireGrad"}));
  EXPECT_TRUE(refuses([&] { arange(2).requireGrad(); }, {"only floats"}));
  EXPECT_TRUE(refuses([&] { (x * 2).grad(); }, {"only a leaf"}));
  const Tensor loss = square(x).sum();
  loss.backward({}, true);
  loss.backward();
  EXPECT_TRUE(holds(x.grad(), {4, 8}));
  EXPECT_TRUE(refuses([&] { loss.backward(); }, {"freed", "keep the graph"}));
  const auto same = [](const Tensors& in) { return in; };
  const Tensor y = withGradient({x}, same, [](const Gradient&) -> Tensors { return {ones({3})}; })[0];
  EXPECT_TRUE(refuses([&] { y.sum().backward(); }, {"must be [2], not [3]"}));
}

}  // namespace
}  // namespace trestle::test
