#pragma once

#include <optional>

#include "graph/tensor.h"

namespace trestle {

/// What a gradient rule is given.
struct Backward {
  const Tensors& inputs;
  const Attrs& attrs;
  const Tensors& outputs;
  /// One per output; no tensor where nothing flows back.
  const Tensors& upstream;
  /// Which inputs need a gradient. Others may be returned too, and are dropped.
  const std::vector<bool>& wanted;
};

/// Where a view's elements lie in its input's memory, in elements.
struct ViewLayout {
  Dims strides;
  int64_t offset = 0;
};

/// Everything about an op but its fast kernels. Declare each as a constant, with a name of its own.
///
/// A core op has no definition, and every engine has a kernel for it. Any other op is defined in simpler
/// ops, which is what runs on an engine that has no kernel for it.
struct Op {
  std::string_view name;
  /// Checks the operands and gives the outputs' types. If null, the definition does.
  std::vector<TensorType> (*infer)(const Tensors& inputs, const Attrs& attrs) = nullptr;
  Tensors (*definition)(const Tensors& inputs, const Attrs& attrs) = nullptr;
  /// One tensor per input, of its type. If this is null or returns none, the definition is differentiated.
  Tensors (*gradient)(const Backward& backward) = nullptr;
  /// Only for views, which need no kernel. Returns nothing if these strides force a row-major copy first.
  std::optional<ViewLayout> (*view)(const Dims& shape, const Dims& strides, const Attrs& attrs) = nullptr;
  /// For an op that can save work when some outputs are not `used`: the outputs of a node without those.
  Tensors (*prune)(const Tensors& inputs, const Attrs& attrs, const std::vector<bool>& used) = nullptr;
};

}  // namespace trestle
