// Normalisations. y has the dtype of x; statistics have its compute type and size 1 on the reduced axes.
#pragma once

#include "graph/op.h"

namespace trestle {

// All have the attributes `axes` and `epsilon`.
/// (x, gamma, beta) -> (y, mean, variance).
extern const Op batchNormOp;
extern const Op layerNormOp;
/// (dy, x, gamma, mean, variance) -> (dx, dgamma, dbeta).
extern const Op batchNormGradOp;
extern const Op layerNormGradOp;
/// (x, gamma) -> (y, scale), over the last axis: scale = 1 / sqrt(mean(x^2) + epsilon).
extern const Op rmsNormOp;
/// (dy, x, gamma, scale) -> (dx, dgamma).
extern const Op rmsNormGradOp;

struct Normalized {
  Tensor y;
  Tensor mean;
  /// Biased: divided by the count.
  Tensor variance;
};

/// gamma * (x - mean) / sqrt(variance + epsilon) + beta, with statistics that are already known.
Tensor normalize(const Tensor& x, const Tensor& mean, const Tensor& variance, const Tensor& gamma,
                 const Tensor& beta, double epsilon);
/// Statistics over `axes`; gamma and beta have the statistics' shape.
Normalized batchNorm(const Tensor& x, const Tensor& gamma, const Tensor& beta, const Dims& axes,
                     double epsilon);
/// Statistics over `axes`; gamma and beta share any shape that broadcasts to x.
Tensor layerNorm(const Tensor& x, const Tensor& gamma, const Tensor& beta, const Dims& axes, double epsilon);
/// gamma has one value for each position along the last axis.
Tensor rmsNorm(const Tensor& x, const Tensor& gamma, double epsilon);

}  // namespace trestle
