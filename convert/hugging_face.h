// Hugging Face's model folders. saveHuggingFace is declared in convert.h.
#pragma once

#include "convert/model_files.h"

namespace trestle {

class Model;

/// Gives an empty model its layers, weights and tokenizer, and compiles it.
void loadHuggingFace(Model& model, ModelFiles& files, const std::vector<std::string>& overrides);

}  // namespace trestle
