// The innermost loops over a stored matrix. They read a few of its rows side by side, where they lie.
#pragma once

#include "contexts/cpu/product/microkernel.h"
#include "graph/ops/quantized.h"

namespace trestle::cpu {

/// PanelKernel::width rows of a stored matrix, each of whole blocks.
struct Panel {
  const std::byte* first;
  int64_t pitch;
  int64_t blocks;
  /// How many of the rows count.
  int64_t rows;
};

/// A band of x times the transpose of a panel.
struct PanelProduct {
  /// Their sums stay in the first-level cache.
  static constexpr int64_t mostRows = 128;
  /// So many are multiplied at once.
  static constexpr int rowGrain = 4;

  Panel panel;
  /// From PanelKernel::prepare.
  const std::byte* x;
  int64_t rows;
  float* y;
  int64_t yPitch;
  Finish finish;
  /// The next panel, or its start, is fetched from here meanwhile.
  const std::byte* next;
};

/// For one way of storing numbers.
struct PanelKernel {
  int64_t width;
  int64_t blockElements;
  int64_t blockBytes;
  /// It may read this many bytes before a panel.
  int64_t margin;
  /// What `prepare` makes of a block's worth of x.
  int64_t preparedBytes;

  /// Lays out a band of x, [rows, depth], for `multiply`.
  void (*prepare)(std::byte* to, const float* x, int64_t depth, int64_t rows);
  /// A result depends only on its own row of x and its own row of the panel.
  void (*multiply)(const PanelProduct& product);
  /// Null for floats.
  void (*dequantize)(const Panel& panel, float* to);
};

/// The best that this processor runs. `dtype` is that of the matrix's tensor.
const PanelKernel& panelKernel(Quantization quantization, DType dtype);

}  // namespace trestle::cpu
