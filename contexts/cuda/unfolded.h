// Convolutions on a copy of the image in which each pixel holds its neighbours too, as further channels.
#pragma once

#include <optional>

#include "contexts/codegen/routine.h"

namespace trestle::cuda {

/// A copy that a library sees in place of one of the two factors or, as number 2, of the result.
struct StagedCopy {
  size_t operand;
  int64_t bytes;
  codegen::Routine routine;
};

/// Both forms take any of the three convolutions, channels-last, and give nothing if they do not apply.
struct Unfolded {
  /// Each pixel holds its whole window, which leaves a pointwise convolution.
  static std::optional<Unfolded> wholly(const Call& call, const codegen::Target& target);
  /// For channels that do not fill the 16-byte rows of matrix units: each pixel holds one row of its window,
  /// and zeros until they do.
  static std::optional<Unfolded> byRows(const Call& call, const codegen::Target& target);

  Call rest;
  /// The image's comes first.
  std::vector<StagedCopy> copies;
};

}  // namespace trestle::cuda
