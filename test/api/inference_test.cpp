// Inference through pointers.
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;

TRESTLE_ON_EVERY_ENGINE(PointerInference);

TEST_P(PointerInference, TakesAnyBatchAndScoresLabels) {
  const auto model =
      modelOf({"loss=mse|batch_size=2|input_layers=x,y|engine=" + engine()},
              {"input|name=x|input_shape=1", "input|name=y|input_shape=1", "subtract|input_layers=x,y"});
  std::vector<float> x{5, 7, 9};
  std::vector<float> y{1, 2, 3};
  std::vector<float> label{4, 5, 0};
  EXPECT_EQ(*model->inference(1, {x.data(), y.data()}).at(0), 4);
  const float* all = model->inference(3, {x.data(), y.data()}, {label.data()}).at(0);
  EXPECT_THAT(std::vector(all, all + 3), ElementsAre(4, 5, 6));
  EXPECT_FLOAT_EQ(model->getLoss(), 12);

  EXPECT_TRUE(refuses([&] { model->inference(1, {x.data()}); }, {"2 inputs, not 1"}));
  EXPECT_TRUE(refuses([&] { model->inference(1, {x.data(), nullptr}); }, {"input 1", "null"}));
  EXPECT_TRUE(refuses([&] { model->inference(0, {x.data(), y.data()}); }, {"not 0"}));
}

TEST(PointerInferenceInputs, AreNormalisedAsInTraining) {
  const auto model = modelOf({"loss=mse"}, {"input|input_shape=1"});
  const std::shared_ptr<Dataset> data = createDataset({floats({1, 1}, {0})}, {floats({1, 1}, {0})});
  data->setProperty({"mean=1|std=2"});
  model->setDataset(DatasetMode::train, data);
  float x = 7;
  EXPECT_EQ(*model->inference(1, {&x}).at(0), 3);
}

/// Five ids in, and three values out for each.
std::unique_ptr<Model> attending(const std::string& causal) {
  return modelOf({"batch_size=2"},
                 {"embedding|name=e|input_shape=5|in_dim=9|out_dim=4",
                  "attention|input_layers=e,e|causal_mask=" + causal, "fully_connected|unit=3"});
}

TEST(IncrementalInference, GivesTheRowsOfAWholeRun) {
  const auto model = attending("true");
  std::vector<float> ids{3, 1, 4, 8, 5, 2, 7, 6, 0, 8};
  const std::vector<float> whole = model->inference({floats({2, 5}, ids)})[0].toVector();
  const auto rows = [&](int sample, int from, int to) {
    return std::vector(whole.begin() + (sample * 5L + from) * 3, whole.begin() + (sample * 5L + to) * 3);
  };

  for (const auto& [from, to] : {std::pair(0, 2), {2, 3}}) {
    const std::unique_ptr<float[]> last(model->incremental_inference(2, {&ids[from]}, {}, 2, from, to).at(0));
    EXPECT_THAT(std::vector(&last[0], &last[3]), isNear(rows(0, to - 1, to)));
    EXPECT_THAT(std::vector(&last[3], &last[6]), isNear(rows(1, to - 1, to)));
  }
  const float* rest = model->incremental_inference(2, {&ids[3]}, {}, 2, 3, 5, true).at(0);
  EXPECT_THAT(std::vector(rest, rest + 6), isNear(rows(0, 3, 5)));
  EXPECT_THAT(std::vector(rest + 15, rest + 21), isNear(rows(1, 3, 5)));
}

TEST(IncrementalInference, RefusesWhatRecomputingWouldGetWrong) {
  std::vector<float> ids(10, 3);
  const auto run = [&](const std::unique_ptr<Model>& model, int from, int to) {
    return [=, &model, &ids] { model->incremental_inference(2, {ids.data()}, {}, 2, from, to, true); };
  };
  EXPECT_TRUE(refuses(run(attending("false"), 0, 2), {"causal"}));
  EXPECT_TRUE(refuses(run(attending("true"), 1, 2), {"start from 0"}));
  EXPECT_TRUE(refuses(run(attending("true"), 0, 6), {"5 positions"}));
  EXPECT_TRUE(refuses(run(modelOf({}, {"fully_connected|input_shape=5|unit=2"}), 0, 2), {"a row of output"}));
}

}  // namespace
}  // namespace trestle::test
