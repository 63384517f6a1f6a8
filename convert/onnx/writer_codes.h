// Quantised models in ONNX's QDQ form: float ops between QuantizeLinear and DequantizeLinear.
#pragma once

#include "convert/onnx/writer.h"
#include "engine/program.h"

namespace trestle::onnx {

/// Folds scales into weights, as the planner does. It gives what runtimes look for when they choose integer
/// kernels: codes, scales and zero points as constants, and each convolution with its batch norm folded in
/// and an int32 bias.
Program withConstantCodes(const Program& program);

/// A quantize_linear or a dequantize_linear.
std::string writeCodes(Writer& out, const Node& node);

}  // namespace trestle::onnx
