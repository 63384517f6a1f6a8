// Weights from and to other frameworks, by name. docs/weights.md has the names and the layouts.
#pragma once

#include "model/checkpoint.h"

namespace trestle {

/// How a file stores the matrix of a dense layer that it calls `weight`.
enum class MatrixLayout : uint8_t {
  /// As its matrices that are not square show.
  deduced,
  /// [outputs, inputs], as torch.nn.Linear does.
  outIn,
  /// [inputs, outputs], as GPT-2's Conv1D does.
  inOut,
};

struct WeightOptions {
  /// Each is "FROM=TO", or a file of such lines. The first that fits a name of the file applies.
  std::vector<std::string> renames;
  /// Whether weights of the model, and tensors of the file, may be left without a partner.
  bool partial = false;
  MatrixLayout layout = MatrixLayout::deduced;
};

struct WeightReport : LoadReport {
  /// For each of `matched`: its tensor's name in the file, and what was done to the values.
  std::vector<std::string> sources;
};

/// Whether it is a PyTorch or Keras file, or safetensors with another program's names.
bool isForeignWeights(const std::filesystem::path& path);

/// Loads such a file, and starts the run over. If it throws, the model is unchanged.
WeightReport loadWeights(Model& model, const std::filesystem::path& path, const WeightOptions& options = {});

/// Writes safetensors with PyTorch's names and layouts, for `load_state_dict`.
void saveTorchWeights(Model& model, const std::filesystem::path& path);

/// Whether it is named or starts as a file of torch.save does.
bool isTorchFile(const std::filesystem::path& path);
/// Writes the tensors of such a file as safetensors, unchanged.
void repackTorchFile(const std::filesystem::path& from, const std::filesystem::path& to);

/// Throws InputError, with the command that converts it, if it is a TensorFlow SavedModel.
void refuseSavedModel(const std::filesystem::path& path);

}  // namespace trestle
