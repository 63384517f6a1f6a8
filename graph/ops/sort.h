// Ordering along one axis. Equal elements keep their order, -0 equals 0, and a NaN is larger than any number.
#pragma once

#include "graph/op.h"

namespace trestle {

/// Attributes: `axis`, `descending`, and `count`: how many elements of each sorted row it keeps.
/// Its outputs are those of Sorted.
extern const Op sortOp;

/// The i64 positions at which a u8 vector of 0s and 1s is 1. Attribute: `count`, which must be how many there
/// are.
extern const Op nonzeroOp;

struct Sorted {
  Tensor values;
  /// i64: where along the axis each value was.
  Tensor indices;
};

Sorted sort(const Tensor& x, int axis = -1, bool descending = false);
Tensor argsort(const Tensor& x, int axis = -1, bool descending = false);
/// The k largest from the largest down, or the k smallest from the smallest up.
Sorted topK(const Tensor& x, int64_t k, int axis = -1, bool largest = true);

}  // namespace trestle
