// Weights and training state in files. docs/files.md gives both formats.
#pragma once

#include "model/model.h"

namespace trestle {

struct Best;

/// Raised whenever an older release could misread a file. Every earlier version must still load.
constexpr int checkpointVersion = 1;

void saveCheckpoint(Model& model, const std::filesystem::path& path);
/// Checks the whole file before it changes anything.
void loadCheckpoint(Model& model, const std::filesystem::path& path);
/// Whether the file is a checkpoint that was saved with this best result.
bool holdsBest(const std::filesystem::path& path, const Best& best);
/// The model that a safetensors checkpoint carries.
Description readDescription(const std::filesystem::path& path);

/// Throws, in the name of `source`, unless the shapes agree apart from axes of size 1.
void checkFits(const Variable& variable, const Array& values, const std::string& source);

}  // namespace trestle
