// What an INI file means: connections, implicit layers, and the older keys.
#include <clocale>

#include "model/inspect.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

/// y = w x with w = 1, and one sample (1, 0): an sgd step leaves w = 1 - 2 * rate.
const std::string line =
    "[fc]\ntype = fully_connected\ninput_shape = 1\nunit = 1\ndisable_bias = true\nweight_initializer = "
    "ones\n";

double rateOfOneStep(Model& model) {
  model.setDataset(DatasetMode::train, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {0})}));
  model.train();
  return (1 - model.getWeight("fc:weight").toVector()[0]) / 2;
}

class Config : public ::testing::Test {
 protected:
  std::unique_ptr<Model> load(const std::string& text, const std::vector<std::string>& overrides = {}) {
    auto model = modelFromIni(folder, text, overrides);
    model->compile();
    return model;
  }
  ::testing::AssertionResult rejects(const std::string& text, std::initializer_list<std::string> parts) {
    return refuses([&] { load(text); }, parts);
  }

  TempDir folder;
};

TEST_F(Config, ARateInTheModelSectionIsUsedWhenNothingElseSetsOne) {
  const std::string model = "[Model]\nloss = mse\nLearning_rate = 0.25\n";
  EXPECT_EQ(rateOfOneStep(*load(model + "[Optimizer]\ntype = sgd\n" + line)), 0.25);
  EXPECT_EQ(rateOfOneStep(*load(model + "optimizer = sgd\n" + line)), 0.25);
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(rateOfOneStep(*load(model + "[Optimizer]\ntype = sgd\nlearning_rate = 0.125\n" + line)), 0.125);
  EXPECT_EQ(
      rateOfOneStep(*load(
          model + "optimizer = sgd\n[LearningRateScheduler]\ntype = constant\nlearning_rate = 0.5\n" + line)),
      0.5);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              HasSubstr("model.ini:3: [model] learning_rate is ignored"));
}

TEST_F(Config, TheOlderDataSetSectionGivesFileSets) {
  folder.write("train.dat", std::string(24, '\0'));
  const auto model = load(
      "[Model]\nloss = mse\noptimizer = sgd\n[DataSet]\nBufferSize = 2\nTrainData = train.dat\nValidData = "
      "train.dat\nLabelData = x\n" +
      line);
  EXPECT_EQ(model->train().at(0).valid->samples, 3);
}

TEST_F(Config, OfTwoBranchesTheLaterDeclaredRunsFirst) {
  const auto model = load(
      "[in]\ntype=input\ninput_shape=2\n[a]\ntype=fully_connected\nunit=2\n[b]\ntype=fully_connected\nunit="
      "2\ninput_layers=in\n"
      "[sum]\ntype=addition\ninput_layers=a,b\n");
  EXPECT_THAT(model->weightNames(), ElementsAre("b:weight", "b:bias", "a:weight", "a:bias"));
}

TEST_F(Config, InputsComeLastDeclaredFirstUnlessListed) {
  const std::string text =
      "[Model]\nepochs=1\n[x]\ntype=input\ninput_shape=1\n[y]\ntype=input\ninput_shape=1\n[both]\ntype="
      "concat\naxis=3\ninput_layers=x,y\n";
  const std::vector<Array> inputs{floats({1, 1}, {1}), floats({1, 1}, {2})};
  EXPECT_THAT(load(text)->inference(inputs)[0].toVector(), ElementsAre(2, 1));
  EXPECT_THAT(load(text, {"model.input_layers=x,y"})->inference(inputs)[0].toVector(), ElementsAre(1, 2));
  EXPECT_TRUE(refuses([&] { load(text, {"model.input_layers=x"}); }, {"each of these once", "y"}));
}

TEST_F(Config, LaterLayersAndNumberedOutputsCanBeNamed) {
  const auto model = load(
      "[sum]\ntype=addition\ninput_layers=fan(0), FAN(3), "
      "drop(1)\n[in]\ntype=input\ninput_shape=2\n[fan]\nType=output\n"
      "[twice]\ntype=addition\ninput_layers=in,in\n[drop]\ntype=dropout\ninput_layers=in,twice\n");
  EXPECT_THAT(model->inference({floats({1, 2}, {1, -2})})[0].toVector(), ElementsAre(4, -8));
}

TEST_F(Config, ActivationComesBeforeFlatten) {
  const auto model = load("[in]\ntype=input\ninput_shape=1:2:2\nactivation=softmax\nflatten=true\n");
  const Array y = model->inference({floats({1, 1, 2, 2}, {0, 0, 5, 5})})[0];
  EXPECT_EQ(y.shape(), (Dims{1, 1, 1, 4}));
  EXPECT_THAT(y.toVector(), isNear({0.5, 0.5, 0.5, 0.5}));
}

TEST_F(Config, DistributeRunsALayerOnEachRow) {
  const auto model = load(
      "[norm]\ntype=layer_normalization\ninput_shape=1:2:2\naxis=1,2,3\nepsilon=1e-12\ndistribute=true\n");
  EXPECT_THAT(model->inference({floats({1, 1, 2, 2}, {1, 3, 30, 10})})[0].toVector(), isNear({-1, 1, 1, -1}));
}

TEST_F(Config, AFrozenBackboneKeepsItsWeights) {
  folder.write("body.ini", "[Model]\nepochs=9\n" + line);
  const auto model = load(
      "[Model]\nloss=mse\noptimizer=sgd\n[body]\nbackbone=body.ini\ntrainable=false\n[head]\ntype=fully_"
      "connected\nunit=1\n");
  EXPECT_EQ(rateOfOneStep(*model), 0);
  EXPECT_NE(model->getWeight("head:bias").toVector()[0], 0);
  EXPECT_EQ(summarize(*model).trainable, 2);
}

TEST_F(Config, MistakesAreNamedWithTheirLine) {
  const std::string input = "[in]\ntype = input\ninput_shape = 3:4:4\n";
  EXPECT_TRUE(rejects(input + "[fc]\ntype = fully_connected\nunti = 3\n",
                      {"model.ini:6:", "[fc]", "did you mean 'unit'?"}));
  EXPECT_TRUE(rejects(input + "[fc]\ntype = fully_connected\nunit = 30x\n", {"model.ini:6:", "30x"}));
  EXPECT_TRUE(rejects(input + "[fc]\ntype = fully_connected\n", {"model.ini:4:", "needs the key 'unit'"}));
  EXPECT_TRUE(
      rejects(input + "[f]\ntype = flatten\ninput_layers = inn\n", {"model.ini:6:", "did you mean 'in'?"}));
  EXPECT_TRUE(
      rejects(input + "[f]\ntype = flatten\ninput_layers = in(1)\n", {"model.ini:6:", "no output 1"}));
  EXPECT_TRUE(
      rejects(input + "[f]\ntype = flatten\ninput_layers = in, in\n", {"model.ini:4:", "at most 1 input"}));
  EXPECT_TRUE(rejects(input + "[f]\ntype = flatten\ninput_layers = in\ninput_shape = 3:4:5\n",
                      {"model.ini:7:", "3:4:4"}));
  EXPECT_TRUE(rejects(input + "[a]\ntype = addition\ninput_layers = in, b\n[b]\ntype = flatten\n",
                      {"its own output"}));
  EXPECT_TRUE(rejects(input + "[c]\ntype = conv2d\nfilters = 1\nkernel_size = 5,5\n",
                      {"model.ini:4:", "[c]", "5x5", "4x4"}));
  EXPECT_TRUE(rejects(input + "[f]\ntype = flatten\nengine = tpu\n", {"model.ini:6:", "'tpu'", "cpu"}));
  EXPECT_TRUE(rejects(input + "[Optimiser]\ntype = adam\n", {"model.ini:4:", "did you mean 'optimizer'?"}));
  EXPECT_TRUE(rejects(input + "[Model]\nepoch = 3\n", {"model.ini:5:", "did you mean 'epochs'?"}));
  EXPECT_TRUE(rejects(input + "[Model]\nloss = cross\n", {"[in]", "softmax or sigmoid"}));
  EXPECT_TRUE(rejects(
      input + "[p]\ntype = pooling2d\npooling = global_max\nactivation = softmax\n[Model]\nloss = cross\n",
      {"[p]", "flatten first"}));
  EXPECT_TRUE(rejects(input + "[Optimizer]\ntype = sgd\n[LearningRateScheduler]\ntype = cosin\n",
                      {"model.ini:7:", "did you mean 'cosine'?"}));
  EXPECT_TRUE(
      rejects(input + "[Model]\noptimizer = sgd\n[Optimizer]\ntype = adam\n", {"model.ini:5:", "keep one"}));
  EXPECT_TRUE(rejects("[f]\ntype = flatten\n", {"model.ini:1:", "input_shape"}));
}

TEST_F(Config, WhatShapesTheStepIsFixedByCompiling) {
  const auto model = load(line);
  EXPECT_TRUE(refuses([&] { model->setProperty({"precision=bf16"}); }, {"compiled"}));
  EXPECT_TRUE(refuses([&] { model->addLayer(createLayer("flatten")); }, {"compiled"}));
}

TEST_F(Config, NumbersDoNotFollowTheHostProgramsLocale) {
  const std::string build =
      fmt::format("localedef -i de_DE -f ISO-8859-1 '{}/de_DE' 2>/dev/null", folder.path().string());
  setenv("LOCPATH", folder.path().c_str(), 1);
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (std::system(build.c_str()) != 0 || std::setlocale(LC_ALL, "de_DE") == nullptr)
    GTEST_SKIP() << "localedef cannot build a German locale";
  const std::locale previous = std::locale::global(std::locale("de_DE"));
  EXPECT_STREQ(std::localeconv()->decimal_point, ",");

  load("[Model]\nloss = mse\n[Optimizer]\ntype = sgd\nlearning_rate = 0.5\n" + line)
      ->save(folder.path() / "saved.safetensors");
  const auto again = createModel();
  again->loadFromConfig(folder.path() / "saved.safetensors");
  EXPECT_EQ(rateOfOneStep(*again), 0.5);
  std::locale::global(previous);
  unsetenv("LOCPATH");
}

}  // namespace
}  // namespace trestle::test

/// For LeakSanitizer: glibc's newlocale never frees its copy of LOCPATH.
extern "C" const char* __lsan_default_suppressions() { return "leak:__argz_add_sep"; }
