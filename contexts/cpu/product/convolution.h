#pragma once

#include "contexts/cpu/product/product.h"
#include "graph/ops/window.h"

namespace trestle::cpu {

/// A call to any of the convolution ops. Images are channels-last, and filters [KH, KW, C / groups, F] in
/// memory.
struct Convolution {
  explicit Convolution(const Call& call);

  Window window;
  /// The shapes of x and y, whichever way the op runs.
  Dims image;
  Dims result;
  int64_t batch;
  int64_t channels;
  int64_t filters;
  int64_t groups;
  Epilogue epilogue;
};

/// Null unless Winograd's algorithm applies to the call and saves time.
std::unique_ptr<Kernel> winogradKernel(const Call& call, int threads);
/// For a grouped call with one channel and one filter in each group.
std::unique_ptr<Kernel> depthwiseKernel(const Call& call, int threads);

}  // namespace trestle::cpu
