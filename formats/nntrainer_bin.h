// nntrainer's FP32 weights file: the weights, then perhaps "adam" and its moments, then perhaps two counters.
// It holds no names or shapes, so only its size and that marker tell whether it fits a model.
#pragma once

#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "tensor/array.h"

namespace trestle {

struct BinFile {
  std::vector<Array> weights;
  /// m, then v, for each trained weight; or empty. Moments imply the marker and need `progress`.
  std::vector<Array> moments;
  bool adamMarker = false;
  /// Epoch and iteration.
  std::optional<std::pair<uint32_t, uint32_t>> progress;
};

/// `shapes` and `trained` have an entry for each weight, in execution order.
BinFile readBin(const std::filesystem::path& path, const std::vector<Dims>& shapes,
                const std::vector<bool>& trained);

/// Writes atomically, converting to f32.
void writeBin(const std::filesystem::path& path, const BinFile& file);

}  // namespace trestle
