#include "model/optimizer.h"

#include "graph/ops/elementwise.h"

namespace trestle {

Tensor Optimizer::rate(const Tensor& count) const {
  const bool decaying = decayRate.has() || decaySteps.has();
  if (scheduler_ && decaying)
    throw error("has decay_rate or decay_steps, but there is a scheduler too; keep one of the two");
  const auto formula = [&](Scalar step) -> Scalar {
    if (scheduler_) return scheduler_->rate(step);
    return decaying ? exponentialRate(*learningRate, *decayRate, *decaySteps, step) : *learningRate;
  };
  const auto warm = [&](Scalar step) {
    if (*warmupSteps == 0) return formula(step);
    return formula(step) * minimum((step + 1).to(DType::f32) / static_cast<double>(*warmupSteps), 1);
  };
  return mapAs({DType::f32, {}}, warm, count);
}

Registry<Optimizer>& optimizerTypes() {
  static Registry<Optimizer> types("optimizer");
  return types;
}

std::unique_ptr<Optimizer> createOptimizer(const std::string& type,
                                           const std::vector<std::string>& properties) {
  std::unique_ptr<Optimizer> optimizer = optimizerTypes().create(type);
  optimizer->setProperty(properties);
  return optimizer;
}

}  // namespace trestle
