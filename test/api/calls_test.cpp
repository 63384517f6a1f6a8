// nntrainer's calls, where they could differ without a word.
#include <sstream>

#include "api/model.h"
#include "api/util_func.h"
#include "formats/ini.h"
#include "model/predict.h"
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

namespace nn = ml::train;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using enum ModelFormat;

static_assert(std::is_same_v<nn::Model, Model> && std::is_same_v<nn::Layer, Layer> &&
              std::is_same_v<nn::Optimizer, Optimizer> && std::is_same_v<nn::Dataset, Dataset>);

/// y = w x with w = 1, and one sample (1, 0): each epoch halves w.
std::unique_ptr<Model> halving(const std::string& settings = "") {
  auto model = nn::createModel(nn::ModelType::NEURAL_NET, {"loss=mse", settings});
  model->addLayer(
      nn::layer::FullyConnected({"name=fc|input_shape=1|unit=1|disable_bias=true|weight_initializer=ones"}));
  model->setOptimizer(nn::optimizer::SGD({"learning_rate = 0.25"}));
  model->setDataset(nn::DatasetModeType::MODE_TRAIN,
                    createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {0})}));
  return model;
}

std::unique_ptr<Model> convolution(const std::string& settings = "") {
  return modelOf({"loss=mse", settings}, {"conv2d|name=conv|input_shape=3:6:6|filters=4|kernel_size=3,3",
                                          "pooling2d|name=pool|pooling=global_average|flatten=true",
                                          "fully_connected|name=fc|unit=2"});
}

TEST(Calls, EveryNumberedLayerTypeIsMadeOrRefusedWithAReason) {
  for (int type = 0; type <= nn::LAYER_UPSAMPLE2D; ++type) {
    if (type == nn::LAYER_BACKBONE_NNSTREAMER || type == nn::LAYER_TENSOR) continue;
    EXPECT_NO_THROW(nn::createLayer(static_cast<nn::LayerType>(type))) << type;
  }
  EXPECT_EQ(nn::layer::ReLU()->getProperty("activation"), "relu");
  EXPECT_EQ(nn::loss::CrossEntropySoftmax()->getType(), "cross_softmax");
  EXPECT_EQ(nn::optimizer::learning_rate::Cosine()->getType(), "cosine");
  EXPECT_TRUE(refuses([] { nn::layer::BackboneTFLite({"model_path=x.tflite"}); }, {"ONNX", "backbone"}));
  EXPECT_TRUE(refuses([] { nn::layer::BackboneNNStreamer(); }, {"ONNX"}));
  EXPECT_TRUE(refuses([] { nn::layer::TimeDistLayer(); }, {"distribute"}));
  EXPECT_TRUE(refuses([] { nn::createLayer(nn::LAYER_UNKNOWN); }, {"999"}));
  EXPECT_TRUE(refuses([] { nn::createModel(nn::ModelType::KNN); }, {"NEURAL_NET"}));
}

TEST(Calls, AForeignBackboneInAFilePointsToOnnx) {
  const TempDir folder;
  for (const std::string key : {"backbone = net.tflite", "backbone = net.pb", "type = backbone_tflite"})
    EXPECT_TRUE(refuses([&] { modelFromIni(folder, "[body]\n" + key); }, {"model.ini:2", "ONNX"})) << key;
}

TEST(Calls, WithKeyMakesSettings) {
  EXPECT_EQ(nntrainer::withKey("learning_rate", 1e-7F), "learning_rate=1e-07");
  EXPECT_EQ(nntrainer::withKey("padding", "same"), "padding=same");
  EXPECT_EQ(nntrainer::withKey("stride", {2, 1}), "stride=2,1");
}

TEST(Calls, KeysWithNoEffectAreTakenUnlessTheyWouldChangeTheResult) {
  ::testing::internal::CaptureStderr();
  nn::createModel()->setProperty(
      {"fsu=true|fsu_path=/x|fsu_lookahead=2|memory_optimization=false|tensor_format=NCHW"});
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("fsu is ignored"), HasSubstr("fsu_path is"), HasSubstr("fsu_lookahead is")));
  EXPECT_TRUE(refuses([] { createModel({"tensor_format=NHWC"}); }, {"NCHW"}));
}

TEST(Calls, StatisticsAreInPercent) {
  auto model = modelOf({"loss=cross|batch_size=3|epochs=2"}, {"activation|input_shape=2|activation=softmax"});
  model->setOptimizer(nn::optimizer::Adam());
  const std::shared_ptr<Dataset> data =
      createDataset({floats({4, 2}, {1, 0, 1, 0, 0, 1, 0, 1})}, {Array({4}, std::vector{0, 0, 1, 0})});
  for (const auto mode : {DatasetMode::train, DatasetMode::valid, DatasetMode::test})
    EXPECT_EQ(model->setDataset(mode, data), ML_ERROR_NONE);
  EXPECT_EQ(model->train(), ML_ERROR_NONE);
  const float loss = std::log(1 + std::exp(1.0F)) - 0.75F;
  for (const nn::RunStats& stats : {model->getValidStats(), model->getTestStats()}) {
    EXPECT_EQ(stats.accuracy, 75);
    EXPECT_EQ(stats.num_correct_predictions, 3);
    EXPECT_EQ(stats.num_iterations, 2);
    EXPECT_EQ(stats.epoch_idx, 2);
    EXPECT_NEAR(stats.loss, loss, 1e-6);
  }
  EXPECT_NEAR(model->getTrainingLoss(), loss, 1e-6);
}

TEST(Calls, AStopThatAnEpochsCallbackDecidesOnTakesNoFurtherStep) {
  const auto model = halving("epochs=9");
  bool enough = false;
  const auto stop = [](void* flag) { return *static_cast<bool*>(flag); };
  const auto epoch = [&](void* flag) { *static_cast<bool*>(flag) = model->getCurrentEpoch() == 2; };
  EXPECT_EQ(model->train({}, stop, &enough, epoch, &enough), ML_ERROR_NONE);
  EXPECT_EQ(model->getWeight("fc:weight").toVector()[0], 0.25);
  EXPECT_EQ(model->getTrainingLoss(), 0.25);
  EXPECT_EQ(model->train({"epochs=1"}, {}).size(), 1);
}

TRESTLE_ON_EVERY_ENGINE(WeightPointers);

TEST_P(WeightPointers, FollowTrainingAndReachIt) {
  const auto model = halving("epochs=2|engine=" + engine());
  model->initialize();
  float* weight = model->layers()[0]->getWeights().at(0);
  *weight = 8;
  std::vector<float> seen;
  model->train({}, nullptr, nullptr, [&](void*) { seen.push_back((*weight)++); });
  EXPECT_THAT(seen, ElementsAre(4, 2.5));
  EXPECT_EQ(*weight, 3.5);
  *weight = 3;
  EXPECT_EQ(model->evaluate(DatasetMode::train).loss, 9);
  model->setWeight("fc:weight", floats({1}, {7}));
  EXPECT_EQ(*weight, 7);
}

TEST_P(WeightPointers, ReachPredictionsAndConfusionMatrices) {
  const auto model = modelOf({"loss=cross|engine=" + engine()},
                             {"fully_connected|input_shape=1|unit=1|disable_bias=true|activation=sigmoid"});
  model->setDataset(DatasetMode::test, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {1})}));
  model->compile();
  const TempDir folder;
  float* weight = model->layers()[0]->getWeights().at(0);
  *weight = 0;
  EXPECT_FLOAT_EQ(predict(*model, {folder.write("x.csv", "1\n")}).outputs.at(0).values.toVector().at(0), 0.5);
  *weight = -1;
  EXPECT_THAT(confusionMatrix(*model, DatasetMode::test).counts.at(1), ElementsAre(1, 0));
}

TEST_P(WeightPointers, AreRowMajorWhateverTheKernelsLayout) {
  const auto model = convolution("engine=" + engine());
  const auto other = convolution("seed=5");
  const Array x = randomFloats({1, 3, 6, 6}, 1);
  const std::vector<float> expected = other->inference({x})[0].toVector();
  ASSERT_THAT(model->inference({x})[0].toVector(), Not(isNear(expected)));

  std::vector<float*> values;
  std::vector<TensorDim> shapes;
  model->findLayer("conv")->getWeights(values, shapes);
  EXPECT_THAT(shapes, ElementsAre(TensorDim(4, 3, 3, 3), TensorDim("4:1:1")));
  EXPECT_EQ(model->findLayer("conv")->getWeightName(1), "conv:bias");
  std::ranges::copy(other->getWeight("conv:filter").toVector(), values[0]);
  model->findLayer("fc")->setWeights(other->findLayer("fc")->getWeights());
  EXPECT_THAT(model->inference({x})[0].toVector(), isNear(expected));
}

TEST(Calls, ALayerHasWeightsOnlyInACompiledModel) {
  auto model = halving();
  const std::shared_ptr<Layer> layer = model->layers()[0];
  EXPECT_TRUE(refuses([&] { layer->getWeights(); }, {"[fc]", "compiled"}));
  model->compile();
  EXPECT_TRUE(refuses([&] { layer->setWeights({}); }, {"1 weights"}));
  EXPECT_TRUE(refuses([&] { layer->getWeightName(1); }, {"no weight 1"}));
  model.reset();
  EXPECT_TRUE(refuses([&] { layer->getWeights(); }, {"compiled"}));
}

TEST(Calls, AnIniFileWithItsBinGivesTheSameModelFromAnyFolder) {
  const TempDir folder;
  const TempDir elsewhere;
  folder.write("a;b #1.dat", std::string(48, '\0'));
  const auto model =
      modelFromIni(folder,
                   "[Model]\nloss=mse\nseed=3\n[Optimizer]\ntype=adam\n[LearningRateScheduler]\n"
                   "type=step\nlearning_rate=1e-7,0.5\niteration=4\n[train_set]\ntype=file\n"
                   "path='a;b #1.dat'\n[fc]\ntype=fully_connected\ninput_shape=2\nunit=1\n");
  model->addLayer(nn::layer::Tanh({"name=model"}));
  model->setWeight("fc:bias", floats({1}, {5}));
  const std::filesystem::path path = elsewhere.path() / "saved.ini";
  model->save(path, MODEL_FORMAT_INI_WITH_BIN);
  EXPECT_TRUE(refuses([&] { model->save(path); }, {"already there"}));

  const auto again = nn::createModel();
  again->load(path, MODEL_FORMAT_INI_WITH_BIN);
  again->addLayer(nn::layer::Identity({"input_layers=model"}));
  EXPECT_EQ(allWeights(*again), allWeights(*model));
  EXPECT_EQ(again->optimizer()->scheduler()->getProperty("learning_rate"), "1e-7,0.5");
  EXPECT_EQ(again->train().at(0).train.samples, 4);

  std::filesystem::remove(elsewhere.path() / "saved.bin");
  const auto lacking = nn::createModel();
  lacking->load(path, MODEL_FORMAT_INI_WITH_BIN);
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(refuses([&] { lacking->initialize(); }, {"saved.bin"}));
}

TEST(Calls, AnyValueThatIsWrittenToAnIniFileReadsBack) {
  const TempDir folder;
  std::mt19937 random(1);
  int written = 0;
  for (int round = 0; round < 300; ++round) {
    std::string value(1 + random() % 5, ' ');
    for (char& letter : value) letter = "ab #;'\"\\=[]"[random() % 11];
    if (trim(value) != value) continue;
    std::string text;
    if (refuses([&] { text = toIni({{"layer", {{"key", value}}}}); }, {"quote"})) continue;
    EXPECT_EQ(readIni(folder.write("m.ini", text)).at(0).settings.at(0).value, value) << text;
    ++written;
  }
  EXPECT_GT(written, 200);
}

TEST(Calls, TheFormatOutranksTheEnding) {
  const TempDir folder;
  const std::filesystem::path path = folder.path() / "weights.dat";
  const auto model = halving();
  model->setWeight("fc:weight", floats({1}, {3}));
  model->save(path, MODEL_FORMAT_BIN);
  EXPECT_EQ(std::filesystem::file_size(path), 4);
  const auto again = halving();
  again->load(path, MODEL_FORMAT_BIN);
  EXPECT_THAT(allWeights(*again), ElementsAre(3));
  EXPECT_TRUE(refuses([&] { model->load(path, MODEL_FORMAT_QNN); }, {"not supported"}));
  EXPECT_TRUE(refuses([&] { model->exports(ExportMethods::METHOD_TFLITE, "m.tflite"); }, {"tflite"}));
  EXPECT_TRUE(refuses([&] { createModel()->loadFromConfig("m.onnx"); }, {"ONNX"}));
}

TEST(Calls, ACopyHasTheSettingsAndNotTheWeights) {
  const auto model = halving();
  model->train();
  const auto copy = nn::copyConfiguration(*model);
  EXPECT_FALSE(copy->getCompiled());
  copy->train({"epochs=3"});
  EXPECT_THAT(allWeights(*copy), ElementsAre(0.125));
  EXPECT_THAT(allWeights(*model), ElementsAre(0.5));
  EXPECT_EQ(*model->epochs, 1);
}

TEST(Calls, InputsCanChangeShapeWhileTheWeightsFit) {
  const auto model = convolution("batch_size=2");
  model->setWeight("fc:bias", floats({2}, {1, 2}));
  const std::vector<float> weights = allWeights(*model);
  EXPECT_THAT(model->getInputDimension(), ElementsAre(TensorDim("2:3:6:6")));
  EXPECT_THAT(model->getOutputDimension(), ElementsAre(TensorDim(2, 1, 1, 2)));

  model->layers()[0]->setProperty({"input_shape=3:8:8"});
  EXPECT_TRUE(refuses([&] { model->getInputDimension(); }, {"reinitialize"}));
  model->reinitialize();
  model->resetInputDimension({{3, 9, 9}});
  EXPECT_TRUE(refuses([&] { model->resetInputDimension({{1, 9, 9}}); }, {"conv:filter"}));
  EXPECT_EQ(model->inference({randomFloats({5, 3, 9, 9}, 1)})[0].count(), 10);
  EXPECT_EQ(allWeights(*model), weights);
}

TEST(Calls, ASummaryDoesNotCompile) {
  const auto model = convolution();
  const auto summary = [&](ml_train_summary_type_e verbosity) {
    std::ostringstream text;
    model->summarize(text, verbosity);
    return text.str();
  };
  EXPECT_THAT(summary(ML_TRAIN_SUMMARY_TENSOR), AllOf(HasSubstr("conv (conv2d)"), HasSubstr("filters = 4")));
  model->addLayer(nn::layer::Softmax());
  model->compile();
  EXPECT_THAT(summary(ML_TRAIN_SUMMARY_MODEL),
              AllOf(HasSubstr("1:4:4:4"), HasSubstr("122 parameters"), Not(HasSubstr("filters"))));
  EXPECT_THAT(summary(ML_TRAIN_SUMMARY_TENSOR), HasSubstr("conv:filter is 4:3:3:3"));

  std::vector<std::string> names;
  model->forEachLayer(
      [&](nn::Layer& layer, nntrainer::RunLayerContext&, void*) { names.push_back(layer.getName()); });
  EXPECT_THAT(names, ElementsAre("conv", "pool", "fc", "activation0"));
  std::shared_ptr<Layer> layer;
  EXPECT_TRUE(refuses([&] { model->getLayer("poll", &layer); }, {"did you mean 'pool'?"}));
}

}  // namespace
}  // namespace trestle::test
