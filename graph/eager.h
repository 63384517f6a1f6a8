// Where the graph meets tensors that have values. What is only declared here is defined in tensor/.
#pragma once

#include <span>

#include "graph/expr.h"
#include "graph/op.h"

namespace trestle {

/// Whether an op on these operands runs at once. Otherwise it is recorded, and those with values are
/// constants.
inline bool runsNow(std::span<const Tensor> inputs) {
  return inputs.empty() ? SiteScope::isEager() : std::ranges::all_of(inputs, &Tensor::hasValues);
}

/// With no `types`, the op checks its operands and gives them.
Tensors runNow(const Op& op, std::span<const Tensor> inputs, const Attrs& attrs,
               std::span<const TensorType> types);
Tensor viewNow(const Op& op, const Tensor& x, Attrs attrs, const Dims& shape);
/// A tensor with no axes on the engine of `neighbour`, so that each number does not need a kernel of its own.
/// `dtype` is a compute type. Nothing may write to it.
Tensor numberBeside(const Tensor& neighbour, Number value, DType dtype);
/// x, converted and broadcast.
Tensor copyAs(const Tensor& x, const TensorType& type);
Tensors placeholdersFor(std::span<const Tensor> tensors);
/// The result of an op that has nothing to add up. It still has a gradient, of zeros, for each operand.
Tensor zerosFrom(const Tensors& operands, const TensorType& type);
/// Row-major, as they are stored.
std::vector<std::byte> bytesOf(const Tensor& x);

/// While it lives, ops with no operands go where an op on `neighbour` would.
class Beside : SiteScope {
 public:
  explicit Beside(const Tensor& neighbour);
};

}  // namespace trestle
