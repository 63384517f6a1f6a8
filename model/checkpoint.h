// Weights and training state in files. docs/files.md gives both formats.
#pragma once

#include "model/model.h"

namespace trestle {

struct Best;

/// Raised whenever an older release could misread a file. Every earlier version must still load, and a file
/// has the lowest version that says all it holds: 2 if its inputs are normalised, 3 if it has codes.
constexpr int checkpointVersion = 3;

void saveCheckpoint(Model& model, const std::filesystem::path& path, bool asBin);
/// Checks the whole file before it changes anything.
void loadCheckpoint(Model& model, const std::filesystem::path& path, bool asBin);

/// What became of each weight when a model took what it could from a file.
struct LoadReport {
  struct Skipped {
    std::string name;
    std::string reason;
  };

  std::vector<std::string> matched;
  /// In the file, but of another shape or not in the model.
  std::vector<Skipped> skipped;
  /// In the model, and left as they were.
  std::vector<std::string> fresh;
};

/// For fine-tuning: loads the weights whose names and shapes fit, with their normalisation, and starts the
/// run over. Throws, changing nothing, if none fits. A .bin file has no names, so it must fit as a whole.
LoadReport loadMatching(Model& model, const std::filesystem::path& path);
/// A line of counts, then a line for each kind.
std::string toString(const LoadReport& report);

/// Whether the file is a checkpoint that was saved with this best result.
bool holdsBest(const std::filesystem::path& path, const Best& best);
/// The description that a checkpoint at `file` carries: its data paths start from that file's folder.
Description portableDescription(const Model& model, const std::filesystem::path& file);
/// The model that a safetensors checkpoint carries.
Description readDescription(const std::filesystem::path& path);

/// Throws, in the name of `source`, unless the shapes agree apart from axes of size 1, and the types
/// are both floats or the same.
void checkFits(const Variable& variable, const TensorType& given, const std::string& source);

}  // namespace trestle
