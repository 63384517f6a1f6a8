// grpo_test.py holds the loss and the gradient to PyTorch's.
#include "language/grpo.h"

#include "test/language/support.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

const std::vector<Tokens> prompts{{256, 'a'}, {256, 'b', 'c'}, {256}};

double lowBytes(size_t /*prompt*/, const Completion& answer) {
  return static_cast<double>(std::ranges::count_if(answer.tokens, [](TokenId id) { return id < 64; })) / 4;
}

std::unique_ptr<Model> policy(const std::vector<std::string>& changes = {}) {
  return smallModel("gpt2", joined<std::string>({"block.repeat=1", "tokens.input_shape=8",
                                                 "model.batch_size=16", "optimizer.learning_rate=0.02"},
                                                changes));
}

TEST(Grpo, RaisesTheReward) {
  const auto model = policy();
  std::vector<int> asked(3);
  const auto reward = [&](size_t prompt, const Completion& answer) {
    ++asked.at(prompt);
    return lowBytes(prompt, answer);
  };
  const std::vector<GrpoStats> history =
      trainGrpo(LanguageModel(*model), prompts, reward, {.rounds = 60, .maxTokens = 4});
  ASSERT_EQ(history.size(), 60);
  EXPECT_LT(history.front().reward, 0.5);
  EXPECT_GT(history.back().reward, 0.9);
  EXPECT_EQ(asked, std::vector(3, 320));
}

TEST(Grpo, AResumedRunGivesTheSameBits) {
  const TempDir folder;
  const auto reference = policy();
  const GrpoSettings settings{
      .rounds = 5, .maxTokens = 4, .passes = 2, .klPenalty = 0.1, .reference = reference.get()};
  const auto whole = policy();
  trainGrpo(LanguageModel(*whole), prompts, lowBytes, settings);

  const std::filesystem::path path = folder.path() / "run.safetensors";
  const auto first = policy({"model.save_path=" + path.string()});
  int64_t rounds = 0;
  trainGrpo(
      LanguageModel(*first), prompts, lowBytes, settings,
      {.round = [&](const GrpoStats& stats) { rounds = stats.round; }, .stop = [&] { return rounds == 2; }});
  Model second;
  second.loadFromConfig(path, {"model.continue_train=true", "model.save_path=" + path.string()});
  EXPECT_EQ(trainGrpo(LanguageModel(second), prompts, lowBytes, settings).front().round, 3);
  EXPECT_EQ(allWeights(second), allWeights(*whole));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(Grpo, EqualRewardsChangeNothing) {
  const auto model = policy({"optimizer.weight_decay=0"});
  const std::vector<float> before = allWeights(*model);
  trainGrpo(LanguageModel(*model), prompts, [](size_t, const Completion&) { return 0.1; }, {.rounds = 2});
  EXPECT_EQ(allWeights(*model), before);
}

TEST(Grpo, MistakesAreNamed) {
  const auto model = policy();
  const auto longer = policy({"tokens.input_shape=9"});
  const LanguageModel language(*model);
  const auto with = [&](const GrpoSettings& settings) {
    return [=] { trainGrpo(language, prompts, lowBytes, settings); };
  };
  EXPECT_TRUE(refuses(with({.groupSize = 5}), {"16", "5"}));
  EXPECT_TRUE(refuses(with({.groupSize = 0}), {"at least 2"}));
  EXPECT_TRUE(refuses(with({.maxTokens = 0}), {"at least 1 token"}));
  EXPECT_TRUE(refuses(with({.temperature = 0}), {"temperature"}));
  EXPECT_TRUE(refuses(with({.klPenalty = 0.1}), {"reference"}));
  EXPECT_TRUE(refuses(with({.klPenalty = 0.1, .reference = longer.get()}), {"context is 9"}));
  EXPECT_TRUE(refuses([&] { trainGrpo(language, {Tokens(9)}, lowBytes); }, {"number 0 has 9"}));
  EXPECT_TRUE(refuses([&] { trainGrpo(language, prompts, [](size_t, const Completion&) { return NAN; }); },
                      {"finite"}));
}

}  // namespace
}  // namespace trestle::test
