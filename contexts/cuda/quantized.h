// Reading the rows of a stored matrix on the device.
#pragma once

#include "contexts/codegen/routine.h"
#include "graph/ops/quantized.h"

namespace trestle::cuda {

/// Defines `eight(format, row, k, w)`, which decodes a row's numbers from k, a multiple of 8, into f32 w[8].
/// The row may be in any memory. If it is of floats it starts at a multiple of 16 bytes, and otherwise of 2.
extern const std::string_view decodingFunctions;
/// The `format` for it.
std::string formatName(Quantization quantization, DType dtype);

/// Whether `eight` can read these rows; asks for their layout.
bool claimStoredRows(Operand& rows, Quantization quantization);

bool claimDequantize(Call& call);
codegen::Routine generateDequantize(const Call& call);

}  // namespace trestle::cuda
