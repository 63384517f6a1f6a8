// From text to a model that answers sums: a tokenizer, pretraining, fine-tuning and GRPO.
#include <fstream>
#include <iostream>
#include <random>

#include "data/tokenizer_trainer.h"
#include "language/grpo.h"
#include "model/datasets.h"

namespace {

using namespace trestle;
namespace fs = std::filesystem;

void say(const std::string& line) { std::cout << line << '\n' << std::flush; }

struct Sum {
  int a;
  int b;

  std::string question() const { return fmt::format("What is {} + {}?", a, b); }
  std::string answer() const { return std::to_string(a + b); }
  /// Forgets the carry from the units, if there is one.
  std::string carelessAnswer() const { return std::to_string(a + b - ((a % 10) + (b % 10) > 9 ? 10 : 0)); }
};

struct Pipeline {
  fs::path description;
  fs::path folder;
  int64_t seed;
  /// Of each stage's data and rounds.
  double share;
  std::mt19937_64 random{static_cast<uint64_t>(seed)};
  std::vector<Sum> training;
  std::vector<Sum> heldOut;

  /// A tenth of the sums up to 99 + 99 are in no stage's data, whichever way round.
  void splitSums() {
    for (int a = 0; a < 100; ++a) {
      for (int b = 0; b <= a; ++b) {
        std::vector<Sum>& set = random() % 10 == 0 ? heldOut : training;
        set.push_back({a, b});
        if (a != b) set.push_back({b, a});
      }
    }
  }

  int64_t scaled(double count) const { return std::max<int64_t>(std::llround(count * share), 1); }
  const Sum& anySum() { return training[random() % training.size()]; }

  void writeData() {
    TokenizerTrainer trainer(320);
    std::ofstream text(folder / "text.txt");
    for (int64_t i = 0; i < scaled(90000); ++i) {
      constexpr std::array forms{"{} + {} = {}", "What is {} + {}? It is {}.", "{} plus {} is {}."};
      const Sum& sum = anySum();
      const std::string line =
          fmt::format(fmt::runtime(forms[random() % forms.size()]), sum.a, sum.b, sum.answer());
      text << line << '\n';
      trainer.add(line);
    }
    std::ofstream chats(folder / "chats.jsonl");
    // Answering in a conversation is learnt suddenly, and with far fewer of them some seeds never get there.
    for (int64_t i = 0; i < scaled(20000); ++i) {
      const Sum& sum = anySum();
      chats
          << fmt::format(
                 R"({{"messages": [{{"role": "user", "content": "{}"}}, {{"role": "assistant", "content": "{}"}}]}})",
                 sum.question(), i % 2 == 0 ? sum.answer() : sum.carelessAnswer())
          << '\n';
    }
    if (!text.flush() || !chats.flush()) throw Error("cannot write the data into {}", folder.string());
    // The roles are worth a token each.
    trainer.add("user\nassistant\nuser\nassistant\n");
    const Tokenizer tokenizer = trainer.train();
    tokenizer.save(folder / "tokenizer.json");
    say(fmt::format("tokenizer: {} tokens", tokenizer.size()));
  }

  /// With the weights of the stage before, if there is one.
  std::unique_ptr<Model> open(const std::string& stage, const std::string& before) const {
    auto model = createModel();
    model->loadFromConfig(description);
    model->setProperty(
        {fmt::format("seed={}", seed), "save_path=" + (folder / (stage + ".safetensors")).string()});
    if (!before.empty()) model->load(folder / (before + ".safetensors"));
    return model;
  }

  /// Muon for the blocks' matrices and AdamW for the rest, at a rate that falls to 0 in a straight line.
  static void setOptimizer(Model& model, double rate, int64_t steps) {
    const std::shared_ptr optimizer = createOptimizer("adamw", {"torch_ref=true", "beta2=0.95"});
    optimizer->setLearningRateScheduler(
        createLearningRateScheduler("linear", {fmt::format("max_learning_rate={}", rate),
                                               "min_learning_rate=0", fmt::format("decay_steps={}", steps)}));
    optimizer->addGroup("matrices", createOptimizer("muon", {"weights=block/*_weight",
                                                             fmt::format("learning_rate={}", rate)}));
    model.setOptimizer(optimizer);
  }

  void train(const std::string& stage, const std::string& before, double rate,
             const std::string& file) const {
    const auto model = open(stage, before);
    model->setDataset(DatasetMode::train,
                      createDataset("text", {"path=" + (folder / file).string(), "packing=best_fit",
                                             file.ends_with(".txt") ? "documents=line" : "documents=json",
                                             "tokenizer_path=" + (folder / "tokenizer.json").string()}));
    setOptimizer(*model, rate, (openTrainingSamples(*model)->size() / *model->batchSize) + 1);
    const EpochStats stats = model->train().back();
    say(fmt::format("{}: {} steps, loss {:.3f}, {:.1f} s", stage, stats.step, stats.train.loss,
                    stats.train.seconds));
  }

  static std::vector<Tokens> promptsOf(const LanguageModel& language, const std::vector<Sum>& sums) {
    std::vector<Tokens> prompts;
    for (const Sum& sum : sums) prompts.push_back(language.chatPrompt({{"user", sum.question()}}));
    return prompts;
  }

  static bool isRight(const Sum& sum, const Completion& answer) {
    return answer.text == sum.answer() && answer.end == Completion::End::stop;
  }

  void test(const LanguageModel& language, const char* when) const {
    std::vector<Request> requests;
    for (const Tokens& prompt : promptsOf(language, heldOut))
      requests.push_back({prompt, 4, {.temperature = 0}});
    const std::vector<Completion> answers = TextGenerator(language, {.streams = 128}).generateAll(requests);
    int right = 0;
    for (size_t i = 0; i < heldOut.size(); ++i) right += isRight(heldOut[i], answers[i]) ? 1 : 0;
    say(fmt::format("{} GRPO: {} of {} held-out questions right", when, right, heldOut.size()));
  }

  void reinforce() const {
    const auto model = open("grpo", "fine-tuning");
    model->setProperty({"batch_size=128"});
    const int64_t rounds = scaled(300);
    setOptimizer(*model, 0.001, rounds);
    const LanguageModel language(*model);
    test(language, "before");
    const auto reward = [&](size_t prompt, const Completion& answer) {
      return isRight(training[prompt], answer) ? 1 : 0;
    };
    double total = 0;
    const auto report = [&](const GrpoStats& stats) {
      total += stats.reward;
      if (stats.round % 50 == 0)
        say(fmt::format("GRPO round {}: {:.0f}% of the last answers right", stats.round,
                        std::exchange(total, 0) * 2));
    };
    trainGrpo(language, promptsOf(language, training), reward,
              {.rounds = rounds, .groupSize = 8, .maxTokens = 4}, {.round = report});
    test(language, "after");
  }

  void run() {
    fs::create_directories(folder);
    splitSums();
    writeData();
    train("pretraining", "", 0.02, "text.txt");
    train("fine-tuning", "pretraining", 0.01, "chats.jsonl");
    reinforce();
  }
};

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 3 || argc > 5) throw InputError("usage: nanochat MODEL.ini FOLDER [SEED] [SHARE]");
    const auto number = [&]<class T>(int place, const char* name, const Kind<T>& kind, T fallback) {
      const std::optional<T> value = place < argc ? kind.parse({name, argv[place]}) : fallback;
      if (!value) throw InputError("{} is '{}'; expected {}", name, argv[place], kind.expected);
      return *value;
    };
    Pipeline{argv[1], argv[2], number(3, "SEED", kinds::integer(0), int64_t{0}),
             number(4, "SHARE", kinds::number(0, 100), 1.0)}
        .run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
