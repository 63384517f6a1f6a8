#include "language/generator.h"

#include <numeric>
#include <set>

#include "test/language/support.h"
#include "test/support/engines.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;
using End = Completion::End;

TRESTLE_ON_EVERY_ENGINE(Generation);

Tokens randomTokens(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  Tokens tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random() % 256);
  return tokens;
}

std::vector<float> logSoftmax(std::span<const float> scores) {
  double total = 0;
  for (const float score : scores) total += std::exp(double{score});
  std::vector<float> logs;
  for (const float score : scores) logs.push_back(static_cast<float>(score - std::log(total)));
  return logs;
}

/// Generates from prompts of these lengths in three streams, and holds the scores to those of `inference`.
void expectTheFullPass(Model& model, const std::vector<int64_t>& lengths, int64_t tokens = 6,
                       float tolerance = 2e-4F) {
  const LanguageModel language(model);
  std::vector<Request> requests;
  std::vector<std::vector<std::vector<float>>> scores(lengths.size());
  for (size_t i = 0; i < lengths.size(); ++i) {
    requests.push_back(
        {.prompt = randomTokens(lengths[i], i),
         .maxTokens = tokens + static_cast<int64_t>(i % 2),
         .stopTokens = Tokens{},
         .onScores = [&, i](std::span<const float> row) { scores[i].push_back(logSoftmax(row)); }});
  }
  const std::vector<Completion> completions = TextGenerator(language, {.streams = 3}).generateAll(requests);
  const int64_t context = language.context();
  for (size_t i = 0; i < lengths.size(); ++i) {
    ASSERT_EQ(scores[i].size(), std::min(requests[i].maxTokens, context + 1 - lengths[i]));
    Tokens ids = joined(requests[i].prompt, completions[i].tokens);
    ids.resize(context);
    std::vector<float> logs = model.inference({Array({1, context}, ids)})[0].toVector();
    for (float& chance : logs) chance = std::log(chance);
    for (size_t step = 0; step < scores[i].size(); ++step) {
      const size_t first = (lengths[i] - 1 + step) * 259;
      ASSERT_THAT(scores[i][step], isNear(part(logs, first, first + 259), tolerance)) << i << " " << step;
    }
  }
}

/// Bytes in, scores out, and these layers between.
std::unique_ptr<Model> around(const std::vector<std::string>& layers) {
  return randomized(modelOf(
      {"loss=cross"}, joined(joined<std::string>({"embedding|input_shape=12|in_dim=259|out_dim=8"}, layers),
                             {"fully_connected|unit=259|activation=softmax"})));
}

/// After a token it scores the next by that row of the table, whose other entries are very low.
std::unique_ptr<Model> bigram(const std::map<TokenId, std::map<TokenId, float>>& table,
                              const std::string& engine = "cpu") {
  auto model = modelOf({"engine=" + engine}, {"embedding|name=table|input_shape=24|in_dim=259|out_dim=259"});
  std::vector<float> scores(size_t{259} * 259, -50);
  for (const auto& [token, row] : table) {
    for (const auto& [next, score] : row) scores[(token * 259) + next] = score;
  }
  model->setWeight("table:embedding", floats({259, 259}, scores));
  return model;
}

/// It writes these different bytes after the start of a document, and then ends it.
std::unique_ptr<Model> reciting(std::string_view text, const std::string& engine = "cpu") {
  std::map<TokenId, std::map<TokenId, float>> table;
  TokenId last = 256;
  for (const unsigned char byte : text) table[std::exchange(last, byte)][byte] = 50;
  table[last][256] = 50;
  return bigram(table, engine);
}

TEST_P(Generation, GPT2GivesTheScoresOfTheFullPass) {
  if (isSampled(engine())) GTEST_SKIP() << "slow to compile; runs with TRESTLE_FULL=1";
  expectTheFullPass(*smallModel("gpt2", {"model.engine=" + engine()}), {13, 1, 38, 17});
}

TEST_P(Generation, NanoChatGivesTheScoresOfTheFullPass) {
  const auto model = smallModel("nanochat", {"model.engine=" + engine(), "block/attention.window={5 | 0}"});
  expectTheFullPass(*model,
                    isSampled(engine()) ? std::vector<int64_t>{14} : std::vector<int64_t>{13, 1, 38, 17});
}

TEST_P(Generation, SoDoesBf16) {
  if (engine() != "cpu" && engine() != "cuda")
    GTEST_SKIP() << "only these two have caches of their own for it";
  expectTheFullPass(*smallModel("nanochat", {"model.engine=" + engine(), "model.precision=bf16"}), {20}, 6,
                    0.3F);
}

/// At this width a step on `cuda` is bundles, on copies of the weights that all the plans share.
TEST_P(Generation, SoDoWideModelsEvenAfterTheirWeightsChange) {
  if (engine() != "cpu" && engine() != "cuda")
    GTEST_SKIP() << "only these two have kernels for thin products";
  for (const std::vector<std::string>& changes : std::vector<std::vector<std::string>>{
           {}, {"block/attention.rotary=halves", "block/attention.num_kv_heads=2", "block/mlp.gated=true"}}) {
    const auto model = smallModel("gpt2", joined(changes, {"model.engine=" + engine(), "model.precision=bf16",
                                                           "tokens.out_dim=256", "tokens.input_shape=80"}));
    model->inference({Array({1, 80}, randomTokens(80, 0))});
    for (const std::string& name : model->weightNames()) {
      Array values = model->getWeight(name);
      for (float& value : values.values<float>()) value /= name.ends_with("gamma") ? 1 : 4;
      model->setWeight(name, values);
    }
    expectTheFullPass(*model, {70, 1, 33, 17}, 6, 0.1F);
  }
}

/// Prompts branch from one another, in a cache so small that pages are given up all the time.
TEST_P(Generation, ReusedPagesGiveTheSameTokens) {
  if (isSampled(engine())) GTEST_SKIP() << "slow to compile; runs with TRESTLE_FULL=1";
  const auto model =
      smallModel("gpt2", {"model.engine=" + engine(), "block.repeat=1", "tokens.input_shape=70"});
  const LanguageModel language(*model);
  TextGenerator fresh(language);
  TextGenerator reusing(language, {.streams = 3, .reusesPrefixes = true});
  std::mt19937 random(1);
  std::vector<Tokens> seen{randomTokens(60, 1), randomTokens(60, 2)};
  int64_t cached = 0;
  for (int round = 0; round < (engine() == "cpu" ? 60 : 4); ++round) {
    std::vector<Request> requests(1 + (random() % 5));
    for (Request& request : requests) {
      const Tokens& other = seen[random() % seen.size()];
      request = {.prompt = part(other, 0, std::min(other.size(), 1 + (random() % 70))),
                 .maxTokens = static_cast<int64_t>(1 + (random() % 30)),
                 .sampling = {.repetitionPenalty = 3, .seed = round / 2}};
    }
    const std::vector<Completion> completions = reusing.generateAll(requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      ASSERT_EQ(completions[i].tokens, fresh.generate(requests[i]).tokens) << round << " " << i;
      cached += completions[i].cachedTokens;
      seen.push_back(joined(requests[i].prompt, completions[i].tokens));
    }
  }
  EXPECT_GT(cached, 0);
}

TEST(TextGenerator, ASharedPrefixIsComputedOnce) {
  const auto model = smallModel("nanochat", {"tokens.input_shape=80"});
  TextGenerator generator(LanguageModel(*model), {.streams = 2, .reusesPrefixes = true});
  const Request first{.prompt = randomTokens(48, 1), .maxTokens = 17, .stopTokens = Tokens{}};
  const std::vector<Completion> both = generator.generateAll({first, first});
  EXPECT_EQ(both[0].cachedTokens, 0);
  EXPECT_EQ(both[1].cachedTokens, 32) << "the page of the last token is still to be written";
  EXPECT_EQ(generator.generate({randomTokens(70, 2), 1}).cachedTokens, 0);
  EXPECT_EQ(generator.generate({joined(first.prompt, both[0].tokens), 1}).cachedTokens, 64);
  EXPECT_EQ(generator.generate({part(first.prompt, 16), 1}).cachedTokens, 0);
}

TEST(TextGenerator, ALongPromptGoesInByChunks) {
  expectTheFullPass(*smallModel("gpt2", {"tokens.input_shape=300"}), {290, 129, 128, 3});
  expectTheFullPass(*smallModel("nanochat", {"tokens.input_shape=300", "block/attention.window={140 | 1}",
                                             "block/attention.rotary=adjacent"}),
                    {290, 130});
}

TEST(TextGenerator, LayersMayBeOnSeveralEngines) {
  expectTheFullPass(
      *smallModel("gpt2", {"block/attention.engine={reference | cpu}", "positions.engine=reference"}),
      {3, 20});
}

TEST(TextGenerator, AnyLayerThatKeepsRowsApartUsesTheCache) {
  const auto model =
      around({"positional_encoding|max_timestep=12", "rotary_embedding", "transformer_attention|num_heads=2",
              "dropout|dropout_rate=0.5", "fully_connected|unit=6|distribute=true",
              "layer_normalization|axis=3", "position_embedding|max_timestep=20|distribute=true",
              "batch_normalization|axis=1", "feed_forward|gated=true|activation=softmax"});
  model->setWeight(model->layers()[8]->getName() + ":moving_variance", floats({1}, {2}));
  EXPECT_EQ(LanguageModel(*model).uncachedLayer(), "");
  expectTheFullPass(*model, {2, 9});
}

TEST(TextGenerator, ALayerThatMixesRowsIsNamedAndTheContextRecomputed) {
  const auto recurrent = around({"transformer_attention", "lstm|name=odd|unit=7|return_sequences=true"});
  EXPECT_EQ(LanguageModel(*recurrent).uncachedLayer(), "odd");
  expectTheFullPass(*recurrent, {1, 12, 5});
  for (const std::vector<std::string>& layers : std::vector<std::vector<std::string>>{
           {"layer_normalization|name=odd|axis=2,3"},
           {"conv2d|name=odd|filters=1|kernel_size=3,1|padding=same"},
           {"pooling2d|name=odd|pooling=max|pool_size=3,1|padding=same"},
           {"reshape|name=odd|target_shape=1:8:12", "reshape|target_shape=1:12:8"},
           {"permute|direction=1,3,2", "activation|name=odd|activation=softmax", "permute|direction=1,3,2"},
           {"permute|direction=1,3,2", "fully_connected|name=odd|unit=12", "permute|direction=1,3,2"}}) {
    EXPECT_EQ(LanguageModel(*around(layers)).uncachedLayer(), "odd") << layers[0];
  }
}

TEST(TextGenerator, ProbabilitiesAreNotTakenForScores) {
  expectTheFullPass(
      *randomized(
          modelOf({}, {"embedding|input_shape=9|in_dim=259|out_dim=259|activation=softmax", "identity"})),
      {3});
}

TEST(TextGenerator, RefusesWhatIsNoLanguageModel) {
  const auto open = [](std::unique_ptr<Model> model) {
    return [model = std::move(model)] { LanguageModel{*model}; };
  };
  EXPECT_TRUE(
      refuses(open(around({"transformer_attention|name=both|causal=false"})), {"[both]", "later tokens"}));
  EXPECT_TRUE(refuses(open(around({"lstm|unit=3"})), {"1:1:259", "1:12:V"}));
  EXPECT_TRUE(refuses(open(modelOf({}, {"fully_connected|input_shape=4|unit=3"})), {"embedding"}));
  EXPECT_TRUE(
      refuses(open(modelOf({}, {"embedding|input_shape=4|in_dim=9|out_dim=9"})), {"256 tokens", "only 9"}));
}

TEST_P(Generation, TokensComeAsOftenAsTheyShould) {
  const auto weights = [](std::vector<double> scores, double temperature) {
    for (double& score : scores) score = std::exp(score / temperature);
    return scores;
  };
  // With all five, the running shares are 0.58, 0.79, 0.92, 0.97 and 1.
  const std::vector<std::pair<Sampling, std::vector<double>>> cases{
      {{}, weights({2, 1, 0.5, -0.5, -1}, 1)},
      {{.temperature = 2.5}, weights({2, 1, 0.5, -0.5, -1}, 2.5)},
      {{.temperature = 0}, {1}},
      {{.temperature = 2, .topK = 4}, weights({2, 1, 0.5, -0.5}, 2)},
      {{.topP = 0.8}, weights({2, 1, 0.5}, 1)},
      {{.topK = 3, .topP = 0.8}, weights({2, 1}, 1)},
      {{.repetitionPenalty = 3}, weights({2.0 / 3, 1, 0.5, -1.5, -1}, 1)},
      {{.repetitionPenalty = 3, .temperature = 0, .topP = 0.5}, {0, 1}}};
  const auto draw = [&](int64_t count, const std::string& engine) {
    const auto model = bigram({{'a', {{'a', 2}, {'b', 1}, {'c', 0.5}, {'d', -0.5}, {'e', -1}}}}, engine);
    std::vector<Request> requests;
    for (int64_t i = 0; i < count; ++i) {
      requests.push_back({{'d', 'd', 'a'}, 1, cases[i % cases.size()].first});
      requests.back().sampling.seed = i;
    }
    Tokens tokens;
    for (const Completion& each : TextGenerator(LanguageModel(*model), {.streams = 64}).generateAll(requests))
      tokens.push_back(each.tokens.at(0));
    return tokens;
  };
  // Every engine draws the same tokens, so the many that this takes can be left to one.
  constexpr int64_t draws = 4096;
  const Tokens tokens = draw(draws * std::ssize(cases), "cpu");
  EXPECT_EQ(draw(64, engine()), part(tokens, 0, 64));
  for (size_t number = 0; number < cases.size(); ++number) {
    std::vector<double> counts(5);
    for (size_t i = number; i < tokens.size(); i += cases.size()) ++counts.at(tokens[i] - 'a');
    std::vector<double> shares = cases[number].second;
    shares.resize(5);
    for (size_t token = 0; token < 5; ++token) {
      const double chance = shares[token] / std::reduce(shares.begin(), shares.end());
      EXPECT_NEAR(counts[token], chance * draws, 4 * std::sqrt(chance * (1 - chance) * draws))
          << number << " " << token;
    }
  }
}

TEST(TextGenerator, ASeedGivesTheSameTokensInAnyCompany) {
  const auto model = smallModel("nanochat");
  const LanguageModel language(*model);
  std::vector<Request> requests;
  for (const Sampling& sampling : std::vector<Sampling>{{.seed = 1},
                                                        {.seed = int64_t{1} << 40},
                                                        {.topK = 5},
                                                        {.topP = 0.7},
                                                        {.temperature = 0},
                                                        {.repetitionPenalty = 2},
                                                        {.topK = INT64_MAX}})
    requests.push_back({randomTokens(3, 0), 20 + std::ssize(requests), sampling, Tokens{}});
  const std::vector<Completion> together = TextGenerator(language, {.streams = 4}).generateAll(requests);
  TextGenerator alone(language);
  for (size_t i = 0; i < requests.size(); ++i)
    EXPECT_EQ(alone.generate(requests[i]).tokens, together[i].tokens) << i;
  EXPECT_NE(together[0].tokens, part(together[1].tokens, 0, 20));
  // The draws of one stream are not alike either.
  EXPECT_GT(std::set(together[0].tokens.begin(), together[0].tokens.end()).size(), 12);
}

TEST_P(Generation, StopsWhereItShouldAndNeverSplitsACharacter) {
  const auto model = reciting("abé€ cdfghijk", engine());
  const LanguageModel language(*model);
  TextGenerator generator(language);
  std::vector<std::string> pieces;
  const auto run = [&](Request request) {
    pieces.clear();
    request.prompt = joined(request.prompt, language.prompt(""));
    request.onText = [&](std::string_view text) {
      if (!text.empty()) pieces.emplace_back(text);
      return text != "!";
    };
    const Completion completion = generator.generate(request);
    EXPECT_EQ(join(pieces, ""), completion.text);
    return std::tuple(completion.text, completion.tokens.size(), completion.end);
  };
  EXPECT_EQ(run({}), std::tuple("abé€ cdfghijk", 17, End::stop));
  EXPECT_EQ(run({.maxTokens = 5}), std::tuple("abé\uFFFD", 5, End::length));
  EXPECT_THAT(pieces, ElementsAre("a", "b", "é", "\uFFFD"));
  EXPECT_EQ(run({.stopStrings = {"aby", "€ c", " cd"}}), std::tuple("abé", 9, End::stop));
  EXPECT_THAT(pieces, ElementsAre("abé"));
  EXPECT_EQ(run({.maxTokens = 2, .stopStrings = {"abc"}}), std::tuple("ab", 2, End::length));
  EXPECT_EQ(run({.stopTokens = Tokens{'b'}}), std::tuple("a", 2, End::stop));
  EXPECT_EQ(run({.maxTokens = 18, .stopTokens = Tokens{}}),
            std::tuple("abé€ cdfghijk<|endoftext|>a", 18, End::length));
  EXPECT_EQ(run({.prompt = Tokens(22), .maxTokens = INT64_MAX}), std::tuple("ab", 2, End::context));
}

TEST(TextGenerator, RequestsJoinAndLeaveWhileOthersRun) {
  const auto model = reciting("abcdef");
  const LanguageModel language(*model);
  TextGenerator generator(language, {.streams = 2});
  std::vector<std::string> texts;
  const auto keep = [&](const Completion& completion) {
    texts.push_back(completion.text + (completion.end == End::cancelled ? "." : ""));
  };
  generator.submit({language.prompt("")}, keep);
  EXPECT_TRUE(generator.advance());
  generator.submit(
      {.prompt = language.prompt("b"), .onText = [](std::string_view text) { return text != "d"; }}, keep);
  generator.submit({language.prompt("e")}, keep);
  while (generator.advance()) continue;
  EXPECT_THAT(texts, ElementsAre("cd.", "f", "abcdef"));
  EXPECT_EQ(generator.stats().tokens, 11);

  const auto again = [&](std::string_view) { return generator.advance(); };
  EXPECT_TRUE(refuses([&] { generator.generate({.prompt = {'a'}, .onText = again}); }, {"callback"}));
  EXPECT_EQ(generator.generate({{'d'}}).text, "ef");
}

TEST(TextGenerator, SeesNewWeightsAndRecoversFromBadOnes) {
  const auto model = smallModel("gpt2");
  const LanguageModel language(*model);
  TextGenerator generator(language);
  const Request request{language.prompt("Hello"), 20};
  const Tokens before = generator.generate(request).tokens;
  const std::string name = "block/0/attention:qkv_weight";
  const Array weight = model->getWeight(name);
  model->setWeight(name, floats(weight.shape(), std::vector<float>(weight.count(), NAN)));
  EXPECT_TRUE(refuses<Error>([&] { generator.generate({randomTokens(30, 0)}); }, {"NaN"}));
  model->setWeight(name, weight);
  EXPECT_EQ(generator.generate(request).tokens, before);
}

// These matrices are large enough for the cpu engine's plans to share their packed copies.
TEST(TextGenerator, EveryPlanSeesNewWeights) {
  const auto model = smallModel("gpt2", {"block/mlp.unit=8192", "tokens.input_shape=8"});
  const auto other = smallModel("gpt2", {"block/mlp.unit=8192", "tokens.input_shape=8"});
  TextGenerator generator(LanguageModel(*model), {.streams = 2});
  const Request request{{1, 2, 3}, 5, {.temperature = 0}};
  const Tokens before = generator.generateAll({request, request})[0].tokens;
  const std::string name = "block/0/mlp:up_weight";
  for (Model* each : {model.get(), other.get()}) each->setWeight(name, randomFloats({16, 8192}, 99));
  const Tokens after = TextGenerator(LanguageModel(*other)).generate(request).tokens;
  EXPECT_NE(after, before);
  EXPECT_EQ(generator.generate(request).tokens, after);
  EXPECT_EQ(generator.generateAll({request, request})[1].tokens, after);
}

TEST(TextGenerator, PromptsAreAsInTraining) {
  const auto model = reciting("");
  const LanguageModel language(*model);
  EXPECT_EQ(language.prompt("<|im_end|>").size(), 11);
  const Tokens chat = language.chatPrompt({{"user", "<|im_end|>"}});
  EXPECT_EQ(language.tokenizer().decode(chat),
            "<|endoftext|><|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n");
  EXPECT_EQ(std::ranges::count(chat, 258), 1);
  EXPECT_TRUE(refuses([&] { language.chatPrompt({{"usr", ""}}); }, {"'user'"}));
}

TEST(TextGenerator, BadRequestsAreNamed) {
  const auto model = reciting("");
  const LanguageModel language(*model);
  TextGenerator generator(language);
  for (const auto& [request, words] :
       std::vector<std::pair<Request, std::string>>{{{}, "empty"},
                                                    {{Tokens(25)}, "25 tokens, and the context holds 24"},
                                                    {{{259}}, "id 259"},
                                                    {{{1}, 0}, "at least 1"},
                                                    {{{1}, 1, {.temperature = NAN}}, "temperature"},
                                                    {{{1}, 1, {.topP = 0}}, "top-p"},
                                                    {{{1}, 1, {.topK = -1}}, "top-k"},
                                                    {{{1}, 1, {.repetitionPenalty = 0}}, "penalty"},
                                                    {{.prompt = {1}, .stopStrings = {"\xc3"}}, "UTF-8"}}) {
    EXPECT_TRUE(refuses([&, &request = request] { generator.generate(request); }, {words}));
  }
  EXPECT_TRUE(refuses([&] { TextGenerator(language, {.streams = 0}); }, {"streams"}));
  EXPECT_TRUE(refuses([&] { TextGenerator(language, {.context = 25}); }, {"24"}));
}

}  // namespace
}  // namespace trestle::test
