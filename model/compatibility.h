// The types that nntrainer's calls on a Model take and give. api/model.h has them under nntrainer's names.
#pragma once

#include <cstdint>
#include <vector>

#include "model/training.h"

namespace trestle {

/// Every compiled model can both train and infer, so the mode changes nothing.
enum class ExecutionMode : uint8_t { TRAIN, INFERENCE, VALIDATE };

/// The values are those of ml_train_model_format_e.
enum class ModelFormat : int {
  MODEL_FORMAT_BIN,
  MODEL_FORMAT_INI,
  /// An INI file whose save_path names the .bin file beside it.
  MODEL_FORMAT_INI_WITH_BIN,
  MODEL_FORMAT_FLATBUFFER,
  MODEL_FORMAT_ONNX,
  MODEL_FORMAT_QNN,
  MODEL_FORMAT_SAFETENSORS,
};

enum class ExportMethods : uint8_t {
  METHOD_STRINGVECTOR,
  METHOD_TFLITE,
  METHOD_FLATBUFFER,
  METHOD_UNDEFINED
};

enum class ReferenceLayersType : uint8_t { BACKBONE, RECURRENT };

/// Each epoch of a run. As a number it is the status 0, since a run that fails throws.
struct History : std::vector<EpochStats> {
  operator int() const { return 0; }  // NOLINT(*-explicit-*)
};

/// nntrainer's RunStats.
struct PercentStats {
  /// From 0 to 100. It is 0 in training, and where the labels are not classes.
  float accuracy = 0;
  float loss = 0;
  int num_iterations = 0;
  int max_epoch = 0;
  int epoch_idx = 0;
  unsigned int num_correct_predictions = 0;
};

/// In place of nntrainer's RunLayerContext. A layer's tensors exist only inside a plan, so it holds nothing.
struct NoLayerContext {};

}  // namespace trestle
