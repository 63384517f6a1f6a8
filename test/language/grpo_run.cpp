// Three rounds of GRPO. Prints each answer as [reward, prompt, answer], and each round as [loss, gradient
// norm].
#include <fmt/ranges.h>

#include "language/grpo.h"
#include "model/model.h"

using namespace trestle;

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 3)
    throw InputError("usage: grpo_run MODEL PASSES KL_PENALTY [SECTION.KEY=VALUE...]");
  Model model;
  Model reference;
  for (Model* each : {&model, &reference}) {
    each->loadFromConfig(arguments[0], {arguments.begin() + 3, arguments.end()});
    each->load("start.safetensors");
  }
  const LanguageModel language(model);
  const std::vector prompts{language.prompt("a"), language.prompt("two words"), language.prompt("")};
  const auto reward = [&](size_t prompt, const Completion& answer) {
    const int value = (answer.tokens.back() % 3) + static_cast<int>(prompt);
    fmt::print("[{}, {}, {}]\n", value, prompts[prompt], answer.tokens);
    return value;
  };
  trainGrpo(
      language, prompts, reward,
      {.rounds = 3,
       .groupSize = 4,
       .maxTokens = 7,
       .temperature = 0.8,
       .passes = std::stoi(arguments[1]),
       .clip = 0.1,
       .klPenalty = std::stod(arguments[2]),
       .reference = &reference},
      {.round = [](const GrpoStats& stats) { fmt::print("[{}, {}]\n", stats.loss, stats.gradientNorm); }});
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
