// `generate` for a translation model.

#include <chrono>
#include <nlohmann/json.hpp>

#include "cli/generate.h"
#include "cli/terminal_text.h"
#include "engine/system.h"
#include "language/translator.h"

namespace trestle::cli {
namespace {

void refuseSampling(const GenerateOptions& own) {
  const Sampling usual;
  const Sampling& given = own.sampling;
  for (const auto& [name, isGiven] :
       {std::pair("--temperature", given.temperature != usual.temperature && given.temperature != 0),
        {"--top-k", given.topK != usual.topK},
        {"--top-p", given.topP != usual.topP},
        {"--repetition-penalty", given.repetitionPenalty != usual.repetitionPenalty},
        {"--stop", !own.stopStrings.empty()},
        {"--ignore-end", own.ignoresEnd},
        {"--chat", own.chats},
        {"--system", own.system.has_value()},
        {"--tokenizer", !own.tokenizer.empty()}}) {
    if (isGiven)
      throw InputError(
          "{} is not for a translation model; `trestle keys translation_target` has its settings", name);
  }
}

}  // namespace

void translate(Model& model, const std::string& text, const Options& options) {
  refuseSampling(options.generate);
  Translator translator(model, {.maxTokens = options.generate.maxTokens});
  std::vector<std::vector<TokenId>> sources;
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find('\n', start), text.size());
    try {
      sources.push_back(translator.encode(std::string_view(text).substr(start, end - start)));
    } catch (const InputError& problem) {
      throw InputError("line {} of the prompt: {}", sources.size() + 1, problem.what());
    }
  }
  const auto began = std::chrono::steady_clock::now();
  const std::vector<Translation> translations = translator.translateIds(sources);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count() -
                         translator.setupSeconds();
  double read = 0;
  double written = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    read += static_cast<double>(sources[i].size());
    written += static_cast<double>(translations[i].tokens.size());
  }
  for (size_t i = 0; const Translation& translation : translations) {
    const std::vector<TokenId>& source = sources[i++];
    if (options.json) {
      printJson({{"text", translation.text},
                 {"tokens", translation.tokens},
                 {"score", translation.score},
                 {"end", translation.isCut ? "length" : "stop"},
                 {"source", source},
                 {"prompt_tokens", source.size()},
                 {"prompt_tokens_per_s", read / seconds},
                 {"tokens_per_s", written / seconds},
                 {"setup_s", translator.setupSeconds()}});
      continue;
    }
    print(os::isTerminal(stdout) ? TerminalText(false).push(translation.text) : translation.text);
    if (translation.isCut)
      note(fmt::format("note: line {} stopped at the limit of {} tokens", i, translation.tokens.size()));
  }
}

}  // namespace trestle::cli
