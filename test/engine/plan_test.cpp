#include "engine/plan.h"

#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/iterate.h"
#include "graph/ops/matmul.h"
#include "graph/ops/norm.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"
#include "test/support/remote.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;

std::shared_ptr<Variable> variable(Runtime& runtime, const Array& values) {
  auto made = std::make_shared<Variable>("v", values.type());
  write(runtime, *made, values);
  return made;
}

TRESTLE_ON_EVERY_ENGINE(Variables);

TEST_P(Variables, UpdatesTakeEffectTogether) {
  const SiteScope scope(Site{"test", engine()});
  Runtime runtime;
  const auto a = variable(runtime, floats({2, 2}, {1, 2, 3, 4}));
  const auto b = variable(runtime, floats({2, 2}, {10, 20, 30, 40}));
  const auto c = variable(runtime, floats({2, 2}, {5, 6, 7, 8}));
  Plan plan(runtime,
            {.outputs = {a->tensor()},
             .updates = {{a, b->tensor()}, {b, a->tensor() * 2}, {c, transpose(c->tensor()) + c->tensor()}}});
  plan.run();
  EXPECT_THAT(fetch(plan, 0, a->type).toVector(), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(read(runtime, *a).toVector(), ElementsAre(10, 20, 30, 40));
  EXPECT_THAT(read(runtime, *b).toVector(), ElementsAre(2, 4, 6, 8));
  EXPECT_THAT(read(runtime, *c).toVector(), ElementsAre(10, 13, 13, 16));
}

TEST_P(Variables, DerivedValuesFollowEveryChange) {
  const SiteScope scope(Site{"test", engine()});
  Runtime runtime;
  const auto w = variable(runtime, floats({1, 2}, {1, 2}));
  const Tensor narrow = cast(w->tensor(), DType::bf16);
  const Tensor square = cast(matmul(narrow, transpose(narrow)), DType::f32);
  Plan reading(runtime, {.outputs = {square}});
  Plan doubling(runtime, {.outputs = {square}, .updates = {{w, w->tensor() * 2}}});
  const auto result = [&](Plan& plan) {
    plan.run();
    return fetch(plan, 0, square.type()).toVector()[0];
  };
  EXPECT_EQ(result(reading), 5);
  EXPECT_EQ(result(doubling), 5);
  EXPECT_EQ(result(doubling), 20);
  EXPECT_EQ(result(reading), 80);
  write(runtime, *w, floats({1, 2}, {3, 0}));
  EXPECT_EQ(result(doubling), 9);
  EXPECT_EQ(result(reading), 36);
}

TEST_P(Variables, APlanSurvivesTheArenaMoving) {
  const SiteScope scope(Site{"test", engine()});
  Runtime runtime;
  const auto counter = variable(runtime, floats({1}, {0}));
  const Tensor next = counter->tensor() + full(counter->type, 1);
  Plan small(runtime, {.outputs = {next}, .updates = {{counter, next}}});
  small.run();
  Plan(runtime, {.outputs = {full({DType::f32, {1 << 20}}, 7)}}).run();
  small.run();
  EXPECT_THAT(fetch(small, 0, next.type()).toVector(), ElementsAre(2));
}

TEST_P(Variables, ASparseUpdateEqualsTheDenseOne) {
  const SiteScope scope(Site{"test", engine()});
  const Dims shape{20000, 16};
  const Array ids({7}, std::vector<int64_t>{5, 19999, -1, 5, 20000, 0, 5});
  const auto train = [&](bool dense) {
    Runtime runtime;
    const auto w = variable(runtime, randomFloats(shape, 1));
    const auto m = variable(runtime, randomFloats(shape, 2));
    const Tensor index = placeholder(ids.type());
    const Tensor gradient = scatterAdd(gather(w->tensor(), index, 0) * 2, index, 0, shape[0]);
    const Tensor momentum = m->tensor() * 0.5 + gradient;
    Plan plan(runtime, {{index},
                        dense ? Tensors{gradient} : Tensors{},
                        {{m, momentum}, {w, w->tensor() - momentum * 0.25}}});
    const bool assigns = std::ranges::any_of(plan.schedule().tasks,
                                             [](const Task& task) { return task.call.op == &assignOp; });
    EXPECT_EQ(assigns, !dense && (engine() == "cpu" || engine() == "cuda" || engine() == "opencl"));
    plan.feed(0, ids.bytes());
    for (int step = 0; step < 3; ++step) plan.run();
    return read(runtime, *w).toVector();
  };
  EXPECT_THAT(train(false), isNear(train(true)));
}

TEST_P(Variables, SavingMemoryChangesNoValue) {
  const SiteScope scope(Site{"test", engine()});
  const auto train = [&](bool savesMemory) {
    Runtime runtime({.deterministic = true});
    const Array rows = randomFloats({2, 2048, 8}, 1);
    Program program{.inputs = {placeholder(rows.type())}, .savesMemory = savesMemory};
    Tensors weights;
    Tensor x = program.inputs[0];
    for (int layer = 0; layer < 24; ++layer) {
      weights.push_back(variable(runtime, randomFloats({8, 8}, layer))->tensor());
      x = x + map(sin, matmul(x, weights.back())) * 0.25;
    }
    for (const Tensor& slope : gradients({x}, {x}, weights)) {
      const Tensor& weight = weights[program.updates.size()];
      program.updates.push_back({weight.node().variable, weight - slope * 1e-6});
    }
    Plan plan(runtime, program);
    plan.feed(0, rows.bytes());
    for (int step = 0; step < 2; ++step) plan.run();
    return std::pair(read(runtime, *program.updates[0].variable).toVector(), plan.memoryBytes());
  };
  const auto [expected, plain] = train(false);
  const auto [weights, saved] = train(true);
  EXPECT_EQ(weights, expected);
  EXPECT_LT(saved, plain * 0.8);
}

TEST(Planner, FoldsAFixedNormalisationIntoTheProductBeforeIt) {
  const auto fixed = [](const Dims& shape) {
    return std::make_shared<Variable>("v", TensorType{DType::f32, shape})->tensor();
  };
  const Tensor x = placeholder({DType::f32, {4, 8}});
  const Tensor product = matmul(x, fixed({8, 16}));
  const Tensor y =
      map(relu, normalize(product + fixed({16}), fixed({16}), fixed({16}), fixed({16}), fixed({16}), 1e-3));
  EXPECT_EQ(makeSchedules({{x}, {y}}).step.tasks.size(), 1);
  EXPECT_EQ(makeSchedules({{x}, {y, product}}).step.tasks.size(), 2);
}

TEST(Planner, UpdatesALargeWeightBeforeTheRestOfTheBackwardPass) {
  const auto weight = [] { return std::make_shared<Variable>("w", TensorType{DType::f32, {2048, 1024}}); };
  const auto first = weight();
  const auto second = weight();
  const Tensor x = placeholder({DType::f32, {4, 2048}});
  const Tensor y = matmul(matmul(x, first->tensor()), transpose(second->tensor()));
  const Tensors slopes = gradients({y}, {y}, {first->tensor(), second->tensor()});
  const Schedule schedule =
      makeSchedules({{x}, {}, {{first, first->tensor() - slopes[0]}, {second, second->tensor() - slopes[1]}}})
          .step;
  EXPECT_LT(packArenas(schedule).sizes.begin()->second, first->type.bytes() * 1.1);
}

TEST(Planner, ALoopsPlanDoesNotGrowWithItsLength) {
  const auto tasks = [](const std::string& engine, int64_t steps) {
    const SiteScope scope(Site{"loop", engine});
    const Tensors in{placeholder({DType::f32, {steps, 3, 4}}), placeholder({DType::f32, {4, 4}})};
    const auto step = [&](const Tensors& h, const Tensors& x) {
      return Iterated{{map(sin, matmul(h[0], in[1]) + x[0])}};
    };
    const Tensors last = iterate({full({DType::f32, {3, 4}}, 0)}, {in[0]}, step).states;
    std::vector<std::string_view> ops;
    for (const Task& task : makeSchedules({in, gradients(last, last, in)}).step.tasks)
      ops.push_back(task.call.op->name);
    return ops;
  };
  for (const auto& [engine, op] : {std::pair{"cpu", "recurrence"}, {"reference", "iterate"}}) {
    EXPECT_EQ(tasks(engine, 2), tasks(engine, 100000));
    EXPECT_EQ(std::ranges::count(tasks(engine, 2), op), 2);
  }
}

TEST(Planner, AStepWithTwoProductsIsOneRecurrenceEachWay) {
  const SiteScope scope(Site{"loop", "cpu"});
  const Tensors in{placeholder({DType::f32, {9, 3, 4}}), placeholder({DType::f32, {4, 8}}),
                   placeholder({DType::f32, {8, 4}})};
  const auto step = [&](const Tensors& h, const Tensors& x) {
    return Iterated{{matmul(map(sin, matmul(h[0], in[1])), in[2]) + x[0]}};
  };
  const Tensors last = iterate({full({DType::f32, {3, 4}}, 0)}, {in[0]}, step).states;
  EXPECT_EQ(std::ranges::count_if(makeSchedules({in, gradients(last, last, in)}).step.tasks,
                                  [](const Task& task) { return task.call.op->name == "staged_recurrence"; }),
            2);
}

TEST(Planner, FusesAChainAndItsReductionIntoOneTask) {
  const Tensor x = placeholder({DType::f32, {64, 100}});
  const Tensor unused = matmul(x, transpose(x));
  const Schedule schedule = makeSchedules({{x}, {sum(softmax(x * 2 + x * 2) * x, {1})}}).step;
  ASSERT_EQ(schedule.tasks.size(), 1);
  EXPECT_EQ(schedule.tasks[0].call.inputs.size(), 1);
  EXPECT_EQ(schedule.tasks[0].call.outputs.size(), 1);
}

TEST(Planner, RecomputesACheapValueFromWhatALoopReadsAnyway) {
  const Tensor x = placeholder({DType::f32, {64, 64}});
  const auto lastInputs = [&](Scalar (*formula)(Scalar)) {
    const Tensor y = map(formula, x);
    return makeSchedules({{x}, {sum(matmul(y, y) * y * x, {1})}}).step.tasks.back().inputs.size();
  };
  EXPECT_EQ(lastInputs(relu), 2);
  EXPECT_EQ(lastInputs(erf), 3);
}

TEST(Planner, ReusesMemoryAlongAChain) {
  const Tensor w = placeholder({DType::f32, {64, 64}});
  Tensor x = w;
  for (int i = 0; i < 100; ++i) x = matmul(x, w);
  const ArenaLayout layout = packArenas(makeSchedules({{w}, {x}}).step);
  EXPECT_EQ(layout.sizes.begin()->second, 2 * w.type().bytes());
}

TEST(Planner, FoldsAChainOfCopiesIntoAKernelThatWritesAnyLayout) {
  static const Op columnsOp{.name = "columns",
                            .definition = [](const Tensors& in, const Attrs&) { return in; }};
  const auto columnMajor = [](Call& call) {
    call.inputs[0].require({1, 0});
    call.outputs[0].require({1, 0});
    return true;
  };
  Engine::Global().getRegisteredContext("cpu").factory.add(columnsOp,
                                                           {.claim = columnMajor, .anyOutputLayout = true});
  const Tensor x = placeholder({DType::f32, {4, 6}});
  // Each reshape needs a row-major copy, and the second kernel a column-major copy of that.
  const Tensor y = apply(columnsOp, {reshape(reshape(apply(columnsOp, {x})[0], {24}), {4, 6})})[0];
  std::vector<std::string_view> ops;
  const Schedule schedule = makeSchedules({{x}, {y}}).step;
  for (const Task& task : schedule.tasks) ops.push_back(task.call.op->name);
  EXPECT_THAT(ops, ElementsAre("map", "columns", "columns"));
}

TEST(Planner, ALongChainDoesNotOverflowTheStack) {
  Tensor x = placeholder({DType::f32, {2, 3}});
  for (int i = 0; i < 300000; ++i) x = transpose(x);
  EXPECT_EQ(sortedNodes({x}).size(), 300001);
}

/// A seeded graph of square matrices, with each op on one of the engines. Returns a sum and its gradients.
std::vector<Array> runRandomGraph(unsigned seed, const std::vector<std::string>& engines) {
  std::mt19937 random(seed);
  const int64_t n = 2 + static_cast<int64_t>(random() % 20);
  std::vector<Feed> feeds;
  Tensors values;
  for (const Dims& shape : {Dims{n, n}, Dims{n, n}, Dims{1, n}, Dims{n, 1}}) {
    const SiteScope scope(Site{"input", engines[random() % engines.size()]});
    feeds.push_back({values.emplace_back(placeholder({DType::f32, shape})), randomFloats(shape, random())});
  }
  const Tensors inputs = values;
  Tensor total = full({DType::f32, {}}, 0);
  for (int i = 0; i < 25; ++i) {
    const SiteScope scope(Site{"op", engines[random() % engines.size()]});
    const Tensor a = values[values.size() - 1 - random() % 4];
    const Tensor b = values[random() % values.size()];
    const int axis = static_cast<int>(random() % 2);
    const Tensor square = broadcastTo(a, {n, n});
    const Tensors choices{a + b,
                          map([](Scalar a, Scalar b) { return tanh(a * b); }, a, b),
                          transpose(a),
                          mean(a, {axis}),
                          softmax(a),
                          matmul(square, broadcastTo(b, {n, n})) * (1.0 / static_cast<double>(n)),
                          reshape(transpose(square), {n, n}) - b,
                          slice(concat({square, square * 0.5}, axis), axis, 1, 2 * n, 2),
                          slice(a, axis, 0, 1) * 2};
    values.push_back(choices[random() % choices.size()]);
    if (random() % 3 == 0) total = total + sumAll(mean(values.back() * b, {0, 1}));
  }
  Tensors outputs = gradients({total}, {full(total.type(), 1)}, inputs);
  outputs.insert(outputs.end(), {total, values.back()});
  return evaluate(outputs, feeds);
}

TRESTLE_ON_EVERY_ENGINE(RandomGraphs);

TEST_P(RandomGraphs, MatchTheReferenceAloneAndMixed) {
  const unsigned few = isSampled(engine()) ? 2 : 8;
  const unsigned count = engine() == "cpu" ? 150 : few;
  for (unsigned seed = 0; seed < count; ++seed) {
    const std::vector<Array> expected = runRandomGraph(seed, {"reference"});
    for (const auto& engines : std::vector<std::vector<std::string>>{
             {engine()}, {remoteEngine()}, {engine(), "cpu", remoteEngine()}}) {
      const std::vector<Array> got = runRandomGraph(seed, engines);
      for (size_t i = 0; i < got.size(); ++i) {
        ASSERT_THAT(got[i].toVector(), isNear(expected[i].toVector(), 1e-4F))
            << "seed " << seed << " on " << join(engines);
      }
    }
  }
}

/// Triples its input, or writes `stray` elements past the end as well.
class TripleKernel final : public Kernel {
 public:
  explicit TripleKernel(const Call& call)
      : count_(call.inputs[0].shape.count()), stray_(call.attrs.integer("stray")) {}
  void run(const Launch& launch) override {
    if (stray_ < 0) throw Error("the device is on fire");
    auto* out = static_cast<float*>(launch.outputs[0]);
    for (int64_t i = 0; i < count_ + stray_; ++i)
      out[i] = 3 * static_cast<const float*>(launch.inputs[0])[i % count_];
  }

 private:
  int64_t count_;
  int64_t stray_;
};

/// Its definition disagrees with its kernel, so the result shows which one ran.
const Op tripleOp{.name = "triple",
                  .definition = [](const Tensors& in, const Attrs&) -> Tensors { return {in[0] * 2}; }};

std::vector<float> runTriple(const std::string& engine, int64_t stray) {
  const auto claim = [](Call& call) {
    call.inputs[0].require({0, 1});
    return true;
  };
  Engine::Global()
      .getRegisteredContext("reference")
      .factory.add(tripleOp,
                   {claim, [](const Call& call, Stream&) { return std::make_unique<TripleKernel>(call); }});
  const SiteScope scope(Site{"mine", engine});
  const Tensor x = placeholder({DType::f32, {2, 2}});
  return evaluate(apply(tripleOp, {transpose(x)}, {{"stray", stray}}), {{x, floats({2, 2}, {1, 2, 3, 4})}},
                  {.guarded = true})[0]
      .toVector();
}

TEST(CustomOp, RunsItsKernelWhereItHasOneAndItsDefinitionElsewhere) {
  EXPECT_THAT(runTriple("reference", 0), ElementsAre(3, 9, 6, 12));
  EXPECT_THAT(runTriple("cpu", 0), ElementsAre(2, 6, 4, 8));
}

TEST(CustomOp, FaultsAreReportedWithTheLayer) {
  EXPECT_TRUE(refuses<Error>([] { runTriple("reference", 1); }, {"[mine]", "after an output", "triple"}));
  EXPECT_TRUE(refuses<Error>([] { runTriple("reference", -1); }, {"[mine]", "on fire"}));
}

TEST(Registry, AnUnknownOrUnavailableEngineListsThosePresent) {
  Engine& engine = Engine::Global();
  engine.registerContext("broken", {[]() -> std::unique_ptr<Context> { throw Error("no power"); }, 1000});
  EXPECT_TRUE(refuses([&] { engine.getRegisteredContext("tpu"); }, {"'tpu'", "cpu", "reference"}));
  EXPECT_TRUE(refuses([&] { engine.getRegisteredContext("broken"); }, {"no power", "cpu"}));
  EXPECT_TRUE(refuses([&] { engine.registerContext("cpu", {}); }, {"taken"}));
  EXPECT_EQ(engine.getRegisteredContext("auto").name, whyUnavailable("cuda").empty() ? "cuda" : "cpu");
  EXPECT_EQ(&engine.getRegisteredContext("cpu"), &engine.getRegisteredContext("cpu"));
}

TEST(Memory, MoreThanTheHostHasIsRefusedEvenIfTheAllocatorWouldGrantIt) {
  struct Generous final : Context {
    std::string detail() const override { return ""; }
    void* allocate(int64_t /*bytes*/) override { return this; }
    void release(void* /*memory*/) noexcept override {}
  } context;
  EXPECT_NE(Memory(context, 1 << 20, "a weight").data(), nullptr);
  EXPECT_TRUE(refuses<Error>([&] { return Memory(context, int64_t{1} << 50, "a weight"); },
                             {"out of memory", "a weight"}));
}

TEST(Ops, ErrorsNameTheOpAndTheShapes) {
  const Tensor a = placeholder({DType::f32, {32, 784}});
  const Tensor b = placeholder({DType::f32, {768, 10}});
  EXPECT_TRUE(refuses([&] { matmul(a, b); }, {"matmul", "[32, 784] x [768, 10]"}));
  EXPECT_TRUE(refuses([&] { concat({a, b}, 0); }, {"concat", "[32, 784]", "[768, 10]"}));
  EXPECT_TRUE(refuses([&] { sum(a, {2}); }, {"no axis 2"}));
  EXPECT_TRUE(refuses([&] { evaluate({a * 2}); }, {"placeholder"}));
}

}  // namespace
}  // namespace trestle::test
