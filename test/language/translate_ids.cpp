// Usage: translate_ids MODEL BATCH [SECTION.KEY=VALUE]...
// Translates each line of ids into a line of ids. On standard error it gives the seconds that this took,
// and those of them that went into plans.
#include <fmt/format.h>

#include <chrono>
#include <iostream>
#include <iterator>
#include <sstream>

#include "convert/convert.h"
#include "language/translator.h"
#include "model/model.h"

int main(int argc, char** argv) try {
  using namespace trestle;
  if (argc < 3) return 2;
  const auto model = loadModel(argv[1], {argv + 3, argv + argc});
  Translator translator(*model, {.batch = std::stoi(argv[2])});
  std::vector<std::vector<TokenId>> sources;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream ids(line);
    sources.emplace_back(std::istream_iterator<TokenId>(ids), std::istream_iterator<TokenId>());
  }
  const auto began = std::chrono::steady_clock::now();
  const std::vector<Translation> translations = translator.translateIds(sources);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
  for (const Translation& translation : translations) fmt::print("{}\n", fmt::join(translation.tokens, " "));
  std::cerr << seconds.count() << " " << translator.setupSeconds() << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
