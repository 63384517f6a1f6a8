// Sampling as ops, with settings of its own for each row.
#pragma once

#include <span>

#include "graph/tensor.h"
#include "language/sampling.h"
#include "tensor/array.h"

namespace trestle {

/// The work that some settings need. A graph that was written for it serves any that need no more.
struct Choice {
  Choice(std::span<const Sampling> rows, int64_t vocabulary);

  /// For `choose`, padded to `count` rows.
  static std::vector<Array> settings(std::span<const Sampling> rows, int64_t count);
  /// `scores` are f32 [B, V], and `places` i64 [B, 1]. `history` is i64 [B, any], with negative ids for none,
  /// and is read only if there is a penalty. Gives i64 [B, 1], or -1 where the chosen score is not finite.
  Tensor choose(const Tensor& scores, const Tensors& settings, const Tensor& places,
                const Tensor& history) const;

  auto operator<=>(const Choice&) const = default;

  bool penalizes = false;
  bool draws = false;
  /// How many of the best scores must be sorted.
  int64_t sorted = 0;
};

}  // namespace trestle
