#include "model/step.h"

#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "model/fp8.h"
#include "model/loss_scale.h"
#include "model/surgery.h"
#include "model/update.h"

namespace trestle {
namespace {

Trace infer(Program& program, Network& network, const BatchType& batch) {
  Trace trace = network.trace(receiveInputs(program, network, batch, false), false);
  for (const auto& entry : trace.updates) program.updates.push_back(entry.second);
  return trace;
}

Scalar isFinite(Scalar x) { return abs(x) < HUGE_VAL; }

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
  Tensor withRegularizers;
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
  objective.withRegularizers = total(terms);
  sums.addMean(program, Sums::loss, objective.withRegularizers, batch.size);
  return objective;
}

/// Scales the gradients of the clipped weights by their joint norm.
void clip(const std::vector<const Weight*>& weights, const Tensors& squares, Tensors& gradients) {
  Tensors clipped;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (isClipped(weights[i]->clipNorm)) clipped.push_back(squares[i]);
  }
  const Tensor squaredNorm = total(clipped);
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!isClipped(weights[i]->clipNorm)) continue;
    const Tensor factor = clipFactor(weights[i]->clipNorm, squaredNorm);
    const SiteScope scope(weights[i]->variable->site);
    gradients[i] = gradients[i] * factor;
  }
}

/// Writes the program for one batch of a training step.
struct TrainingBatch {
  Network& network;
  TrainingState& state;
  const Optimizer& optimizer;
  const BatchType& batch;
  StepKind kind;
  std::optional<LossScale> scaling = LossScale::of(network.settings(), state);

  Program program;
  /// Of the weights and their state: the updates that a skipped step leaves out.
  std::vector<Update> learnt;
  /// The trained ones, each with its gradient.
  std::vector<const Weight*> weights;
  Tensors slopes;
  Tensor loss;
  /// How many rows the loss is a mean over; no tensor if it is one over samples.
  Tensor rows;

  Program write() {
    differentiate();
    const Tensor batchLoss = loss;
    const Tensors batchSlopes = slopes;
    if (kind.accumulates) accumulate();
    const Tensor squaredNorm = kind.updates ? finishStep() : Tensor();
    if (scaling) skipUnlessFinite(kind.updates ? squaredNorm + loss : loss);
    program.updates.insert(program.updates.end(), learnt.begin(), learnt.end());
    program.savesMemory = *network.settings().recompute;
    if (kind.fp8 == StepKind::Fp8::off) return program;
    return withFp8(program, kind.fp8, state, network, batch.size, batchLoss, batchSlopes);
  }

  Objective measureOwn(const Trace& trace) {
    const OwnLoss::Mean mean = kind.loss->write(program, trace);
    rows = mean.rows;
    return {{}, mean.loss, mean.loss};
  }

  void differentiate() {
    const Tensor first = kind.accumulates ? state.groupSamples->tensor() : Tensor();
    Trace trace = network.trace(receiveInputs(program, network, batch, true, first), true, first);
    const Objective objective =
        kind.loss != nullptr ? measureOwn(trace) : measure(program, network, state.training, batch, trace);
    loss = objective.withRegularizers;
    if (!rows && network.heads()[0].loss->countsRows())
      rows = sumAll(network.heads()[0].loss->rowWeights(objective.labels[0]));
    for (size_t i = 0; i < objective.labels.size(); ++i)
      network.learn(trace, network.heads()[i], objective.labels[i]);
    for (const auto& [name, update] : trace.updates)
      (update.variable.get() == network.badIds() ? program.updates : learnt).push_back(update);

    weights = network.weights();
    std::erase_if(weights, [](const Weight* weight) { return !weight->trained; });
    Tensors values;
    std::vector<std::string> names;
    for (const Weight* weight : weights) {
      values.push_back(weight->variable->tensor());
      names.push_back(weight->variable->name);
    }
    optimizer.checkGroups(names);
    slopes = gradients({objective.loss}, {scaling ? scaling->scale->tensor() : full(loss.type(), 1)}, values);
  }

  /// Adds the batch to the step's sums. In its last batch, turns the loss and gradients into the step's
  /// means.
  void accumulate() {
    const auto size = static_cast<double>(batch.size);
    const Tensor before = state.groupSamples->tensor();
    const Tensor after = map([&](Scalar before) { return before + size; }, before);
    program.updates.push_back({state.groupSamples, kind.updates ? full(before.type(), 0) : after});
    // The first batch ignores what a sum holds, so nothing has to clear it.
    const Tensor goesOn = mapAs(loss.type(), [](Scalar before) { return before > 0; }, before);
    const Tensor weight = rows ? rows : full(loss.type(), size);
    Tensor total = after;
    if (rows) {
      total = map([](Scalar sum, Scalar rows, Scalar goesOn) { return select(goesOn, sum, 0) + rows; },
                  state.groupRows->tensor(), rows, goesOn);
      program.updates.push_back({state.groupRows, total});
    }
    const Tensor share = mapAs(
        loss.type(), [](Scalar total) { return select(total > 0, 1 / total.to(DType::f32), 0); }, total);
    const auto add = [&](const std::shared_ptr<Variable>& sum, Tensor& mean) {
      const SiteScope scope(sum->site);
      const Tensor added = map([](Scalar sum, Scalar mean, Scalar weight,
                                  Scalar goesOn) { return select(goesOn, sum, 0) + mean * weight; },
                               sum->tensor(), mean, weight, goesOn);
      if (kind.updates) {
        mean = added * share;
      } else {
        program.updates.push_back({sum, added});
      }
    };
    if (kind.records) add(state.groupLoss, loss);
    for (size_t i = 0; i < weights.size(); ++i) add(state.slot(*weights[i], "sum of gradients"), slopes[i]);
  }

  /// Returns the gradients' squared norm. The planner drops that where nothing reads it.
  Tensor finishStep() {
    Tensors squares;
    for (size_t i = 0; i < weights.size(); ++i) {
      const SiteScope scope(weights[i]->variable->site);
      if (scaling) slopes[i] = scaling->unscaled(slopes[i]);
      squares.push_back(sumOfSquares(*weights[i], slopes[i]));
    }
    Tensor squaredNorm = total(squares);
    clip(weights, squares, slopes);

    const Tensor step = network.step().tensor();
    const Tensor rate = rateAt(step);
    program.updates.push_back(
        {network.step().shared_from_this(), map([](Scalar step) { return step + 1; }, step)});
    const Tensor count = scaling ? scaling->updatesAmong(step) : step;
    for (size_t i = 0; i < weights.size(); ++i)
      descend(*weights[i], {weights[i]->variable->tensor(), slopes[i], {}, rate, count});
    if (kind.records) record(step, rate, squaredNorm);
    return squaredNorm;
  }

  Tensor rateAt(const Tensor& step) {
    const TensorType type{DType::f32, {}};
    if (optimizer.hostScheduler() == nullptr)
      return mapAs(type, [&](Scalar step) { return optimizer.rate(step, 1); }, step);
    return mapAs(
        type, [&](Scalar step, Scalar given) { return optimizer.rate(step, given); }, step,
        program.inputs.emplace_back(placeholder(type)));
  }

  void descend(const Weight& weight, Optimizer::Step step) {
    const SiteScope scope(weight.variable->site);
    std::vector<std::shared_ptr<Variable>> variables{weight.variable};
    for (const std::string& name : optimizer.inChargeOf(weight.variable->name).slots())
      step.slots.push_back(variables.emplace_back(state.slot(weight, name))->tensor());
    Tensors updated =
        trestle::descend(optimizer, weight.variable->name, step, weight.spec.decay, weight.spec.l2);
    if (isMatrix(weight.spec) && isOn(*network.graph().vertices[weight.layer].layer, "keep_zeros"))
      updated[0] = map([](Scalar old, Scalar next) { return select(equal(old, 0), 0, next); }, step.weight,
                       updated[0]);
    for (size_t k = 0; k < updated.size(); ++k) learnt.push_back({variables[k], updated[k]});
  }

  void record(const Tensor& step, const Tensor& rate, const Tensor& squaredNorm) {
    const auto entry = [](Scalar old, Scalar step, Scalar loss, Scalar rate, Scalar norm, Scalar scale) {
      using State = TrainingState;
      const auto is = [](State::HistoryColumn column) {
        return equal(indexAlong(-1), static_cast<double>(column));
      };
      const Scalar value = select(
          is(State::loss), loss, select(is(State::rate), rate, select(is(State::gradientNorm), norm, scale)));
      return select(equal(indexAlong(-2), step % State::historyRows), value, old);
    };
    const Tensor norm = map([](Scalar square) { return sqrt(square); }, squaredNorm);
    const Tensor scale = scaling ? scaling->scale->tensor() : full(rate.type(), 0);
    program.updates.push_back({state.history, mapAs(state.history->type, entry, state.history->tensor(), step,
                                                    loss, rate, norm, scale)});
  }

  void skipUnlessFinite(const Tensor& sign) {
    const Tensor good = map(isFinite, sign);
    if (kind.updates) scaling->adapt(program, good);
    for (Update& update : learnt) {
      const SiteScope scope(update.variable->site);
      update.value = mapAs(update.value.type(), select, good, update.value, update.variable->tensor());
    }
  }
};

}  // namespace

Program inferenceStep(Network& network, const BatchType& batch) {
  Program program;
  program.outputs = network.results(infer(program, network, batch));
  return program;
}

Program evaluationStep(Network& network, TrainingState& state, const BatchType& batch) {
  const SiteScope scope(network.home());
  Program program;
  const Trace trace = infer(program, network, batch);
  const Objective objective = measure(program, network, state.evaluation, batch, trace);
  const Head& head = network.heads()[0];
  state.evaluation.addScores(program, head, trace.outputs[head.layer][0], objective.labels[0],
                             objective.withRegularizers);
  return program;
}

Program trainingStep(Network& network, TrainingState& state, const Optimizer& optimizer,
                     const BatchType& batch, const StepKind& kind) {
  const SiteScope scope(network.home());
  return TrainingBatch{network, state, optimizer, batch, kind}.write();
}

Program weightCheck(const Network& network) {
  const SiteScope scope(network.home());
  Tensors counts;
  for (const Weight* weight : network.weights()) {
    const SiteScope atWeight(weight->variable->site);
    counts.push_back(sumAll(map([](Scalar w) { return 1 - isFinite(w); }, weight->variable->tensor())));
  }
  return {.outputs = {total(counts)}};
}

}  // namespace trestle
