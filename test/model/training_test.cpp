#include <thread>

#include "formats/file.h"
#include "formats/npy.h"
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"
#include "test/support/remote.h"

namespace trestle::test {
namespace {

/// A residual network with every kind of state: moving statistics, dropout masks, moments and a schedule.
std::unique_ptr<Model> residualNet(const std::vector<std::string>& engines,
                                   const std::string& settings = "") {
  std::vector<std::string> layers{
      "conv2d|name=stem|input_shape=2:6:6|filters=8|kernel_size=3,3|padding=same|activation=relu",
      "conv2d|filters=8|kernel_size=3,3|padding=same|disable_bias=true",
      "batch_normalization|name=bn|activation=tanh",
      "addition|input_layers=stem,bn",
      "pooling2d|pooling=max|pool_size=2,2|stride=2,2|flatten=true",
      "dropout|dropout_rate=0.2",
      "fully_connected|unit=16|activation=gelu",
      "rmsnorm",
      "fully_connected|unit=3|activation=softmax"};
  for (size_t i = 0; i < layers.size(); ++i) layers[i] += "|engine=" + engines[i % engines.size()];
  auto model =
      modelOf({"loss=cross|batch_size=8|epochs=3|clip_grad_by_norm=1|deterministic=true", settings}, layers);
  model->setOptimizer(
      createOptimizer("adam", {"learning_rate=0.01|epsilon=0.001|decay_rate=0.5|decay_steps=7"}));
  model->setDataset(DatasetMode::train, createDataset("random", {"samples=21"}));
  model->setDataset(DatasetMode::valid, createDataset("random", {"samples=10"}));
  return model;
}

std::vector<float> trainedWeights(const std::vector<std::string>& engines, const std::string& settings = "") {
  const auto model = residualNet(engines, settings);
  model->train();
  return allWeights(*model);
}

TRESTLE_ON_EVERY_ENGINE(Training);

TEST_P(Training, AlternatingEnginesMatchTheCpu) {
  const std::vector<float> expected = trainedWeights({"cpu"});
  EXPECT_THAT(expected, ::testing::Not(isNear(allWeights(*residualNet({"cpu"})), 1e-2F)));
  EXPECT_THAT(trainedWeights({engine()}), isNear(expected));
  EXPECT_THAT(trainedWeights({"cpu", engine()}), isNear(expected));
  EXPECT_THAT(trainedWeights({engine(), "cpu"}), isNear(expected));
  EXPECT_THAT(trainedWeights({engine(), remoteEngine(), remoteEngine()}), isNear(expected));
}

TEST_P(Training, ReducedPrecisionStaysNearFullPrecision) {
  const double expected = residualNet({"cpu"})->train().back().train.loss;
  EXPECT_NEAR(residualNet({engine()}, "precision=tf32")->train().back().train.loss, expected, 0.01);
  for (const std::string settings : {"precision=bf16", "precision=fp16|loss_scale=256"}) {
    const double narrow = residualNet({engine()}, settings)->train().back().train.loss;
    EXPECT_NEAR(narrow, expected, 0.05) << settings;
    EXPECT_NE(narrow, expected) << settings;
  }
}

TEST_P(Training, ScalingAndAccumulationCrossEngines) {
  const std::string settings = "precision=fp16|loss_scale=256|accumulate_batches=2";
  EXPECT_THAT(trainedWeights({engine(), "cpu"}, settings),
              isNear(trainedWeights({"cpu"}, "accumulate_batches=2"), 0.02F));
}

TEST_P(Training, AResumedRunGivesTheSameBits) {
  for (const std::string precision : {"precision=fp32", "precision=bf16"}) {
    for (const char* name : {"half.safetensors", "half.bin"}) {
      const TempDir folder;
      residualNet({engine()}, precision)->train({"save_path=" + (folder.path() / name).string()});
      const auto resumed = residualNet({engine()}, precision);
      resumed->load(folder.path() / name);
      EXPECT_EQ(resumed->train({"epochs=6", "continue_train=true"}).size(), 3);
      EXPECT_EQ(allWeights(*resumed), trainedWeights({engine()}, precision + "|epochs=6"))
          << precision << " " << name;
    }
  }
}

TEST_P(Training, TwoModelsTrainInTwoThreads) {
  std::vector<float> other;
  std::jthread thread([&] { other = trainedWeights({engine()}, "seed=1"); });
  const std::vector<float> own = trainedWeights({engine()}, "seed=2");
  thread.join();
  EXPECT_EQ(other, trainedWeights({engine()}, "seed=1"));
  EXPECT_EQ(own, trainedWeights({engine()}, "seed=2"));
}

TEST_P(Training, TheShortLastBatchCountsForItsSize) {
  for (const std::string batch : {"1", "2", "8"}) {
    const auto model =
        modelOf({"engine=" + engine(), "loss=mse", "batch_size=" + batch}, {"input|input_shape=1"});
    const std::shared_ptr<Dataset> data =
        createDataset({floats({5, 1}, {0, 0, 0, 0, 5})}, {Array(DType::f32, {5, 1})});
    model->setOptimizer(createOptimizer("sgd"));
    model->setDataset(DatasetMode::train, data);
    model->setDataset(DatasetMode::valid, data);
    const EpochStats stats = model->train().at(0);
    EXPECT_DOUBLE_EQ(stats.train.loss, 5);
    EXPECT_DOUBLE_EQ(stats.valid->loss, 5);
    EXPECT_EQ(stats.valid->samples, 5);
    EXPECT_FALSE(stats.valid->accuracy);
  }
}

TEST_P(Training, SumsStayExactOverManySteps) {
  const auto model = modelOf({"engine=" + engine(), "loss=mse"}, {"input|input_shape=2"});
  model->setDataset(DatasetMode::test, createDataset({floats({1500, 2}, std::vector<float>(3000, 3))},
                                                     {Array(DType::f32, {1500, 2})}));
  const RunStats stats = model->evaluate(DatasetMode::test);
  EXPECT_EQ(stats.loss, 9);
  EXPECT_EQ(stats.meanAbsoluteError, 3);
  EXPECT_EQ(stats.rootMeanSquaredError, 3);
  EXPECT_FALSE(stats.accuracy);
}

TEST_P(Training, OneSigmoidOutputIsScoredAtAHalf) {
  for (const std::string loss : {"cross", "mse"}) {
    const auto model = modelOf({"engine=" + engine(), "loss=" + loss, "batch_size=3"},
                               {"input|input_shape=1|activation=sigmoid"});
    model->setDataset(DatasetMode::test,
                      createDataset({floats({4, 1}, {-2, -0.1, 0.1, 2})}, {floats({4, 1}, {0, 1, 1, 1})}));
    EXPECT_EQ(model->evaluate(DatasetMode::test).accuracy, 0.75);
  }
}

TEST_P(Training, ANanStopsTheRunAndKeepsTheLastGoodCheckpoint) {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / "model.safetensors";
  const auto model =
      modelOf({"engine=" + engine(), "loss=mse|batch_size=16|save_path=" + path.string()},
              {"fully_connected|input_shape=16|unit=16|activation=relu", "fully_connected|unit=1"});
  model->setOptimizer(createOptimizer("adam"));
  Array inputs = randomFloats({64, 16}, 1);
  model->setDataset(DatasetMode::train, createDataset({inputs}, {randomFloats({64, 1}, 2)}));
  model->train();
  const std::string good = readFile(path, 1 << 20);

  inputs.values<float>()[100] = NAN;
  model->setDataset(DatasetMode::train, createDataset({inputs}, {randomFloats({64, 1}, 2)}));
  EXPECT_TRUE(refuses<Error>([&] { model->train({"epochs=5|continue_train=true"}); }, {"epoch 2", "NaN"}));
  EXPECT_EQ(readFile(path, 1 << 20), good);
}

TEST_P(Training, RepeatsWhatNntrainerComputed) {
  if (!exists(sharedDir() / "nntrainer" / "interop")) GTEST_SKIP() << "nntrainer's runs are not in ../shared";
  for (const char* name : {"mlp", "conv_bn", "residual", "embedding_gru"}) {
    SCOPED_TRACE(name);
    const std::filesystem::path from = sharedDir() / "nntrainer" / "interop" / name;
    const auto open = [&](const std::filesystem::path& weights) {
      auto model = createModel();
      model->loadFromConfig(from / "model.ini", {"model.engine=" + engine()});
      model->load(weights);
      return model;
    };
    const auto model = open(from / "start.bin");
    const Array input = readNpy(from / "input.npy");
    EXPECT_THAT(model->inference({input})[0].toVector(), isNear(readNpy(from / "output.npy").toVector()));

    const TempDir folder;
    model->setDataset(DatasetMode::train, createDataset({input}, {readNpy(from / "label.npy")}));
    model->train({"save_path=" + (folder.path() / "ours.bin").string()});
    EXPECT_THAT(model->inference({input})[0].toVector(),
                isNear(readNpy(from / "trained_output.npy").toVector()));
    EXPECT_THAT(allWeights(*open(folder.path() / "ours.bin")),
                isNear(allWeights(*open(from / "trained.bin"))));
    EXPECT_EQ(file_size(folder.path() / "ours.bin"), file_size(from / "checkpoint.bin"));
  }
}

TEST(Stopping, AfterAnyStepResumesToTheSameBits) {
  // Each has three steps to an epoch. In fp16 some are skipped, and the scale rises and falls.
  for (const std::string settings : {"", "batch_size=3|accumulate_batches=3",
                                     "batch_size=4|accumulate_batches=2|precision=fp16|loss_scale_steps=2"}) {
    const std::vector<float> expected = trainedWeights({"cpu"}, settings);
    for (int steps = 1; steps <= 9; ++steps) {
      const TempDir folder;
      const std::filesystem::path path = folder.path() / "run.safetensors";
      int taken = 0;
      const size_t epochs =
          residualNet({"cpu"}, settings)
              ->train({"save_path=" + path.string()}, {.stop = [&] { return ++taken == steps; }})
              .size();
      EXPECT_EQ(taken, steps);
      EXPECT_EQ(epochs, steps / 3);
      const auto resumed = residualNet({"cpu"}, settings);
      resumed->load(path);
      resumed->train({"continue_train=true"});
      EXPECT_EQ(allWeights(*resumed), expected) << settings << " after " << steps << " steps";
    }
  }
}

TEST(Stopping, AFailureLosesOnlyTheStepsSinceTheLastSave) {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / "run.safetensors";
  int taken = 0;
  const auto fail = [&] { return ++taken == 5 ? throw Error("power cut") : false; };
  const auto model = residualNet({"cpu"}, "save_steps=2|save_path=" + path.string());
  EXPECT_TRUE(refuses<Error>([&] { model->train({}, {.stop = fail}); }, {"power cut"}));
  model->load(path);
  EXPECT_EQ(model->train({"continue_train=true"}).at(0).train.samples, 21 - 8);
  EXPECT_EQ(allWeights(*model), trainedWeights({"cpu"}));
  EXPECT_TRUE(refuses([&] { model->train({"save_path=" + (folder.path() / "run.bin").string()}); },
                      {"save_steps", ".bin"}));
}

TEST(Stopping, BetweenTheTwoSavesOfAnEpochLeavesNoFileBehind) {
  const TempDir folder;
  const std::string best = "save_best_path=" + (folder.path() / "best.safetensors").string();
  residualNet({"cpu"})->train({"epochs=1", best});
  residualNet({"cpu"})->train({"epochs=1|continue_train=true", best});
  EXPECT_FALSE(exists(folder.path() / "best.1.safetensors"));
}

TEST(Stopping, PatienceCountsEpochsSinceTheBest) {
  // Each epoch halves the weight, and the validation label is nearest to it after two.
  const auto model =
      modelOf({"loss=mse|epochs=50|patience=3"},
              {"fully_connected|input_shape=1|unit=1|disable_bias=true|weight_initializer=ones"});
  model->setOptimizer(createOptimizer("sgd", {"learning_rate=0.25"}));
  model->setDataset(DatasetMode::train, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {0})}));
  EXPECT_TRUE(refuses([&] { model->train(); }, {"patience", "[valid_set]"}));
  model->setDataset(DatasetMode::valid, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {0.25})}));
  EXPECT_EQ(model->train().size(), 5);
  EXPECT_TRUE(model->train({"continue_train=true"}).empty());
}

TEST(Accuracy, FollowsWhatTheLabelsAre) {
  const auto accuracy = [](const std::vector<float>& labels) {
    const auto model = modelOf({"loss=cross"}, {"input|input_shape=2|activation=sigmoid"});
    model->setDataset(DatasetMode::test,
                      createDataset({floats({3, 2}, {1, 2, -1, -2, 3, -3})}, {floats({3, 2}, labels)}));
    return model->evaluate(DatasetMode::test).accuracy;
  };
  EXPECT_EQ(accuracy({0, 1, 1, 0, 1, 0}), 1) << "one-hot: the largest output";
  EXPECT_EQ(accuracy({1, 1, 0, 0, 1, 1}), 2.0 / 3) << "several labels: every output at 0.5";
  EXPECT_FALSE(accuracy({0.2, 1, 0, 0, 1, 0})) << "not classes";
}

TEST(Accuracy, LeavesOutRowsWithNoLabel) {
  const auto model = modelOf({"loss=cross"}, {"input|input_shape=4:2|activation=softmax"});
  model->setDataset(DatasetMode::test, createDataset({floats({1, 4, 2}, {1, 0, 1, 0, 1, 0, 1, 0})},
                                                     {floats({1, 4, 2}, {1, 0, 0, 1, 0, 0, 0, 0})}));
  EXPECT_EQ(model->evaluate(DatasetMode::test).accuracy, 0.5);
}

TEST(Callbacks, MayEvaluateInTheMiddleOfAnEpoch) {
  const auto model = modelOf({"loss=mse"}, {"input|input_shape=1"});
  model->setOptimizer(createOptimizer("sgd"));
  constexpr int count = 1 << 22;  // Long enough for progress to be reported.
  model->setDataset(DatasetMode::train, createDataset({floats({count, 1}, std::vector<float>(count, 2))},
                                                      {Array(DType::f32, {count, 1})}));
  model->setDataset(DatasetMode::test, createDataset({floats({1, 1}, {1000})}, {floats({1, 1}, {0})}));
  int reports = 0;
  const auto progress = [&](const EpochStats& soFar, int64_t /*samples*/) {
    EXPECT_EQ(soFar.train.loss, 4);
    EXPECT_EQ(model->evaluate(DatasetMode::test).loss, 1e6);
    if (++reports == 2) throw Error("enough");
  };
  EXPECT_TRUE(refuses<Error>([&] { model->train({}, {progress}); }, {"enough"}));
}

TEST(SharedWeights, StatisticsAreUpdatedByEachUserInTurn) {
  const auto model = modelOf(
      {"loss=mse|batch_size=2"},
      {"input|name=x|input_shape=1", "batch_normalization|name=a|momentum=0.5",
       "batch_normalization|name=b|momentum=0.5|shared_from=a|input_layers=x", "addition|input_layers=a,b"});
  model->setOptimizer(createOptimizer("sgd"));
  model->setDataset(DatasetMode::train, createDataset({floats({2, 1}, {5, 5})}, {floats({2, 1}, {0, 0})}));
  model->train();
  EXPECT_EQ(model->getWeight("a:moving_mean").toVector()[0], 3.75);
}

TEST(Labels, InRawRecordsAreCheckedToo) {
  const TempDir folder;
  const std::vector<float> records{0.5, 7, 0};
  const auto file = folder.write("data", {reinterpret_cast<const char*>(records.data()), 12});
  const auto model = modelOf({"loss=cross"}, {"fully_connected|input_shape=1|unit=2|activation=softmax"});
  model->setDataset(DatasetMode::test, createDataset("file", {"path=" + file.string()}));
  EXPECT_TRUE(refuses([&] { model->evaluate(DatasetMode::test); }, {"the value 7", "from 0 to 1"}));
}

TEST(Labels, ThatDoNotFitAreRefusedWithBothShapes) {
  const auto model =
      modelOf({"loss=cross"}, {"fully_connected|name=out|input_shape=2|unit=3|activation=softmax"});
  model->setDataset(DatasetMode::test,
                    createDataset({Array(DType::f32, {4, 2})}, {Array(DType::f32, {4, 5})}));
  EXPECT_TRUE(refuses([&] { model->evaluate(DatasetMode::test); }, {"[4, 5]", "[out]", "1:1:3"}));
}

TEST(Optimizers, TakeANewRateBetweenRuns) {
  const auto model =
      modelOf({"loss=mse"},
              {"fully_connected|name=fc|input_shape=1|unit=1|disable_bias=true|weight_initializer=ones"});
  const std::shared_ptr<Optimizer> sgd = createOptimizer("sgd", {"learning_rate=0.25"});
  model->setOptimizer(sgd);
  model->setDataset(DatasetMode::train, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {0})}));
  model->train();
  sgd->setProperty({"learning_rate=0.125"});
  model->train();
  EXPECT_EQ(model->getWeight("fc:weight").toVector()[0], 0.375);
}

}  // namespace
}  // namespace trestle::test
