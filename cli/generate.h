// What the commands that write text have in common.
#pragma once

#include "cli/models.h"
#include "language/generator.h"

namespace trestle::cli {

/// With --tokenizer, if that was given.
LanguageModel languageOf(Model& model, const Options& options);

/// Prints a line for each of the text's.
void translate(Model& model, const std::string& text, const Options& options);

}  // namespace trestle::cli
