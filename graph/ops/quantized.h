// Matrices as files store them, in floats of any width or in GGUF's quantised blocks, and products with them.
#pragma once

#include "graph/op.h"

namespace trestle {

/// How the numbers of a row are stored: as the tensor's own floats, or as u8 that are GGUF's blocks.
enum class Quantization : uint8_t { none, q4_0, q4_1, q5_0, q8_0, q4_k, q6_k };

struct BlockInfo {
  /// As GGUF has it, such as "Q4_0".
  std::string_view name;
  int64_t elements;
  int64_t bytes;
};
/// For `none` both counts are 1.
const BlockInfo& info(Quantization quantization);

struct StoredMatrix {
  /// [N, K] floats, or u8 [N, the bytes of K numbers].
  Tensor rows;
  Quantization quantization = Quantization::none;

  int64_t columns() const;
};

/// A stored matrix's rows -> [N, K]. Attributes: `quantization` and `dtype`. It is never hoisted where an
/// engine has a kernel for it, so the weight stays as small as it was.
extern const Op dequantizeOp;
/// (x [..., K], and the rows of each matrix) -> [..., all their N], in x's dtype. Attribute: `quantizations`,
/// one for each matrix. Against quantised rows a kernel may round x to 8 bits in blocks, as llama.cpp does.
extern const Op storedProductOp;

/// In f32 the values are exact.
Tensor dequantize(const StoredMatrix& matrix, DType dtype = DType::f32);
/// x times the transpose of the matrices, which are taken as one below the other.
Tensor storedProduct(const Tensor& x, const std::vector<StoredMatrix>& matrices);

}  // namespace trestle
