#include "model/descent.h"

#include <set>

#include "graph/lists.h"
#include "graph/ops/math.h"
#include "graph/ops/reduce.h"
#include "model/update.h"
#include "tensor/compile.h"
#include "tensor/create.h"
#include "tensor/indexing.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {

struct Descent::State {
  struct Kept {
    Tensors slots;
    /// No tensor if the parameter is wide enough itself.
    Tensor master;
  };

  std::shared_ptr<Optimizer> optimizer;
  double firstFactor = 1;
  Tensor count;
  /// In the widest type of the first step's parameters.
  Tensor factor;
  std::map<std::pair<uint64_t, int>, Kept> kept;
  /// For each list of parameters.
  std::map<std::vector<std::tuple<uint64_t, double, double, double>>, Compiled> steps;

  void prepare(const Parameters& parameters) {
    const Untraced untraced;
    const NoGrad noGrad;
    const EngineScope scope(parameters[0].value.engine());
    DType widest = DType::f32;
    std::set<std::pair<uint64_t, int>> seen;
    for (const Parameter& parameter : parameters) {
      const Tensor& weight = parameter.value;
      if (!seen.insert(weight.id()).second) throw optimizer->error("is given one parameter twice");
      if (weight.engine() != (count ? count : parameters[0].value).engine())
        throw optimizer->error("has parameters on several engines; use a Descent for each");
      const DType wide = computeType(weight.dtype());
      widest = promote(widest, wide);
      if (kept.contains(weight.id())) continue;
      Kept& own = kept[weight.id()];
      for (size_t i = 0; i < optimizer->inChargeOf(parameter.name).slots().size(); ++i)
        own.slots.push_back(zeros(weight.shape(), wide));
      if (wide != weight.dtype()) own.master = zeros(weight.shape(), wide);
    }
    if (count) return;
    count = zeros({}, DType::i64);
    factor = full(Dims{}, firstFactor, widest);
  }

  void update(Parameters parameters) {
    const NoGrad noGrad;
    const Beside beside(count);
    std::erase_if(parameters, [](const Parameter& parameter) { return !parameter.value.grad(); });
    Tensors slopes;
    Tensor squaredNorm = zerosLike(factor);
    for (const Parameter& parameter : parameters) {
      slopes.push_back(cast(parameter.value.grad(), computeType(parameter.value.dtype())));
      if (isClipped(parameter.clipNorm)) squaredNorm = squaredNorm + sumAll(square(slopes.back()));
    }
    const Tensor rate = mapAs(
        factor.type(), [&](Scalar step, Scalar given) { return optimizer->rate(step, given); }, count,
        factor);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      const Tensor& weight = parameter.value;
      const Kept& own = kept.at(weight.id());
      if (isClipped(parameter.clipNorm)) slopes[i] = slopes[i] * clipFactor(parameter.clipNorm, squaredNorm);
      // The copy counts only while it still rounds to the weight, which its owner may have set since.
      const Tensor value =
          own.master ? where(cast(own.master, weight.dtype()) == weight, own.master, weight) : weight;
      const Tensors updated = descend(*optimizer, parameter.name, {value, slopes[i], own.slots, rate, count},
                                      parameter.decay, parameter.l2);
      for (size_t k = 0; k < own.slots.size(); ++k) own.slots[k].assign(updated[k + 1]);
      if (own.master) own.master.assign(updated[0]);
      weight.assign(updated[0]);
      weight.zeroGrad();
    }
    count += 1;
  }
};

Descent::Descent(std::shared_ptr<Optimizer> optimizer)
    : state_(std::make_shared<State>(std::move(optimizer))) {
  if (!state_->optimizer) throw InputError("a Descent needs an optimizer");
  if (state_->optimizer->hostScheduler() != nullptr)
    throw state_->optimizer->error("has a scheduler that only a model can drive; call setRateFactor instead");
}

void Descent::step(const Parameters& parameters) const {
  if (parameters.empty()) throw state_->optimizer->error("has no parameters to update");
  decltype(state_->steps)::key_type key;
  for (const Parameter& parameter : parameters)
    key.emplace_back(parameter.value.id().first, parameter.decay, parameter.l2, parameter.clipNorm);
  auto known = state_->steps.find(key);
  if (known == state_->steps.end()) {
    const auto isLeaf = [](const Tensor& x) { return leafOf(x) != nullptr; };
    const auto isComputed = [&](const Tensor& x) { return x.requiresGrad() && !isLeaf(x); };
    if (std::ranges::none_of(parameters, isLeaf, &Parameter::value) ||
        std::ranges::any_of(parameters, isComputed, &Parameter::value))
      throw state_->optimizer->error("can update only a tensor that requireGrad() was called on");
    state_->prepare(parameters);
    const Compiled compiled([state = state_.get(), parameters](const Tensors&) {
      state->update(parameters);
      return Tensors{};
    });
    known = state_->steps.emplace(std::move(key), compiled).first;
  }
  known->second({});
}

void Descent::setRateFactor(double factor) const {
  if (factor < 0 || !std::isfinite(factor))
    throw state_->optimizer->error(fmt::format("cannot have its rate multiplied by {}", factor));
  state_->firstFactor = factor;
  if (state_->factor) state_->factor.assign(factor);
}

Tensors Descent::state(const Parameters& parameters) const {
  if (parameters.empty()) return {};
  state_->prepare(parameters);
  Tensors all{state_->count, state_->factor};
  for (const Parameter& parameter : parameters) {
    const State::Kept& own = state_->kept.at(parameter.value.id());
    all = joined(std::move(all), own.slots);
    if (own.master) all.push_back(own.master);
  }
  return all;
}

}  // namespace trestle
