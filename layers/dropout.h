#pragma once

#include "layers/layer.h"

namespace trestle {

/// In training, zeroes values with this chance and scales the rest up. As in nntrainer, 0.001 or less is off.
Tensor dropout(Pass& pass, const Tensor& x, double rate);
/// Whether that changes anything.
bool dropsOut(const Pass& pass, double rate);

}  // namespace trestle
