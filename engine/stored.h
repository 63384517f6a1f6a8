// Weights that stay as a file has them, and where it has them, until something changes them.
#pragma once

#include "engine/program.h"
#include "graph/ops/quantized.h"

namespace trestle {

/// Row-major host memory, which `bytes` keeps alive: usually part of a mapped file.
struct StoredRows {
  /// As StoredMatrix::rows.
  TensorType type;
  Quantization quantization = Quantization::none;
  std::shared_ptr<const std::byte> bytes;
};

struct StoredWeight {
  /// One below the other, they make up a matrix.
  std::vector<StoredRows> pieces;
  /// Whether the weight is that matrix's transpose, as a dense layer's is of a file's [outputs, inputs].
  bool transposed = false;
  /// The pieces as variables of the weight's engine.
  std::vector<StoredMatrix> matrices;
  /// Instead of all that: the weight, as ops on other variables.
  Tensor value;
};

/// Gives an f32 variable, a matrix in its last two axes, the value of these pieces. Plans that only read it
/// use them in its place. It gets memory of its own once it is trained or written.
void store(Variable& variable, std::vector<StoredRows> pieces, bool transposed);

/// The stored variables that the program reads and does not update.
std::vector<std::shared_ptr<Variable>> storedVariables(const Program& program);

/// The planner's pass: has those read from their pieces. A product with the transpose of a stored matrix
/// becomes a storedProduct, and a look-up of its rows dequantises just those.
Program readStored(const Program& program);

/// Its next: a product with the 16-bit copy of a fixed weight becomes a storedProduct too, on an engine that
/// makes bundles of those and claims this one. The copy is then kept with its rows along the sum.
Program storeNarrowed(const Program& program);

}  // namespace trestle
