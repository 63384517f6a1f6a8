// The names and layouts under which other frameworks keep each of our weights.
#pragma once

#include "convert/weights.h"
#include "model/network.h"

namespace trestle {

struct WeightForm {
  /// What follows the layer's name.
  std::string name;
  /// Of their tensor. Empty if any will do that is ours apart from axes of size 1.
  Dims stored;
  /// Our values, in order, are those of their tensor under this shape, these strides and this offset.
  Dims view;
  Dims strides;
  int64_t offset = 0;
  /// For the report.
  std::string change;
  /// Unless `deduced`, the form holds only in files of that layout.
  MatrixLayout layout = MatrixLayout::deduced;
  /// PyTorch's GRU has the reset gate first.
  bool swapsGates = false;
  /// A second tensor, to be added.
  std::string added;
  /// Their one bias is our other one.
  bool isZero = false;

  bool fits(const Dims& theirs) const;
  Array toOurs(const float* theirs, const Dims& shape) const;
  /// Writes its share of `theirs`, which is f32.
  void toTheirs(Array ours, Array& theirs) const;
};

/// Never empty. PyTorch's own comes first, where it has one.
std::vector<WeightForm> formsOf(const Network& network, const Weight& weight);

/// For each layer that reads a flattened image: where each value of its input is when images are
/// channels-last. Empty for other layers.
std::vector<std::vector<int64_t>> channelsLastPlaces(Network& network);

}  // namespace trestle
