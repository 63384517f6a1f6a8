// Stored matrices: dequantising them, and products with them.
#include "conformance/case.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/quantized.h"

namespace trestle::conformance {
namespace {

using enum Quantization;

struct Piece {
  Quantization quantization;
  int64_t rows;
  /// For `none`.
  DType dtype = DType::bf16;
};

Input inputOf(const Piece& piece, int64_t columns) {
  const BlockInfo& block = info(piece.quantization);
  if (piece.quantization == none) return {{piece.rows, columns}, -1, 1, 0x1p-6, piece.dtype};
  return {{piece.rows, columns / block.elements * block.bytes}, 0, 255, 1, DType::u8};
}

/// Random bytes, with the f16s among them made small powers of two of either sign.
StoredMatrix matrixOf(const Tensor& rows, Quantization quantization) {
  if (quantization == none) return {rows};
  const auto tame = [&](Scalar byte) {
    const bool isWide = quantization == q4_k || quantization == q6_k || quantization == q8_0;
    const Scalar place = indexAlong(-1) % static_cast<double>(info(quantization).bytes);
    const Scalar isHalf =
        quantization == q6_k ? place >= 208 : place < (quantization == q4_1 || quantization == q4_k ? 4 : 2);
    return select(isHalf, select(place & 1, (byte & 0x84) | (isWide ? 0x10 : 0x28), 0), byte);
  };
  return {map(tame, rows), quantization};
}

Case dequantizing(Quantization quantization) {
  return {fmt::format("dequantize_{}", info(quantization).name),
          {inputOf({quantization, 3}, 512)},
          [=](const Tensors& x) -> Tensors { return {dequantize(matrixOf(x[0], quantization))}; },
          false};
}

/// Every 32 numbers of x are whole 128ths up to 127, which they reach, so rounding them to 8 bits is exact.
Case product(int64_t rows, int64_t columns, const std::vector<Piece>& pieces) {
  Case made{
      fmt::format("stored_product_{}x{}", rows, columns), {{{rows, columns}, -0.5, 0.5, 0x1p-7}}, {}, false};
  for (const Piece& piece : pieces) {
    made.name += fmt::format(
        "_{}", piece.quantization == none ? toString(piece.dtype) : info(piece.quantization).name);
    made.inputs.push_back(inputOf(piece, columns));
  }
  made.build = [=](const Tensors& in) -> Tensors {
    std::vector<StoredMatrix> matrices;
    for (const Piece& piece : pieces)
      matrices.push_back(matrixOf(in[1 + matrices.size()], piece.quantization));
    const Tensor x = map([](Scalar x) { return select(indexAlong(-1) % 32, x, 127 * 0x1p-7); }, in[0]);
    return {storedProduct(x, matrices)};
  };
  return made;
}

Case finishedProduct() {
  Case made = product(6, 64, {{q4_0, 40}, {none, 35}});
  made.name += "_bias_addend";
  made.inputs.push_back({{75}});
  made.inputs.push_back({{6, 75}});
  made.build = [build = made.build](const Tensors& in) -> Tensors { return {build(in)[0] + in[3] + in[4]}; };
  return made;
}

const bool added = addCases({
    dequantizing(q4_0),
    dequantizing(q4_1),
    dequantizing(q5_0),
    dequantizing(q8_0),
    dequantizing(q4_k),
    dequantizing(q6_k),
    product(1, 96, {{q4_0, 37}, {q8_0, 16}, {none, 5}}),
    product(5, 512, {{q4_k, 18}, {q6_k, 33}}),
    product(21, 160, {{q4_1, 32}, {q5_0, 19}}),
    product(1, 512, {{q4_k, 70}, {q6_k, 65}, {q4_1, 3}, {q5_0, 40}}),
    product(134, 64, {{q8_0, 100}, {q4_0, 97}, {q8_0, 1}}),
    product(1, 48, {{none, 70}, {none, 33, DType::f16}, {none, 64, DType::f32}}),
    product(7, 37, {{none, 35}, {none, 33, DType::f16}, {none, 3, DType::f32}}),
    finishedProduct(),
});

}  // namespace
}  // namespace trestle::conformance
