#include "model/update.h"

#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

/// nntrainer treats a limit this small as none, and adds it to the norm.
constexpr double clipEpsilon = 1e-6;

}  // namespace

bool isClipped(double limit) { return limit > clipEpsilon; }

Tensor clipFactor(double limit, const Tensor& squaredNorm) {
  return map([&](Scalar square) { return minimum(limit / (sqrt(square) + clipEpsilon), 1); }, squaredNorm);
}

Tensors descend(const Optimizer& all, const std::string& name, Optimizer::Step step, double decay,
                double l2) {
  const Optimizer& optimizer = all.inChargeOf(name);
  if (&optimizer != &all) step.rate = step.rate * all.factorFor(optimizer);
  const double pull = l2 + (optimizer.decays() ? 0 : decay);
  if (pull > 0)
    step.gradient = map([&](Scalar g, Scalar w) { return g + pull * w; }, step.gradient, step.weight);
  Tensors updated = optimizer.update(step);
  if (updated.size() != step.slots.size() + 1)
    throw optimizer.error("must return the weight and then each of its slots");
  return updated;
}

}  // namespace trestle
