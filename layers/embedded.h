// Layers whose structure comes from a file. A checkpoint keeps it, and so opens without that file.
#pragma once

#include <string>

namespace trestle {

/// Such a layer has the keys `model_path` and `stored_as`. In a checkpoint's description the first is the
/// checkpoint itself, and the second the layer's name there.
class Embedded {
 public:
  virtual ~Embedded() = default;
  /// All that it needs besides its weights.
  virtual std::string structure() const = 0;
};

/// Of the checkpoint's tensor that holds those bytes. With three parts, it is not taken for a weight.
inline std::string structureName(const std::string& layer) { return layer + ":structure:bytes"; }

}  // namespace trestle
