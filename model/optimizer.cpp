#include "model/optimizer.h"

namespace trestle {

Scalar Optimizer::rate(Scalar step, Scalar given) const {
  const bool decaying = decayRate.has() || decaySteps.has();
  if (scheduler_ && decaying)
    throw error("has decay_rate or decay_steps, but there is a scheduler too; keep one of the two");
  Scalar rate = scheduler_ ? scheduler_->rate(step) : *learningRate;
  if (decaying) rate = exponentialRate(*learningRate, *decayRate, *decaySteps, step);
  if (*warmupSteps > 0)
    rate = rate * minimum((step + 1).to(DType::f32) / static_cast<double>(*warmupSteps), 1);
  return rate * given;
}

double Optimizer::rateAt(int64_t step, double given) const {
  const ExprBuilder folding;
  return folding.constantOf(rate(Scalar(static_cast<double>(step)).to(DType::i64), given)).value_or(NAN);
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
