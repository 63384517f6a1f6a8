#include "formats/file.h"

#include <thread>
#include "model/runner.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

class Checkpoint : public ::testing::Test {
 protected:
  static std::unique_ptr<Model> net(const std::string& settings,
                                    const std::string& head = "name=head|unit=3") {
    auto model = modelOf(
        {"loss=cross|batch_size=4", settings},
        {"fully_connected|name=body|input_shape=5|unit=4", "fully_connected|activation=softmax|" + head});
    model->setOptimizer(createOptimizer("adam"));
    model->setDataset(DatasetMode::train, createDataset("random", {"samples=8"}));
    return model;
  }
  std::filesystem::path path(const std::string& name) const { return folder.path() / name; }

  TempDir folder;
};

TEST_F(Checkpoint, CarriesItsModel) {
  const auto model = net("seed=5");
  model->train();
  model->save(path("m.safetensors"));
  const auto again = createModel();
  again->loadFromConfig(path("m.safetensors"));
  const Array input = randomFloats({3, 5}, 1);
  EXPECT_EQ(again->inference({input})[0].toVector(), model->inference({input})[0].toVector());
  EXPECT_EQ(again->train({"continue_train=true|epochs=2"}).at(0).epoch, 2);
}

TEST_F(Checkpoint, AFileThatIsBeingReplacedLoadsAsTheOldOrTheNew) {
  const auto trained = net("seed=1");
  trained->train();
  trained->save(path("0.safetensors"));
  trained->save(path("m.safetensors"));
  net("seed=2")->save(path("1.safetensors"));
  const auto weights = allWeights(*trained);
  const std::jthread replacer([&](const std::stop_token& stop) {
    for (int turn = 0; !stop.stop_requested(); turn = 1 - turn) {
      copy_file(path(fmt::format("{}.safetensors", turn)), path("draft"));
      rename(path("draft"), path("m.safetensors"));
    }
  });
  const auto model = net("seed=3");
  for (int round = 0; round < 200; ++round) {
    model->load(path("m.safetensors"));
    ASSERT_EQ(model->runner().epoch > 0, allWeights(*model) == weights);
  }
}

TEST_F(Checkpoint, AFileFourBytesShortIsRefusedAndChangesNothing) {
  for (const char* name : {"m.safetensors", "m.bin"}) {
    for (const bool trained : {false, true}) {
      const auto source = net("seed=1");
      if (trained) source->train();
      source->save(path(name));
      resize_file(path(name), file_size(path(name)) - 4);
      const auto model = net("seed=2");
      EXPECT_TRUE(refuses([&] { model->load(path(name)); }, {name}));
      EXPECT_EQ(allWeights(*model), allWeights(*net("seed=2")));
    }
  }
}

TEST_F(Checkpoint, WeightsThatDoNotFitAreRefusedByNameAndChangeNothing) {
  net("seed=1")->save(path("m.safetensors"));
  const auto wider = net("seed=2", "name=head|unit=7");
  const std::vector<float> before = allWeights(*wider);
  EXPECT_TRUE(
      refuses([&] { wider->load(path("m.safetensors")); }, {"head:weight", "[1, 1, 4, 3]", "[1, 1, 4, 7]"}));
  EXPECT_EQ(allWeights(*wider), before);
  EXPECT_TRUE(refuses([&] { net("", "name=top|unit=3")->load(path("m.safetensors")); },
                      {"lacks", "top:weight", "head:weight"}));
}

TEST_F(Checkpoint, ALaterFormatIsRefused) {
  net("")->save(path("m.safetensors"));
  TensorFile file = readSafetensors(path("m.safetensors"));
  ASSERT_EQ(file.metadata.at("trestle_format"), "1");
  file.metadata["trestle_format"] = "4";
  writeSafetensors(path("m.safetensors"), file);
  EXPECT_TRUE(refuses([&] { net("")->load(path("m.safetensors")); }, {"version 4", "upgrade"}));
}

// Written out by hand, so that no change to the writer can move what this release's files mean.
TEST_F(Checkpoint, FormatOneOpens) {
  const std::string description = R"([{"name":"model","settings":[["loss","mse"],["epochs","3"]]},
      {"name":"optimizer","settings":[["type","sgd"],["learning_rate","0.5"],["momentum","0.5"]]},
      {"name":"fc","settings":[["type","fully_connected"],["input_shape","1"],["unit","1"],["disable_bias","true"]]}])";
  writeSafetensors(
      path("m.safetensors"),
      {{{"fc:weight", floats({1, 1, 1, 1}, {3})}, {"fc:weight:velocity", floats({1, 1, 1, 1}, {4})}},
       {{"trestle_format", "1"}, {"description", description}, {"epoch", "2"}, {"step", "2"}}});
  const auto model = createModel();
  model->loadFromConfig(path("m.safetensors"));
  model->setDataset(DatasetMode::train, createDataset({floats({1, 1}, {1})}, {floats({1, 1}, {3})}));
  EXPECT_EQ(model->train({"continue_train=true"}).size(), 1);
  EXPECT_EQ(model->getWeight("fc:weight").toVector()[0], 2);
}

TEST_F(Checkpoint, ANewRunSetsAnEarlierRunsFileAside) {
  const std::string save = "epochs=2|save_path=" + path("m.safetensors").string();
  net("seed=1")->train({save});
  const std::string first = readFile(path("m.safetensors"), 1 << 20);
  net("seed=2")->train({save});
  EXPECT_EQ(readFile(path("m.1.safetensors"), 1 << 20), first);
  EXPECT_NE(readFile(path("m.safetensors"), 1 << 20), first);
  EXPECT_FALSE(exists(path("m.2.safetensors")));
}

TEST_F(Checkpoint, TheBestIsTheMostAccurateThenTheLowestLoss) {
  const auto model = net("epochs=12|save_best_path=" + path("best.safetensors").string());
  model->setOptimizer(createOptimizer("adam", {"learning_rate=0.3"}));
  model->setDataset(DatasetMode::valid, createDataset("random", {"samples=20"}));
  const EpochStats best = std::ranges::max(model->train(), {}, [](const EpochStats& stats) {
    return std::pair(stats.valid->accuracy, -stats.valid->loss);
  });
  ASSERT_LT(best.epoch, 12);
  model->load(path("best.safetensors"));
  EXPECT_EQ(model->evaluate(DatasetMode::valid).loss, best.valid->loss);
}

TEST_F(Checkpoint, AResumedRunKeepsItsBestAndNoOneElsesFile) {
  for (const std::string ending : {".safetensors", ".bin"}) {
    const auto run = [&](const std::string& rate, const std::string& best, int epochs) {
      const auto model = net(fmt::format("epochs={}|continue_train=true|save_path={}|save_best_path={}",
                                         epochs, path("m" + ending).string(), path(best + ending).string()));
      model->setOptimizer(createOptimizer("sgd", {"learning_rate=" + rate}));
      const Array x = randomFloats({8, 5}, 1);
      const Array y({8}, std::vector{0, 0, 0, 0, 0, 0, 0, 0});
      model->setDataset(DatasetMode::valid, createDataset({x}, {y}));
      model->setDataset(DatasetMode::train,
                        createDataset({x}, {rate == "9" ? Array({8}, std::vector(8, 1)) : y}));
      if (exists(*model->savePath)) model->load(*model->savePath);
      model->train();
    };
    run("0.1", "best", 2);
    folder.write("other" + ending, "precious");
    run("0.1", "other", 3);
    EXPECT_EQ(readFile(path("other.1" + ending), 100), "precious");
    const std::string best = readFile(path("other" + ending), 1 << 20);
    run("9", "other", 4);
    EXPECT_EQ(readFile(path("other" + ending), 1 << 20), best);
  }
}

TEST_F(Checkpoint, ABinWithAdamsStateLoadsIntoAPartlyFrozenModel) {
  const auto source = net("seed=1");
  source->train({"save_path=" + path("m.bin").string()});
  const auto frozen = net("seed=2", "name=head|unit=3|trainable=false");
  frozen->load(path("m.bin"));
  EXPECT_EQ(allWeights(*frozen), allWeights(*source));
}

TEST_F(Checkpoint, APathThatCannotBeWrittenFailsBeforeTraining) {
  const auto model = net("save_path=" + path("missing/m.bin").string());
  EXPECT_TRUE(refuses([&] { model->train(); }, {"missing"}));
  EXPECT_EQ(allWeights(*model), allWeights(*net("")));
}

}  // namespace
}  // namespace trestle::test
