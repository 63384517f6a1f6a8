#pragma once

#include "layers/layer.h"

namespace trestle {

struct LayerResult {
  Tensors outputs;
  /// The first output, before its activation.
  Tensor raw;
};

/// The layer's `forward`, with what every layer's keys add to it: input_shape, distribute, activation and
/// flatten.
LayerResult runLayer(const Layer& layer, Pass& pass, const Tensors& inputs);

/// "C:H:W" as numbers.
inline Dims sampleShape(const Tensor& x) { return x.shape().slice(1, 4); }

/// Puts the layer's place and name in front of an error that has neither.
template <class Action>
auto inLayer(const Layer& layer, const Action& action) {
  try {
    return action();
  } catch (const InputError& problem) {
    if (std::string_view(problem.what()).find(layer.label()) != std::string_view::npos) throw;
    throw layer.error(problem.what());
  }
}

}  // namespace trestle
