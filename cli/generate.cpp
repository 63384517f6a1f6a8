#include "cli/generate.h"

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/terminal_text.h"
#include "engine/system.h"
#include "language/translator.h"

namespace trestle::cli {
namespace {

constexpr int64_t longestPrompt = int64_t{64} << 20;
/// A conversation's cache starts with room for this and an answer. A larger one must be filled afresh.
constexpr int64_t shortChat = 1024;

/// As a data set would read it, but it may be a pipe.
std::string textOf(const std::string& path) {
  const MemoryFile copy(readFile(path, longestPrompt));
  try {
    const TextFile file(copy.path(), TextFile::Unit::file, "");
    std::string text;
    for (const std::string_view block : file.blocks())
      file.read(block, [&](const Document& part) { text += part.text; });
    return text;
  } catch (const InputError& problem) {
    const std::string_view message = problem.what();
    if (!message.starts_with(copy.path())) throw;
    throw InputError("{}{}", path, message.substr(copy.path().size()));
  }
}

Tokens promptOf(const GenerateOptions& own, const LanguageModel& language) {
  const std::string text = own.promptFile.empty() ? own.prompt : textOf(own.promptFile);
  if (!own.chats && !own.system) return language.prompt(text);
  std::vector<Message> messages{{"user", text}};
  if (own.system) messages.insert(messages.begin(), {"system", *own.system});
  return language.chatPrompt(messages);
}

double rate(int64_t tokens, double seconds) { return static_cast<double>(tokens) / seconds; }

volatile std::sig_atomic_t interrupted = 0;

/// Prints the text as it comes, unless the output is JSON.
Completion write(TextGenerator& generator, Tokens prompt, int64_t seed, const Options& options,
                 bool isAnswer) {
  const GenerateOptions& own = options.generate;
  Request request{std::move(prompt), own.maxTokens, own.sampling, {}, own.stopStrings};
  request.sampling.seed = seed;
  if (own.ignoresEnd) request.stopTokens.emplace();
  const bool toTerminal = os::isTerminal(stdout);
  const char* noColor = std::getenv("NO_COLOR");
  TerminalText terminal(isAnswer && (noColor == nullptr || *noColor == 0));
  request.onText = [&](std::string_view text) {
    if (!options.json) printPart(toTerminal ? terminal.push(text) : text);
    return interrupted == 0;
  };
  Completion completion = generator.generate(std::move(request));
  if (!options.json && !completion.text.ends_with('\n')) print(terminal.finish());
  return completion;
}

Json fieldsOf(const Completion& completion, int64_t promptTokens) {
  return {{"text", completion.text},
          {"tokens", completion.tokens},
          {"end", toString(completion.end)},
          {"prompt_tokens", promptTokens}};
}

void noteFullContext(const Completion& completion, const LanguageModel& language) {
  if (completion.end == Completion::End::context)
    note(fmt::format("note: stopped because the model's context of {} tokens is full", language.context()));
}

/// The next line that is not blank.
std::optional<std::string> readTurn() {
  for (std::string line;;) {
    if (os::isTerminal(stdin)) std::cerr << "> ";
    if (!std::getline(std::cin, line)) return {};
    if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
    if (line.ends_with('\r')) line.pop_back();
    if (line.find_first_not_of(" \t") != std::string::npos) return line;
  }
}

/// Forgets the oldest exchanges until `room` tokens are left for the answer, or only the newest turn is.
Tokens fittedPrompt(std::vector<Message>& history, const LanguageModel& language, int64_t room) {
  const int64_t first = history[0].role == "system" ? 1 : 0;
  Tokens prompt = language.chatPrompt(history);
  while (std::ssize(prompt) + room > language.context() + 1 && std::ssize(history) > first + 1) {
    history.erase(history.begin() + first, history.begin() + first + 2);
    prompt = language.chatPrompt(history);
  }
  return prompt;
}

}  // namespace

LanguageModel languageOf(Model& model, const Options& options) {
  if (Translator::takes(model))
    throw InputError("{} is a translation model, so it cannot chat or be served; use `trestle generate`",
                     options.model);
  const std::string& tokenizer = options.generate.tokenizer;
  LanguageModel language(model, tokenizer.empty() ? std::nullopt : std::optional(Tokenizer::load(tokenizer)));
  if (!language.uncachedLayer().empty())
    note(fmt::format("note: [{}] cannot use a cache, so the whole context is computed for each token",
                     language.uncachedLayer()));
  return language;
}

void generate(const Options& options) {
  const GenerateOptions& own = options.generate;
  own.sampling.check();
  const std::unique_ptr<Model> model = openTrainedModel(options);
  if (Translator::takes(*model)) {
    translate(*model, own.promptFile.empty() ? own.prompt : textOf(own.promptFile), options);
    return;
  }
  const LanguageModel language = languageOf(*model, options);
  Tokens prompt = promptOf(own, language);
  const int64_t promptTokens = std::ssize(prompt);
  TextGenerator generator(language, {.context = capacityFor(language, promptTokens, own.maxTokens)});
  const Completion completion =
      write(generator, std::move(prompt), *model->seed, options, own.chats || own.system);
  if (!options.json) {
    noteFullContext(completion, language);
    return;
  }
  const TextGenerator::Stats& stats = generator.stats();
  Json fields = fieldsOf(completion, promptTokens);
  fields.update({{"prompt_tokens_per_s", rate(promptTokens, stats.promptSeconds)},
                 {"tokens_per_s", rate(stats.tokens, stats.seconds)},
                 {"setup_s", stats.setupSeconds}});
  printJson(fields);
}

void chat(const Options& options) {
  const GenerateOptions& own = options.generate;
  own.sampling.check();
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const LanguageModel language = languageOf(*model, options);
  std::optional<TextGenerator> generator;
  int64_t held = 0;
  const auto generatorFor = [&](const Tokens& prompt) -> TextGenerator& {
    const int64_t needed = capacityFor(language, std::max(std::ssize(prompt), shortChat), own.maxTokens);
    if (generator && needed <= held) return *generator;
    held = needed;
    return generator.emplace(language, GeneratorOptions{.context = held, .reusesPrefixes = true});
  };
  // Before anything is typed.
  const Tokens blank = language.chatPrompt({{"user", ""}});
  generatorFor(blank).check({blank, own.maxTokens, own.sampling, {}, own.stopStrings});
  const bool isTyped = os::isTerminal(stdin);
  if (isTyped) note("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves.");

  std::vector<Message> history;
  while (const std::optional<std::string> line = readTurn()) {
    if (*line == "/clear") {
      history.clear();
      continue;
    }
    if (history.empty() && own.system) history.push_back({"system", *own.system});
    std::vector<Message> next = history;
    next.push_back({"user", *line});
    const Tokens prompt = fittedPrompt(next, language, std::min(own.maxTokens, language.context() / 4));
    if (isTyped && std::ssize(prompt) > language.context()) {
      note(fmt::format("note: that makes {} tokens, and the context holds {}; shorten it", prompt.size(),
                       language.context()));
      continue;
    }
    if (next.size() <= history.size()) note("note: the context is full, so the oldest turns are forgotten");

    interrupted = 0;
    if (isTyped) std::signal(SIGINT, [](int) { interrupted = 1; });
    const Completion completion = write(generatorFor(prompt), prompt, *model->seed, options, true);
    if (isTyped) std::signal(SIGINT, SIG_DFL);
    history = std::move(next);
    history.push_back({"assistant", completion.text});
    if (options.json) {
      Json fields = fieldsOf(completion, std::ssize(prompt));
      fields["cached_tokens"] = completion.cachedTokens;
      printJson(fields);
    } else if (completion.end == Completion::End::length) {
      note(fmt::format("note: stopped after {} tokens; --max-tokens allows more", own.maxTokens));
    } else {
      noteFullContext(completion, language);
    }
  }
}

}  // namespace trestle::cli
