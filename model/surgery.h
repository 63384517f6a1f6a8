// What the tools that rearrange a model's weights share.
#pragma once

#include "model/network.h"
#include "tensor/array.h"

namespace trestle {

/// C:H:W of each layer's first output, before its `flatten` key has had its effect.
std::vector<Dims> unflattenedShapes(Network& network);

/// The slices of `values` at these places along an axis, as f32.
Array pickSlices(const Array& values, int axis, const std::vector<int64_t>& places);

/// Whether the layer has that key, and it is true.
bool isOn(const Layer& layer, const std::string& key);

/// Whether pruning by magnitude may put zeros into it: filters and the matrices of products.
bool isMatrix(const WeightSpec& spec);

/// Of the weights that a partial load leaves `fresh`, warns of those that training will not change either.
void warnOfFrozen(const Network& network, const std::vector<std::string>& fresh);

}  // namespace trestle
