// What a training step does beyond plain descent: loss scaling, accumulation, and rates from the host.
#include <cfloat>
#include <numeric>

#include "model/inspect.h"
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;

TRESTLE_ON_EVERY_ENGINE(Steps);

std::vector<StepStats> stepsOf(Model& model, const std::vector<std::string>& properties = {}) {
  std::vector<StepStats> all;
  model.train(properties, {.steps = [&](const std::vector<StepStats>& steps) {
                all.insert(all.end(), steps.begin(), steps.end());
              }});
  return all;
}

template <class T>
std::vector<T> column(const std::vector<StepStats>& steps, T StepStats::* member) {
  std::vector<T> values;
  values.reserve(steps.size());
  for (const StepStats& stats : steps) values.push_back(stats.*member);
  return values;
}

/// y = w x from w = 1, with one sample and a label of 0, so an epoch is a step.
std::unique_ptr<Model> oneWeight(const std::string& settings, const std::string& optimizer, float x = 1) {
  auto model =
      modelOf({"loss=mse", settings},
              {"fully_connected|name=fc|input_shape=1|unit=1|disable_bias=true|weight_initializer=ones"});
  model->setOptimizer(createOptimizer("sgd", {optimizer}));
  model->setDataset(DatasetMode::train, createDataset({floats({1, 1}, {x})}, {floats({1, 1}, {0})}));
  return model;
}

void schedule(Model& model, std::shared_ptr<LearningRateScheduler> scheduler,
              const std::string& settings = "") {
  const std::shared_ptr<Optimizer> sgd = createOptimizer("sgd", {settings});
  sgd->setLearningRateScheduler(std::move(scheduler));
  model.setOptimizer(sgd);
}

TEST_P(Steps, TheLossScaleHalvesOnOverflowAndDoublesAfterGoodSteps) {
  // The gradient is twice the scale, and fp16 ends below 65536.
  const auto model =
      oneWeight("precision=fp16|epochs=9|loss_scale_steps=3|engine=" + engine(), "learning_rate=0");
  const std::vector<StepStats> steps = stepsOf(*model);
  EXPECT_THAT(column(steps, &StepStats::lossScale),
              ElementsAre(65536, 32768, 16384, 16384, 16384, 32768, 16384, 16384, 16384));
  EXPECT_THAT(column(steps, &StepStats::gradientNorm),
              ElementsAre(HUGE_VAL, HUGE_VAL, 2, 2, 2, HUGE_VAL, 2, 2, 2));
  EXPECT_EQ(stepsOf(*model).at(0).lossScale, 65536) << "a new run starts afresh";
}

TEST_P(Steps, TheLossScaleRescuesAGradientTooSmallForFp16) {
  const auto norm = [&](const std::string& scale) {
    const auto model =
        oneWeight("precision=fp16|engine=" + engine() + "|loss_scale=" + scale, "learning_rate=0", 0x1p-14F);
    return stepsOf(*model).at(0).gradientNorm;
  };
  EXPECT_EQ(norm("1"), 0);
  EXPECT_EQ(norm("65536"), 0x1p-27);
}

TEST_P(Steps, ASkippedStepLeavesNoTrace) {
  const auto train = [&](double scale, int64_t epochs) {
    auto model = modelOf({"loss=mse|batch_size=6|precision=fp16|deterministic=true|engine=" + engine(),
                          fmt::format("loss_scale={}|epochs={}", scale, epochs)},
                         {"fully_connected|input_shape=4|unit=5", "batch_normalization|activation=tanh",
                          "fully_connected|unit=2"});
    model->setOptimizer(createOptimizer("adamw", {"learning_rate=0.01|weight_decay=0.1"}));
    const std::shared_ptr<Dataset> data = createDataset({randomFloats({6, 4}, 1)}, {randomFloats({6, 2}, 2)});
    data->setProperty({"shuffle=false"});
    model->setDataset(DatasetMode::train, data);
    const std::vector<StepStats> steps = stepsOf(*model);
    return std::pair(steps, allWeights(*model));
  };
  const std::vector<StepStats> steps = train(0x1p24, 20).first;
  const auto good =
      std::ranges::find_if(steps, [](const StepStats& stats) { return std::isfinite(stats.gradientNorm); });
  ASSERT_NE(good, steps.end());
  ASSERT_GT(good->step, 3);
  EXPECT_EQ(train(0x1p24, good->step + 2).second, train(good->lossScale.value_or(0), 3).second);
}

TEST_P(Steps, Fp16StillStopsWhenItDiverges) {
  const std::string settings = "precision=fp16|epochs=99|engine=" + engine();
  for (const float x : {NAN, 1e5F}) {
    const auto model = oneWeight(settings, "learning_rate=0.1", x);
    EXPECT_TRUE(refuses<Error>([&] { model->train(); }, {"epoch 1", "the loss is NaN", "bf16"}));
    EXPECT_THAT(allWeights(*model), ElementsAre(1));
  }
  // The root of 0 is finite, and its slope is not.
  const auto root = oneWeight(settings, "learning_rate=0.1", 0);
  root->addLayer(createLayer("pow", {"exponent=0.5"}));
  EXPECT_TRUE(refuses<Error>([&] { root->train(); }, {"epoch 30", "the gradients are NaN"}));
}

TEST(TensorType, MapsOntoPrecisionOrIsRefusedByName) {
  const auto scales = [](const std::string& settings) {
    return stepsOf(*oneWeight(settings + "|loss_scale=8", "")).at(0).lossScale.has_value();
  };
  for (const std::string type : {"FP16-FP16", "FP32-FP16", "FP16-FP32"})
    EXPECT_TRUE(scales("model_tensor_type=" + type));
  EXPECT_FALSE(scales("model_tensor_type=FP32-FP32"));
  EXPECT_FALSE(scales("model_tensor_type=FP16-FP16|precision=fp32"));
  for (const std::string type : {"QINT4-FP16", "UINT8-UINT16", "BCQ-FP32", "Q4_K-FP32"})
    EXPECT_TRUE(refuses([&] { createModel({"model_tensor_type=" + type}); }, {type, "quantised"}));
  EXPECT_TRUE(refuses([] { createLayer("fully_connected", {"weight_dtype=Q6_K"}); }, {"Q6_K", "quantised"}));
}

TEST(LossScale, ACheckpointWithoutOneResumesWithItsOptimizerState) {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / "fp32.safetensors";
  oneWeight("save_path=" + path.string(), "learning_rate=0.125|momentum=0.5")->train();
  const auto model = oneWeight("precision=fp16|loss_scale=64", "learning_rate=0.125|momentum=0.5");
  model->load(path);
  EXPECT_THAT(column(stepsOf(*model, {"continue_train=true|epochs=2"}), &StepStats::lossScale),
              ElementsAre(64));
  EXPECT_THAT(allWeights(*model), ElementsAre(0.75 - (0.125 * (1 + 1.5))));
}

TEST_P(Steps, AccumulatedBatchesEqualOneLargeBatch) {
  const auto train = [&](int batch, int batches, const std::string& precision) {
    auto model =
        modelOf({"loss=cross|epochs=2|clip_grad_by_norm=0.5|loss_scale=64|engine=" + engine(),
                 fmt::format("batch_size={}|accumulate_batches={}|precision={}", batch, batches, precision)},
                {"fully_connected|input_shape=5|unit=8|activation=tanh|weight_regularizer=l2norm|"
                 "weight_regularizer_constant=0.01",
                 "dropout|dropout_rate=0.3", "fully_connected|unit=3|activation=softmax"});
    model->setOptimizer(createOptimizer(
        "adam", {"learning_rate=0.05|epsilon=0.001|decay_rate=0.5|decay_steps=3|warmup_steps=2"}));
    model->setDataset(DatasetMode::train, createDataset("random", {"samples=29"}));
    std::vector<float> figures;
    for (const StepStats& stats : stepsOf(*model)) {
      for (const double figure : {stats.loss, stats.learningRate, stats.gradientNorm})
        figures.push_back(static_cast<float>(figure));
    }
    for (const float weight : allWeights(*model)) figures.push_back(weight);
    return figures;
  };
  // The last step has 5 samples: as 4 and 1, or in a single short batch.
  const std::vector<float> expected = train(12, 1, "fp32");
  EXPECT_THAT(train(4, 3, "fp32"), isNear(expected));
  EXPECT_THAT(train(6, 2, "fp32"), isNear(expected));
  EXPECT_THAT(train(4, 3, "fp16"), isNear(expected, 3e-3F));
}

TEST_P(Steps, AccumulationWeighsTheTokensOfShortAndLongSequencesEvenly) {
  Array labels(DType::f32, {2, 90, 3});
  for (int token = 0; token < 180; ++token) {
    if (token < 7 || token >= 90) labels.values<float>()[(token * 3) + (token % 3)] = 1;
  }
  const auto change = [&](const std::string& settings) {
    const auto model =
        modelOf({"loss=cross|engine=" + engine(), settings},
                {"fully_connected|input_shape=90:4|unit=3|activation=softmax|weight_initializer=zeros"});
    model->setOptimizer(createOptimizer("sgd", {"learning_rate=1"}));
    model->setDataset(DatasetMode::train, createDataset({randomFloats({2, 90, 4}, 1)}, {labels}));
    model->train();
    return allWeights(*model);
  };
  const std::vector<float> expected = change("batch_size=2");
  // From zeros each class has a third, and the first has 33 of the 97 tokens.
  EXPECT_NEAR(expected.at(12), (33 - (97.0 / 3)) / 2, 1e-5);
  EXPECT_THAT(change("batch_size=1|accumulate_batches=2"), isNear(expected));
}

TEST_P(Steps, AFunctionGivesEachStepItsRate) {
  const auto model = oneWeight("epochs=2|engine=" + engine(), "");
  model->setDataset(DatasetMode::train, createDataset({floats({2, 1}, {1, 1})}, {floats({2, 1}, {0, 0})}));
  const std::vector rates{0.5, 0.25, 0.25, 0.125};
  std::vector<int64_t> asked;
  schedule(*model,
           createLearningRateScheduler([&](int64_t step) { return rates.at(asked.emplace_back(step)); }),
           "warmup_steps=2");
  EXPECT_THAT(column(stepsOf(*model), &StepStats::learningRate), ElementsAre(0.25, 0.25, 0.25, 0.125));
  EXPECT_THAT(asked, ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(allWeights(*model), ElementsAre(0.125 * 0.75));
}

TEST(FunctionSchedule, RefusesABadRateAndIsNotLostInACheckpoint) {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / "m.safetensors";
  const auto model = oneWeight("epochs=3|save_path=" + path.string(), "");
  schedule(*model, createLearningRateScheduler([](int64_t step) { return step < 2 ? 0.25 : NAN; }));
  EXPECT_TRUE(refuses([&] { model->train(); }, {"nan", "step 2"}));

  const auto opened = createModel();
  opened->loadFromConfig(path);
  EXPECT_THAT(allWeights(*opened), ElementsAre(0.25));
  EXPECT_GT(summarize(*opened).memoryBytes, 0);
  opened->setDataset(DatasetMode::train, model->dataset(DatasetMode::train));
  EXPECT_TRUE(refuses([&] { opened->train(); }, {"C++ function"}));
}

TEST(Plateau, DropsTheRateAndRemembersAcrossAResume) {
  const auto make = [](const std::string& settings) {
    auto model = oneWeight(settings, "");
    schedule(*model, createLearningRateScheduler(
                         "plateau", {"learning_rate=0.25|decay_rate=0.5|patience=1|min_learning_rate=0.05"}));
    EXPECT_TRUE(refuses([&] { model->train(); }, {"[valid_set]"}));
    // The weight halves at each of the first steps, and is nearest to this label after two.
    model->setDataset(DatasetMode::valid, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {0.25})}));
    return model;
  };
  const std::vector<double> expected{0.25, 0.25, 0.25, 0.25, 0.125, 0.125, 0.0625, 0.0625, 0.05F};
  for (int epochs = 1; epochs < 9; ++epochs) {
    const TempDir folder;
    const std::filesystem::path path = folder.path() / "m.safetensors";
    std::vector<double> rates =
        column(stepsOf(*make(fmt::format("epochs={}|save_path={}", epochs, path.string()))),
               &StepStats::learningRate);
    const auto resumed = make("epochs=9|continue_train=true");
    resumed->load(path);
    for (const EpochStats& stats : resumed->train()) rates.push_back(stats.learningRate);
    EXPECT_EQ(rates, expected) << "resumed after " << epochs;
  }
}

TEST_P(Steps, EveryStepOfALongEpochIsReportedOnce) {
  constexpr int count = 1300;
  std::vector<float> inputs(count);
  std::iota(inputs.begin(), inputs.end(), 1);
  const auto model = oneWeight("engine=" + engine(), "learning_rate=0");
  const std::shared_ptr<Dataset> data =
      createDataset({floats({count, 1}, inputs)}, {Array(DType::f32, {count, 1})});
  data->setProperty({"shuffle=false"});
  model->setDataset(DatasetMode::train, data);
  const std::vector<StepStats> steps = stepsOf(*model);
  ASSERT_EQ(steps.size(), count);
  for (int64_t step = 1; const StepStats& stats : steps) {
    ASSERT_EQ(stats.step, step);
    ASSERT_EQ(stats.loss, step * step);
    ++step;
  }
}

TEST_P(Steps, CentroidsAreTheMeansOfTheirClassesAndAnUnseenClassNeverWins) {
  const auto model = modelOf({"batch_size=2|epochs=2|engine=" + engine()},
                             {"centroid_knn|name=knn|input_shape=2:1:1|num_class=3|trainable=false"});
  model->setOptimizer(createOptimizer("sgd"));
  const std::shared_ptr<Dataset> data = createDataset({floats({5, 2}, {2, 3, 4, 5, 3, 4, -5, 10, -7, 6})},
                                                      {Array({5}, std::vector{0, 0, 0, 2, 2})});
  model->setDataset(DatasetMode::train, data);
  model->setDataset(DatasetMode::valid, data);
  EXPECT_EQ(model->train().back().valid->accuracy, 1);
  EXPECT_THAT(allWeights(*model), isNear({3, 4, 0, 0, -6, 8, 6, 0, 4}));
  EXPECT_THAT(model->inference({floats({1, 2}, {0, 0})})[0].toVector(), isNear({-5, -FLT_MAX, -10}));
}

TEST_P(Steps, ConstantDerivativeSendsBackOnes) {
  const auto model =
      modelOf({"batch_size=2|engine=" + engine()},
              {"fully_connected|input_shape=1|unit=2|weight_initializer=zeros", "constant_derivative"});
  model->setOptimizer(createOptimizer("sgd", {"learning_rate=1"}));
  model->setDataset(DatasetMode::train, createDataset({floats({2, 1}, {3, 4})}, {randomFloats({2, 2}, 1)}));
  EXPECT_EQ(model->train().at(0).train.loss, 1);
  EXPECT_THAT(allWeights(*model), ElementsAre(-7, -7, -2, -2));
}

TEST(Ids, AreCheckedEvenIfOnlyInferenceReadsThem) {
  class Rounding final : public Layer {
    Tensors forward(Pass& pass, const Tensors& inputs) const override {
      return pass.training() ? inputs : Tensors{pass.ids(inputs[0], 4)};
    }
  };
  const auto model = modelOf({}, {"input|input_shape=2"});
  const auto layer = std::make_shared<Rounding>();
  layer->setProperty({"name=rounding"});
  model->addLayer(layer);
  EXPECT_THAT(model->inference({floats({1, 2}, {1.5, 3})})[0].toVector(), ElementsAre(1, 3));
  EXPECT_THAT([&] { model->inference({floats({1, 2}, {1, 4})}); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("a whole number from 0 to 3")));
}

}  // namespace
}  // namespace trestle::test
