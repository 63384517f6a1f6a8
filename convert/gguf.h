// Language models in GGUF files. saveGguf is declared in convert.h.
#pragma once

#include "convert/convert.h"

namespace trestle {

/// Gives an empty model its layers, weights and tokenizer, and compiles it.
void loadGguf(Model& model, const std::filesystem::path& path, const std::vector<std::string>& overrides);

}  // namespace trestle
