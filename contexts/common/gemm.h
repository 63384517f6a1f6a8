// A matmul call in the terms that matrix libraries use.
#pragma once

#include "engine/call.h"

namespace trestle {

/// c[m, n] = a[m, k] x b[k, n] at each position of `batch`.
struct Gemm {
  struct Matrix {
    /// Whether columns, not rows, are contiguous. Never set for c.
    bool transposed = false;
    /// Elements from one row to the next, or one column if transposed. At least their length.
    int64_t leading = 0;
    /// One per axis of `batch`, in elements; 0 where the matrix is shared.
    Dims batchStrides;

    int64_t rowStride() const { return transposed ? 1 : leading; }
    int64_t columnStride() const { return transposed ? leading : 1; }
  };

  /// For KernelRule::claim: asks for a row-major result, and for a row-major copy of each factor that has
  /// neither contiguous rows nor contiguous columns. An epilogue's operands are left alone.
  static void require(Call& call);
  /// Takes a call that `require` has seen.
  explicit Gemm(const Call& call);

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  /// At least one axis. Axes that only stack rows of a against one b are part of m, and the rest are merged
  /// where they can be, so there are several only when the factors are broadcast along different axes.
  Dims batch;
  Matrix a;
  Matrix b;
  Matrix c;
};

}  // namespace trestle
