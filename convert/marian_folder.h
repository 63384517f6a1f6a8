// Hugging Face folders that hold a Marian model. Each call does nothing, and returns false, for another.
#pragma once

#include "convert/model_files.h"

namespace trestle {

class Model;

bool loadMarian(Model& model, ModelFiles& files, const std::filesystem::path& config,
                const std::vector<std::string>& overrides);
bool saveMarian(Model& model, const std::filesystem::path& folder);

}  // namespace trestle
