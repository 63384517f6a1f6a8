// What happens to a gradient on its way to the optimizer, in a model's step and in a hand-written one.
#pragma once

#include "model/optimizer.h"

namespace trestle {

/// Whether this value of clip_grad_by_norm is a limit.
bool isClipped(double limit);
/// What brings gradients with this joint squared norm within the limit.
Tensor clipFactor(double limit, const Tensor& squaredNorm);
/// Optimizer::update by the group in charge of the named weight, with WeightSpec's `decay` and `l2` added to
/// the gradient.
Tensors descend(const Optimizer& all, const std::string& name, Optimizer::Step step, double decay, double l2);

}  // namespace trestle
