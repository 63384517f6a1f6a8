#include <bit>
#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "language/generator.h"

namespace trestle::cli {
namespace {

constexpr int64_t longestPrompt = int64_t{64} << 20;

/// As a data set would read it.
std::string textOf(const std::string& path) {
  const TextFile file(path, TextFile::Unit::file, "");
  std::string text;
  for (const std::string_view block : file.blocks()) {
    file.read(block, [&](const Document& part) { text += part.text; });
    if (std::ssize(text) > longestPrompt)
      throw InputError("{}: a prompt may have {} MiB", path, longestPrompt >> 20);
  }
  return text;
}

Tokens promptOf(const GenerateOptions& own, const LanguageModel& language) {
  const std::string text = own.promptFile.empty() ? own.prompt : textOf(own.promptFile);
  if (!own.chats && !own.system) return language.prompt(text);
  std::vector<Message> messages{{"user", text}};
  if (own.system) messages.insert(messages.begin(), {"system", *own.system});
  return language.chatPrompt(messages);
}

double rate(int64_t tokens, double seconds) { return static_cast<double>(tokens) / seconds; }

}  // namespace

void generate(const Options& options) {
  const GenerateOptions& own = options.generate;
  own.sampling.check();
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const LanguageModel language(
      *model, own.tokenizer.empty() ? std::nullopt : std::optional(Tokenizer::load(own.tokenizer)));
  if (!language.uncachedLayer().empty())
    note(fmt::format("note: [{}] cannot use a cache, so the whole context is computed for each token",
                     language.uncachedLayer()));

  Request request{promptOf(own, language), own.maxTokens, own.sampling, {}, own.stopStrings};
  request.sampling.seed = *model->seed;
  if (own.ignoresEnd) request.stopTokens.emplace();
  if (!options.json) {
    request.onText = [](std::string_view text) {
      printPart(text);
      return true;
    };
  }
  const int64_t promptTokens = std::ssize(request.prompt);
  // A power of two, so that runs of about one length find the same kernels in a device's cache.
  const uint64_t needed = promptTokens + std::clamp<int64_t>(own.maxTokens, 1, language.context());
  TextGenerator generator(language,
                          {.context = std::min<int64_t>(std::bit_ceil(needed), language.context())});
  const Completion completion = generator.generate(std::move(request));

  const TextGenerator::Stats& stats = generator.stats();
  if (options.json) {
    constexpr std::array ends{"stop", "length", "context"};
    printJson({{"text", completion.text},
               {"tokens", completion.tokens},
               {"end", ends.at(static_cast<size_t>(completion.end))},
               {"prompt_tokens", promptTokens},
               {"prompt_tokens_per_s", rate(promptTokens, stats.promptSeconds)},
               {"tokens_per_s", rate(stats.tokens, stats.seconds)},
               {"setup_s", stats.setupSeconds}});
    return;
  }
  if (!completion.text.ends_with('\n')) print("");
  if (completion.end == Completion::End::context)
    note(fmt::format("note: stopped because the model's context of {} tokens is full", language.context()));
}

}  // namespace trestle::cli
