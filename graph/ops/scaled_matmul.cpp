#include "graph/ops/scaled_matmul.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"

namespace trestle {

const Op scaledMatmulOp{
    .name = "scaled_matmul",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const TensorType unit{DType::f32, {}};
      if (!isFp8(in[0].dtype()) || !isFp8(in[1].dtype()) || in[0].rank() < 2 ||
          in[0].rank() != in[1].rank() || in[2].type() != unit || in[3].type() != unit) {
        throw InputError("needs two matrices of 8-bit floats and one f32 for each, not {}, {}, {} and {}",
                         toString(in[0].type()), toString(in[1].type()), toString(in[2].type()),
                         toString(in[3].type()));
      }
      // bf16 holds every value of both types.
      const Tensor sums = matmul(cast(in[0], DType::bf16), cast(in[1], DType::bf16));
      return {
          mapAs(sums.type(), [](Scalar sum, Scalar a, Scalar b) { return sum * a * b; }, sums, in[2], in[3])};
    },
};

Tensor inUnits(const Tensor& x, const Tensor& unit, DType dtype) {
  const auto formula = [largest = largestOf(dtype)](Scalar x, Scalar unit) {
    return minimum(maximum(x * (1 / unit), -largest), largest);
  };
  return mapAs({dtype, x.shape()}, formula, x, unit);
}

Tensor scaledMatmul(const Tensor& a, const Tensor& b, const Tensor& unitOfA, const Tensor& unitOfB) {
  return apply(scaledMatmulOp, {a, b, unitOfA, unitOfB})[0];
}

}  // namespace trestle
