#include "graph/ops/quantized.h"

#include <array>

#include "graph/encodings.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// The blocks of a matrix, a row each. What is read from them has the blocks along its first axis.
class Blocks {
 public:
  Blocks(const Tensor& rows, int64_t bytes) : blocks_(reshape(rows, {-1, bytes})) {}

  Tensor bytes(int64_t first, const Dims& shape) const {
    return reshape(slice(blocks_, 1, first, first + shape.count()), each(shape));
  }
  /// An f16, with this many axes of size 1.
  Tensor half(int64_t first, int rank) const {
    const Dims one = Dims::filled(rank, 1);
    return numbers(
        one, [](Scalar low, Scalar high) { return decode(low | (high << 8), DType::f16); }, bytes(first, one),
        bytes(first + 1, one));
  }
  template <class F, class... T>
  Tensor numbers(const Dims& shape, const F& formula, const T&... inputs) const {
    return mapAs({DType::f32, each(shape)}, formula, inputs...);
  }

 private:
  Dims each(const Dims& shape) const {
    Dims all{blocks_.size(0)};
    for (const int64_t size : shape) all.push_back(size);
    return all;
  }

  Tensor blocks_;
};

/// The low half of a byte where the index along the axis is 0, and the high half where it is 1.
Scalar nibble(Scalar byte, int axis) { return (byte >> (indexAlong(axis) * 4)) & 15; }
Scalar signedByte(Scalar byte) { return (byte ^ 128) - 128; }

Tensor valuesOfQ4K(const Blocks& b) {
  // Eight runs of 32 have a scale and an offset of six bits each. Those of the last four lie in two pieces.
  const auto perRun = [&](int64_t which) {
    const auto formula = [&](Scalar unit, Scalar own, Scalar shared) {
      const Scalar later = ((shared >> static_cast<double>(4 * which)) & 15) | ((own >> 6) << 4);
      return unit * select(indexAlong(-2), later, own & 63);
    };
    return reshape(b.numbers({2, 4}, formula, b.half(2 * which, 2), b.bytes(4 + (4 * which), {1, 4}),
                             b.bytes(12, {1, 4})),
                   {-1, 4, 2, 1});
  };
  return b.numbers(
      {4, 2, 32}, [](Scalar scale, Scalar offset, Scalar byte) { return scale * nibble(byte, -2) - offset; },
      perRun(0), perRun(1), b.bytes(16, {4, 1, 32}));
}

Tensor valuesOfQ6K(const Blocks& b) {
  const auto formula = [](Scalar unit, Scalar scale, Scalar low, Scalar high) {
    const Scalar top = (high >> (indexAlong(-4) * 4 + indexAlong(-3) * 2)) & 3;
    return unit * signedByte(scale) * ((nibble(low, -4) | (top << 4)) - 32);
  };
  return b.numbers({2, 2, 2, 2, 16}, formula, b.half(208, 5), b.bytes(192, {2, 2, 2, 2, 1}),
                   b.bytes(0, {2, 1, 2, 2, 16}), b.bytes(128, {2, 1, 1, 2, 16}));
}

Tensor valuesOf(const Tensor& rows, Quantization quantization) {
  if (quantization == Quantization::none) return rows;
  const Blocks b(rows, info(quantization).bytes);
  switch (quantization) {
    case Quantization::q4_0:
      return b.numbers(
          {2, 16}, [](Scalar scale, Scalar byte) { return scale * (nibble(byte, -2) - 8); }, b.half(0, 2),
          b.bytes(2, {1, 16}));
    case Quantization::q4_1:
      return b.numbers(
          {2, 16}, [](Scalar scale, Scalar offset, Scalar byte) { return scale * nibble(byte, -2) + offset; },
          b.half(0, 2), b.half(2, 2), b.bytes(4, {1, 16}));
    case Quantization::q5_0:
      return b.numbers(
          {2, 2, 8},
          [](Scalar scale, Scalar tops, Scalar byte) {
            return scale * ((nibble(byte, -3) | (((tops >> indexAlong(-1)) & 1) << 4)) - 16);
          },
          b.half(0, 3), b.bytes(2, {2, 2, 1}), b.bytes(6, {1, 2, 8}));
    case Quantization::q8_0:
      return b.numbers(
          {32}, [](Scalar scale, Scalar byte) { return scale * signedByte(byte); }, b.half(0, 1),
          b.bytes(2, {32}));
    case Quantization::q4_k: return valuesOfQ4K(b);
    default: return valuesOfQ6K(b);
  }
}

StoredMatrix matrixOf(const Tensor& rows, int64_t quantization) {
  const StoredMatrix matrix{rows, static_cast<Quantization>(quantization)};
  const BlockInfo& block = info(matrix.quantization);
  const bool isPlain = matrix.quantization == Quantization::none;
  if (rows.rank() != 2 || rows.count() == 0 || rows.size(1) % block.bytes != 0 ||
      (isPlain ? !isFloat(rows.dtype()) : rows.dtype() != DType::u8)) {
    throw InputError(
        "{} is not rows of {}", toString(rows.type()),
        isPlain ? "floats" : fmt::format("{} blocks, of {} bytes each", block.name, block.bytes));
  }
  return matrix;
}

std::vector<StoredMatrix> matricesOf(const Tensors& inputs, const Attrs& attrs) {
  std::vector<StoredMatrix> matrices;
  for (const int64_t quantization : attrs.dims("quantizations"))
    matrices.push_back(matrixOf(inputs.at(1 + matrices.size()), quantization));
  return matrices;
}

std::vector<TensorType> inferProduct(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  int64_t outputs = 0;
  for (const StoredMatrix& matrix : matricesOf(in, attrs)) {
    if (x.rank() < 2 || !isFloat(x.dtype()) || x.size(-1) != matrix.columns())
      throw InputError("{} cannot multiply rows of {} numbers", toString(x.type()), matrix.columns());
    outputs += matrix.rows.size(0);
  }
  return {{x.dtype(), x.shape().with(-1, outputs)}};
}

Tensors defineProduct(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  Tensors parts;
  for (const StoredMatrix& matrix : matricesOf(in, attrs))
    parts.push_back(cast(matmul(x, transpose(dequantize(matrix, x.dtype()))), x.dtype()));
  return {parts.size() == 1 ? parts[0] : concat(parts, -1)};
}

}  // namespace

const BlockInfo& info(Quantization quantization) {
  static constexpr std::array<BlockInfo, 7> all{{{"none", 1, 1},
                                                 {"Q4_0", 32, 18},
                                                 {"Q4_1", 32, 20},
                                                 {"Q5_0", 32, 22},
                                                 {"Q8_0", 32, 34},
                                                 {"Q4_K", 256, 144},
                                                 {"Q6_K", 256, 210}}};
  return all.at(static_cast<size_t>(quantization));
}

int64_t StoredMatrix::columns() const {
  return rows.size(1) / info(quantization).bytes * info(quantization).elements;
}

const Op dequantizeOp{
    .name = "dequantize",
    .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
      return {{static_cast<DType>(attrs.integer("dtype")),
               {in[0].size(0), matrixOf(in[0], attrs.integer("quantization")).columns()}}};
    },
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const Tensor values = valuesOf(in[0], static_cast<Quantization>(attrs.integer("quantization")));
      return {reshape(cast(values, static_cast<DType>(attrs.integer("dtype"))), {in[0].size(0), -1})};
    },
};

const Op storedProductOp{.name = "stored_product", .infer = inferProduct, .definition = defineProduct};

Tensor dequantize(const StoredMatrix& matrix, DType dtype) {
  if (matrix.quantization == Quantization::none && matrix.rows.dtype() == dtype) return matrix.rows;
  return apply(dequantizeOp, {matrix.rows},
               {{"quantization", static_cast<int64_t>(matrix.quantization)},
                {"dtype", static_cast<int64_t>(dtype)}})[0];
}

Tensor storedProduct(const Tensor& x, const std::vector<StoredMatrix>& matrices) {
  if (matrices.empty() || matrices.size() > Dims::maxRank)
    throw InputError("stored_product: takes 1 to {} matrices, not {}", Dims::maxRank, matrices.size());
  Tensors inputs{x};
  Dims quantizations;
  for (const StoredMatrix& matrix : matrices) {
    inputs.push_back(matrix.rows);
    quantizations.push_back(static_cast<int64_t>(matrix.quantization));
  }
  return apply(storedProductOp, inputs, {{"quantizations", quantizations}})[0];
}

}  // namespace trestle
