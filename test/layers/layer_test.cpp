#include <numeric>

#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "model/runner.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

std::vector<float> apply(const std::string& engine, const std::string& layer, const Array& input) {
  return modelOf({"engine=" + engine, "batch_size=8"}, {layer})->inference({input})[0].toVector();
}

std::pair<double, double> meanAndDeviation(const std::vector<float>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  return {mean, std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / count -
                          mean * mean)};
}

TRESTLE_ON_EVERY_ENGINE(Layers);

TEST_P(Layers, SamePaddingPutsTheOddRowAtTheEnd) {
  const auto model = modelOf(
      {"engine=" + engine()},
      {"conv2d|input_shape=1:4:4|filters=1|kernel_size=3,3|stride=2,2|padding=same|weight_initializer=ones"});
  std::vector<float> image(16);
  std::iota(image.begin(), image.end(), 1.0F);
  EXPECT_THAT(model->inference({floats({1, 1, 4, 4}, image)})[0].toVector(), isNear({54, 45, 72, 54}));
}

TEST_P(Layers, AveragePoolingDoesNotCountPaddingAtTheEnd) {
  EXPECT_THAT(apply(engine(), "pooling2d|input_shape=1:2:2|pooling=average|pool_size=2,2|padding=0,1,0,1",
                    floats({1, 1, 2, 2}, {1, 2, 3, 4})),
              isNear({2.5, 3, 3.5, 4}));
}

TEST_P(Layers, BatchNormUsesItsStoredStatisticsInInference) {
  const auto model = modelOf({"engine=" + engine(), "batch_size=4"},
                             {"batch_normalization|name=bn|input_shape=1|epsilon=0.001"});
  model->setWeight("bn:moving_mean", floats({1}, {1}));
  model->setWeight("bn:moving_variance", floats({1}, {4}));
  for (int call = 0; call < 2; ++call) {
    EXPECT_NEAR(model->inference({floats({1, 1}, {3})})[0].toVector()[0], 0.999875, 1e-6);
    EXPECT_NEAR(model->inference({floats({3, 1}, {3, 70, -9})})[0].toVector()[0], 0.999875, 1e-6);
  }
}

TEST_P(Layers, EpsilonStaysOutOfTheMovingVariance) {
  const auto model = modelOf({"engine=" + engine(), "batch_size=4", "loss=mse"},
                             {"batch_normalization|name=bn|input_shape=1|momentum=0.9"});
  model->setOptimizer(createOptimizer("sgd"));
  model->setDataset(DatasetMode::train,
                    createDataset({floats({4, 1}, {5, 5, 5, 5})}, {floats({4, 1}, {0, 0, 0, 0})}));
  model->train();
  EXPECT_FLOAT_EQ(model->getWeight("bn:moving_variance").toVector()[0], 0.9F);
  EXPECT_FLOAT_EQ(model->getWeight("bn:moving_mean").toVector()[0], 0.5F);
}

TEST_P(Layers, CrossEntropyDoesNotOverflow) {
  const SiteScope scope(Site{"loss", engine()});
  const Tensor logits = placeholder({DType::f32, {1, 3}});
  const Tensor label = placeholder(logits.type());
  const Tensor loss = sumAll(crossEntropy(logits, label));
  const std::vector<Array> results =
      evaluate({loss, gradients({loss}, {full(loss.type(), 1)}, {logits})[0]},
               {{logits, floats({1, 3}, {1000, 0, -1000})}, {label, floats({1, 3}, {0, 0, 1})}});
  EXPECT_THAT(results[0].toVector(), ElementsAre(2000));
  EXPECT_THAT(results[1].toVector(), isNear({1, 0, -1}, 1e-30F));
}

TEST_P(Layers, NoActivationOrItsGradientOverflows) {
  const SiteScope scope(Site{"activation", engine()});
  const Tensor x = placeholder({DType::f32, {1, 5}});
  for (const std::string& name : activationNames()) {
    const Tensor y = activate(name, x);
    for (const Array& values : evaluate({y, gradients({y}, {full(y.type(), 1)}, {x})[0]},
                                        {{x, floats({1, 5}, {-1e4, -100, 0, 100, 1e4})}})) {
      for (const float value : values.toVector()) EXPECT_TRUE(std::isfinite(value)) << name;
    }
  }
}

TEST_P(Layers, SoftmaxReachesPastTwoBillionElements) {
  if (!runsSlowTests() || (engine() != "cpu" && !Engine::Global().getRegisteredContext(engine()).isGpu())) {
    GTEST_SKIP() << "needs one buffer of 16 GiB; runs on cpu and on GPUs with scripts/test --full";
  }
  const SiteScope scope(Site{"softmax", engine()});
  constexpr int64_t rows = 2097153;
  // The reshapes keep the zeros from being folded into the softmax, so both tensors are really stored.
  const Tensor zeros =
      reshape(mapAs({DType::f32, {rows * 1024}}, [] { return indexAlong(-1) < 0; }), {rows, 1024});
  EXPECT_THAT(evaluate({slice(softmax(zeros), 0, rows - 1, rows)})[0].toVector(), Each(1.0F / 1024));
}

TEST_P(Layers, NoSamplesGiveAnEmptyResult) {
  const auto model = modelOf({"engine=" + engine()}, {"fully_connected|input_shape=27|unit=3"});
  EXPECT_EQ(model->inference({Array(DType::f32, {0, 27})})[0].shape(), (Dims{0, 1, 1, 3}));
}

TEST_P(Layers, InputScalesAndStandardizes) {
  EXPECT_THAT(apply(engine(), "input|input_shape=2|normalization=true", floats({2, 2}, {1, 2, 3, 5})),
              isNear({0, 0.25, 0.5, 1}));
  EXPECT_THAT(apply(engine(), "input|input_shape=2|normalization=true", floats({1, 2}, {7, 7})),
              isNear({0, 0}));
  EXPECT_THAT(
      apply(engine(), "input|input_shape=3|standardization=true", floats({2, 3}, {1, 3, 5, 0.1, 0.1, 0.1})),
      isNear({-1.2247449, 0, 1.2247449, 0, 0, 0}));
}

TEST_P(Layers, DropoutDrawsTheSameMasksOnEveryEngineAndNewOnesEachStep) {
  const auto masks = [](const std::string& on) {
    const auto model =
        modelOf({"engine=" + on, "seed=3"}, {"dropout|input_shape=10:10:100|dropout_rate=0.25"});
    Runner& runner = model->runner();
    const SiteScope scope(runner.network.home());
    const Tensor y = runner.network.trace({full({DType::f32, {2, 10, 10, 100}}, 3)}, true).outputs[0][0];
    Plan plan(runner.runtime, {.outputs = {y}});
    std::vector<std::vector<float>> results;
    for (const int64_t step : {0, 1}) {
      runner.write(runner.network.step(), Array({}, std::vector{step}));
      plan.run();
      results.push_back(fetch(plan, 0, y.type()).toVector());
    }
    return results;
  };
  const auto ours = masks(engine());
  EXPECT_EQ(ours, masks("reference"));
  EXPECT_NEAR(std::ranges::count(ours[0], 0.0F), 5000, 250);
  EXPECT_NEAR(meanAndDeviation(ours[0]).first, 3, 0.05);
  int droppedTwice = 0;
  for (size_t i = 0; i < ours[0].size(); ++i) droppedTwice += ours[0][i] == 0 && ours[1][i] == 0 ? 1 : 0;
  EXPECT_NEAR(droppedTwice, 1250, 140);
}

TEST_P(Layers, IdsAreNotPixelsAndOneOutOfRangeIsAnError) {
  const auto model =
      modelOf({"engine=" + engine()}, {"input|input_shape=2", "embedding|name=words|in_dim=3|out_dim=1"});
  model->setWeight("words:embedding", floats({3}, {10, 20, 30}));
  for (const float bad : {3.0F, -1.0F, NAN}) {
    EXPECT_TRUE(refuses([&] { model->inference({floats({1, 2}, {0, bad})}); }, {"[words]", "from 0 to 2"}));
  }
  EXPECT_THAT(model->inference({Array({1, 2}, std::vector<uint8_t>{2, 1})})[0].toVector(),
              ElementsAre(30, 20));
}

TEST(Attention, AFullyMaskedRowStaysFiniteInBf16) {
  const auto model =
      modelOf({"precision=bf16"}, {"multi_head_attention|input_shape=1:2:2,1:2:2,1:2:2,1:2:2"});
  const Array x = randomFloats({1, 1, 2, 2}, 1);
  const float lowest = std::numeric_limits<float>::lowest();
  for (const float y :
       model->inference({x, x, x, floats({1, 1, 2, 2}, {0, lowest, lowest, lowest})})[0].toVector())
    EXPECT_TRUE(std::isfinite(y));
}

TEST(Gather, PicksAlongAnAxis) {
  const auto model = modelOf({}, {"gather|axis=3|input_shape=1:2:3,1:2:2"});
  EXPECT_THAT(model->inference({floats({1, 2, 3}, {1, 2, 3, 4, 5, 6}), floats({1, 2, 2}, {2, 0, 1, 1})})[0]
                  .toVector(),
              ElementsAre(3, 1, 5, 5));
}

/// The distinct outputs of a layer in training, over many copies of one sample for each input.
std::map<std::vector<float>, int> trainingOutputs(const std::string& layer, const Array& sample) {
  constexpr int64_t copies = 2000;
  const auto model = modelOf({}, {layer});
  Network& network = model->runner().network;
  const Tensor x = placeholder(sample.type());
  const Tensors inputs(network.inputFields().size(), broadcastTo(x, sample.shape().with(0, copies)));
  const std::vector<float> y =
      evaluate({network.trace(inputs, true).outputs[0][0]}, {{x, sample}})[0].toVector();
  std::map<std::vector<float>, int> counts;
  for (auto first = y.begin(); first != y.end(); first += sample.count())
    ++counts[{first, first + sample.count()}];
  return counts;
}

TEST(Augmentation, FlipsEachWayAsOftenAndOnlyInTraining) {
  const Array square = floats({1, 1, 2, 2}, {1, 2, 3, 4});
  auto counts = trainingOutputs("preprocess_flip|input_shape=1:2:2", square);
  for (const auto& flipped :
       std::vector<std::vector<float>>{{1, 2, 3, 4}, {2, 1, 4, 3}, {3, 4, 1, 2}, {4, 3, 2, 1}})
    EXPECT_NEAR(counts[flipped], 500, 80);
  EXPECT_NEAR(
      (trainingOutputs("preprocess_flip|input_shape=1:2:2|flip_direction=horizontal", square)[{2, 1, 4, 3}]),
      1000, 90);
  EXPECT_EQ(apply("cpu", "preprocess_flip|input_shape=1:2:2", square), square.toVector());
}

TEST(Augmentation, TranslatesUniformlyAndReflects) {
  std::vector<float> shifts;
  for (const auto& [row, count] : trainingOutputs("preprocess_translate|input_shape=8|random_translate=0.25",
                                                  floats({1, 1, 1, 8}, {0, 1, 2, 3, 4, 5, 6, 7}))) {
    const float shift = row[3] - 3;
    EXPECT_NEAR(row[4], 4 + shift, 1e-5);
    EXPECT_NEAR(row[0], std::max({shift, 0.0F, -1 - shift}), 1e-5);
    shifts.insert(shifts.end(), count, shift);
  }
  EXPECT_NEAR(meanAndDeviation(shifts).first, 0, 0.1);
  EXPECT_NEAR(meanAndDeviation(shifts).second, 2 / std::sqrt(3), 0.05);
}

TEST(Zoneout, KeepsOldStatesAtItsRate) {
  const std::string keys = "|input_shape=1,1,1|unit=1|name=cell";
  const Array state = floats({1, 1, 1, 1}, {0.5});
  auto counts = trainingOutputs("zoneout_lstmcell|hidden_state_zoneout_rate=0.25" + keys, state);
  EXPECT_NEAR(counts[{0.5}], 500, 80);
  counts.erase({0.5});
  EXPECT_THAT(counts.begin()->first, isNear(trainingOutputs("lstmcell" + keys, state).begin()->first));
}

TEST(Initializers, HaveNntrainersSpreads) {
  const double in = 40 * 9;
  const double out = 100 * 9;
  for (const auto& [name, deviation] :
       std::map<std::string, double>{{"lecun_normal", std::sqrt(1 / in)},
                                     {"lecun_uniform", std::sqrt(1 / in / 3)},
                                     {"he_normal", std::sqrt(2 / in)},
                                     {"he_uniform", std::sqrt(2 / in)},
                                     {"xavier_normal", std::sqrt(2 / (in + out))},
                                     {"xavier_uniform", std::sqrt(2 / (in + out))}}) {
    const auto model = modelOf(
        {}, {"conv2d|name=c|input_shape=40:3:3|filters=100|kernel_size=3,3|weight_initializer=" + name});
    const auto [mean, measured] = meanAndDeviation(model->getWeight("c:filter").toVector());
    EXPECT_NEAR(mean, 0, deviation / 50) << name;
    EXPECT_NEAR(measured, deviation, deviation / 50) << name;
  }
  const auto model =
      modelOf({}, {"fully_connected|name=fc|input_shape=200|unit=50|weight_initializer=he_normal"});
  EXPECT_NEAR(meanAndDeviation(model->getWeight("fc:weight").toVector()).second, 0.1, 0.003);
}

TEST(Initializers, DependOnTheSeedAndTheName) {
  const auto weights = [](const std::string& seed, const std::string& name) {
    return allWeights(*modelOf({"seed=" + seed}, {"fully_connected|input_shape=4|unit=4|name=" + name}));
  };
  EXPECT_EQ(weights("1", "a"), weights("1", "a"));
  EXPECT_NE(weights("1", "a"), weights("2", "a"));
  EXPECT_NE(weights("1", "a"), weights("1", "b"));
}

TEST(Properties, RefuseWhatTheyCannotReadWhole) {
  const auto set = [](const std::string& type, const std::string& setting) {
    return [=] { createLayer(type, {setting}); };
  };
  EXPECT_TRUE(refuses(set("fully_connected", "unit=30x"), {"unit = 30x", "whole number"}));
  EXPECT_TRUE(refuses(set("fully_connected", "unit=1e3"), {"whole number"}));
  EXPECT_TRUE(refuses(set("fully_connected", "unit=0"), {"at least 1"}));
  EXPECT_TRUE(refuses(set("fully_connected", "unti=3"), {"no key 'unti'", "did you mean 'unit'?"}));
  EXPECT_TRUE(refuses(set("fully_connected", "activation=rleu"), {"did you mean 'relu'?"}));
  EXPECT_TRUE(refuses(set("dropout", "dropout_rate=0,5"), {"point"}));
  EXPECT_TRUE(refuses(set("dropout", "dropout_rate=nan"), {"expected a number"}));
  EXPECT_TRUE(refuses(set("conv2d", "kernel_size=3"), {"two whole numbers"}));
  EXPECT_TRUE(refuses(set("conv2d", "padding=1,2,3"), {"top,bottom,left,right"}));
  EXPECT_TRUE(refuses(set("input", "input_shape=1:0:3"), {"shape"}));
  EXPECT_TRUE(refuses(set("convv2d", ""), {"did you mean 'conv2d'?"}));
  EXPECT_EQ(createLayer("Conv2D", {"Stride = [2, 3] | Padding=SAME"})->getProperty("stride"), "[2, 3]");
}

}  // namespace
}  // namespace trestle::test
