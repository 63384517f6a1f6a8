// precision = fp8. A step is written as for bf16, and then the factors of its large products become 8-bit
// floats. Each such tensor has a unit, which follows its largest value. A batch uses the units that those
// before it left, so the kernel that makes a tensor can also convert it and find its maximum.
#pragma once

#include "model/step.h"

namespace trestle {

/// The owner of the numbers that it keeps in a TrainingState.
constexpr const char* fp8Owner = "fp8";
/// The first batches only measure: weights that start at zero, and the gradients behind them, grow too fast.
constexpr int64_t measuredBatches = 8;

/// How many batches have measured so far. With inputs or a share of another size, or other weights frozen, a
/// step has other gradients and other units.
Variable& measuredCount(TrainingState& state, const Network& network, const BatchType& batch);

/// Changes the products behind `loss` and `gradients`, which are in the program, and has it update the units.
Program withFp8(const Program& program, StepKind::Fp8 part, TrainingState& state, const Network& network,
                const BatchType& batch, const Tensor& loss, const Tensors& gradients);

}  // namespace trestle
