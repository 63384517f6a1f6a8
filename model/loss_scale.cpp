#include "model/loss_scale.h"

#include "engine/variable.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

/// Gradients of zero never overflow, and would let the scale grow until it is infinite itself.
constexpr double highest = 0x1p40;

}  // namespace

std::optional<LossScale> LossScale::of(const ModelSettings& settings, TrainingState& state) {
  if (settings.productType() != DType::f16) return std::nullopt;
  const auto number = [&](const char* name, double first) {
    return state.number("loss_scale", name, DType::f32, first);
  };
  return LossScale{number("value", *settings.lossScale), number("good_steps", 0), number("skipped_steps", 0),
                   *settings.lossScaleSteps};
}

Tensor LossScale::unscaled(const Tensor& gradient) const {
  return map([](Scalar g, Scalar scale) { return g * (1 / scale); }, gradient, scale->tensor());
}

Tensor LossScale::updatesAmong(const Tensor& steps) const {
  return mapAs(
      steps.type(), [](Scalar steps, Scalar skipped) { return steps - skipped.to(DType::i64); }, steps,
      skippedSteps->tensor());
}

void LossScale::adapt(Program& program, const Tensor& good) const {
  const auto change = [&](const std::shared_ptr<Variable>& variable, const auto& formula) {
    const auto body = [&](Scalar value, Scalar good, Scalar run) {
      return formula(value, good, run + 1 >= static_cast<double>(stepsToDouble));
    };
    program.updates.push_back({variable, map(body, variable->tensor(), good, goodSteps->tensor())});
  };
  change(scale, [](Scalar scale, Scalar good, Scalar due) {
    return select(good, select(due, minimum(scale * 2, highest), scale), maximum(scale / 2, lowest));
  });
  change(goodSteps, [](Scalar run, Scalar good, Scalar due) { return (run + 1) * good * (1 - due); });
  change(skippedSteps, [](Scalar skipped, Scalar good, Scalar /*due*/) { return skipped + (1 - good); });
}

}  // namespace trestle
