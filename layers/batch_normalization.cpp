#include "graph/ops/norm.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class BatchNormalization final : public NormLayer {
  Property<double> momentum_{this, "momentum", "0.99",
                             "The share of the old value that a moving statistic keeps at each step.",
                             kinds::number(0, 1, kinds::Ends::neither)};
  Property<int64_t> axis_{this, "axis", unset,
                          "The axis that keeps its own statistics; by default 1 if C is above 1, else 3.",
                          kinds::integer(1, 3)};
  Property<std::string> meanInitializer_{this, "moving_mean_initializer", "zeros",
                                         "How the moving mean starts.", initializerKind()};
  Property<std::string> varianceInitializer_{this, "moving_variance_initializer", "ones",
                                             "How the moving variance starts.", initializerKind()};

  Property<bool> freeze_{this, "freeze_statistics", "false",
                         "Uses the moving statistics in training too, and leaves them as they are.",
                         kinds::boolean()};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const int64_t axis = axis_.valueOr(x.size(1) > 1 ? 1 : 3);
    const Dims shape = Dims::filled(4, 1).with(axis, x.shape()[axis]);
    const Tensor mean = pass.weight({"moving_mean", shape, *meanInitializer_, false});
    const Tensor variance = pass.weight({"moving_variance", shape, *varianceInitializer_, false});
    const Tensor scale = gamma(pass, shape);
    const Tensor shift = beta(pass, shape);
    if (!pass.training() || *freeze_) return {normalize(x, mean, variance, scale, shift, *epsilon)};

    Dims others;
    for (const int64_t other : allAxes(4)) {
      if (other != axis) others.push_back(other);
    }
    const Normalized batch = batchNorm(x, scale, shift, others, *epsilon);
    const auto blend = [&](Scalar moving, Scalar current) {
      return *momentum_ * moving + (1 - *momentum_) * current;
    };
    pass.update(mean, [&](const Tensor& moving) { return map(blend, moving, batch.mean); });
    pass.update(variance, [&](const Tensor& moving) { return map(blend, moving, batch.variance); });
    return {batch.y};
  }
};

const bool registered =
    layerTypes().add<BatchNormalization>("batch_normalization",
                                         "Normalises with the batch's mean and biased variance in training, "
                                         "and with their moving averages otherwise.");

}  // namespace
}  // namespace trestle
