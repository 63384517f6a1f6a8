// From a graph that rounds to codes and back around its float ops, to one that computes on the codes.
#pragma once

#include "engine/program.h"

namespace trestle {

/// Drops straight_through, and moves each dequantize_linear past the views and maximum pools that follow it.
Program dequantizeLate(const Program& program);

/// After that, turns each product of codes with fixed codes into an integer_conv2d, where the engine has it.
/// That takes in the bias, batch norm, residual sum, clamp and quantize_linear that follow.
Program useIntegers(const Program& program);

/// Whether it adds two tensors of its own shape.
bool isSum(const Node& node);
/// Whether it only limits its first input, by single numbers, as a ReLU does.
bool isClamp(const Node& node);
/// For a matrix product with one matrix, or a convolution: the axis of its second operand that the outputs
/// lie along. Nothing for any other node.
std::optional<int> channelAxisOfWeights(const Node& node);

}  // namespace trestle
