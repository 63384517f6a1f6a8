// The tensors of another framework's file, whatever its format.
#pragma once

#include "convert/weights.h"

namespace trestle {

struct WeightSource {
  struct Entry {
    TensorType type;
    std::function<std::shared_ptr<const float>()> read;
  };

  /// For messages.
  std::string path;
  std::map<std::string, Entry> tensors;
  bool isFromTorch = false;
  bool isChannelsLast = false;
};

WeightReport loadWeights(Model& model, const WeightSource& source, const WeightOptions& options);

}  // namespace trestle
