#include "model/step.h"

#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// nntrainer treats a limit this small as none, and adds it to the norm.
constexpr double clipEpsilon = 1e-6;

Trace forward(Program& program, Network& network, const BatchType& batch, bool training) {
  Trace trace = network.trace(receiveInputs(program, network, batch, training), training);
  for (const auto& entry : trace.updates) program.updates.push_back(entry.second);
  return trace;
}

Tensor total(const Tensors& terms) {
  Tensor sum = terms.empty() ? full({DType::f32, {}}, 0) : terms[0];
  for (size_t i = 1; i < terms.size(); ++i) sum = sum + terms[i];
  return sum;
}

Tensor sumOfSquares(const Weight& weight, const Tensor& x) {
  const SiteScope scope(weight.variable->site);
  return sumAll(x * x);
}

struct Objective {
  Tensors labels;
  /// Of the heads alone: a regularizer's gradient is added after clipping.
  Tensor loss;
};

/// Also adds the loss, regularizers included, to the sums.
Objective measure(Program& program, const Network& network, const Sums& sums, const BatchType& batch,
                  const Trace& trace) {
  Objective objective{receiveLabels(program, network, batch)};
  Tensors terms;
  for (const Head& head : network.heads())
    terms.push_back(network.loss(trace, head, objective.labels[terms.size()]));
  objective.loss = total(terms);
  terms = {objective.loss};
  for (const Weight* weight : network.weights()) {
    if (weight->spec.l2 > 0)
      terms.push_back(sumOfSquares(*weight, weight->variable->tensor()) * (weight->spec.l2 / 2));
  }
  sums.addMean(program, Sums::loss, total(terms), batch.size);
  return objective;
}

/// Scales the gradients of the clipped weights by their joint norm.
void clip(const std::vector<const Weight*>& weights, Tensors& gradients) {
  Tensors squares;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i]->clipNorm > clipEpsilon) squares.push_back(sumOfSquares(*weights[i], gradients[i]));
  }
  const Tensor squaredNorm = total(squares);
  for (size_t i = 0; i < weights.size(); ++i) {
    const double limit = weights[i]->clipNorm;
    if (limit <= clipEpsilon) continue;
    const Tensor factor =
        map([&](Scalar square) { return minimum(limit / (sqrt(square) + clipEpsilon), 1); }, squaredNorm);
    const SiteScope scope(weights[i]->variable->site);
    gradients[i] = gradients[i] * factor;
  }
}

}  // namespace

const std::shared_ptr<Variable>& TrainingState::slot(const Weight& weight, const std::string& name) {
  const std::string fullName = weight.variable->name + ":" + name;
  std::shared_ptr<Variable>& slot = slots_[fullName];
  const SiteScope scope(weight.variable->site);
  if (!slot) slot = std::make_shared<Variable>(fullName, weight.variable->type);
  return slot;
}

Program inferenceStep(Network& network, const BatchType& batch) {
  Program program;
  program.outputs = network.results(forward(program, network, batch, false));
  return program;
}

Program evaluationStep(Network& network, TrainingState& state, const BatchType& batch) {
  const SiteScope scope(network.home());
  Program program;
  const Trace trace = forward(program, network, batch, false);
  const Objective objective = measure(program, network, state.evaluation, batch, trace);
  const Head& head = network.heads()[0];
  state.evaluation.addScores(program, head, trace.outputs[head.layer][0], objective.labels[0]);
  return program;
}

Program trainingStep(Network& network, TrainingState& state, const Optimizer& optimizer,
                     const BatchType& batch) {
  const SiteScope scope(network.home());
  Program program;
  const Trace trace = forward(program, network, batch, true);

  const Tensor loss = measure(program, network, state.training, batch, trace).loss;

  std::vector<const Weight*> weights = network.weights();
  std::erase_if(weights, [](const Weight* weight) { return !weight->trained; });
  Tensors values;
  for (const Weight* weight : weights) values.push_back(weight->variable->tensor());
  Tensors slopes = gradients({loss}, {full(loss.type(), 1)}, values);
  clip(weights, slopes);

  const Tensor count = network.step().tensor();
  const Tensor rate = optimizer.rate(count);
  program.updates.push_back(
      {network.step().shared_from_this(), map([](Scalar count) { return count + 1; }, count)});
  for (size_t i = 0; i < weights.size(); ++i) {
    const Weight& weight = *weights[i];
    const SiteScope atWeight(weight.variable->site);
    Optimizer::Step step{values[i], slopes[i], {}, rate, count};
    const double pull = weight.spec.l2 + (optimizer.decays() ? 0 : weight.spec.decay);
    if (pull > 0)
      step.gradient = map([&](Scalar g, Scalar w) { return g + pull * w; }, step.gradient, step.weight);
    std::vector<std::shared_ptr<Variable>> variables{weight.variable};
    for (const std::string& name : optimizer.slots())
      step.slots.push_back(variables.emplace_back(state.slot(weight, name))->tensor());
    const Tensors updated = optimizer.update(step);
    if (updated.size() != variables.size())
      throw optimizer.error("must return the weight and then each of its slots");
    for (size_t k = 0; k < updated.size(); ++k) program.updates.push_back({variables[k], updated[k]});
  }
  return program;
}

Program weightCheck(const Network& network) {
  const SiteScope scope(network.home());
  Tensors counts;
  for (const Weight* weight : network.weights()) {
    const SiteScope atWeight(weight->variable->site);
    counts.push_back(
        sumAll(map([](Scalar w) { return select(abs(w) < HUGE_VAL, 0, 1); }, weight->variable->tensor())));
  }
  return {.outputs = {total(counts)}};
}

}  // namespace trestle
