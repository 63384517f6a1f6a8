// Translates English to French: each argument, or else each line of standard input.
#include <unistd.h>

#include <iostream>

#include "convert/convert.h"
#include "engine/context.h"
#include "engine/engine.h"
#include "language/translator.h"
#include "model/model.h"

namespace {

using namespace trestle;

/// Lines that are read before any is translated, so that those of one length can go together.
constexpr size_t linesAtOnce = 1024;

void print(const std::vector<Translation>& translations) {
  for (const Translation& translation : translations) {
    std::cout << translation.text << "\n";
    if (translation.isCut) warn("a translation reached the model's longest, and was cut there");
  }
  if (!std::cout.flush()) throw Error("cannot write to standard output");
}

void translateLines(Translator& translator) {
  const size_t most = isatty(STDIN_FILENO) != 0 ? 1 : linesAtOnce;
  std::vector<std::vector<TokenId>> sources;
  std::string line;
  for (int64_t number = 1; std::getline(std::cin, line); ++number) {
    if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
    if (line.ends_with('\r')) line.pop_back();
    try {
      sources.push_back(translator.encode(line));
    } catch (const InputError& problem) {
      throw InputError("line {}: {}", number, problem.what());
    }
    if (sources.size() == most) print(translator.translateIds(std::exchange(sources, {})));
  }
  print(translator.translateIds(sources));
}

void run(std::span<char*> arguments) {
  std::string name = "Helsinki-NLP/opus-mt-en-fr";
  std::vector<std::string> settings{"model.engine=auto"};
  std::vector<std::string> texts;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string argument = arguments[i];
    if (!argument.starts_with("--")) {
      texts.push_back(argument);
    } else if (argument == "--model" && i + 1 < arguments.size()) {
      name = arguments[++i];
    } else if (argument == "--set" && i + 1 < arguments.size()) {
      settings.emplace_back(arguments[++i]);
    } else {
      throw InputError("usage: translator [--model MODEL] [--set SECTION.KEY=VALUE]... [SENTENCE]...");
    }
  }
  const auto model = loadModel(name, settings, [](const std::string& file, int64_t done, int64_t /*total*/) {
    if (done == 0) std::cerr << "downloading " << file << "\n";
  });
  std::cerr << "engine: " << Engine::Global().getRegisteredContext(*model->engine).name << "\n";
  Translator translator(*model);
  texts.empty() ? translateLines(translator) : print(translator.translate(texts));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv, static_cast<size_t>(argc)});
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
