#include "model/step.h"

#include "engine/variable.h"
#include "graph/gradients.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "model/buckets.h"
#include "model/fp8.h"
#include "model/loss_scale.h"
#include "model/quantizer.h"
#include "model/surgery.h"
#include "model/update.h"

namespace trestle {
namespace {

Trace infer(Program& program, Network& network, const BatchType& batch) {
  Trace trace = network.trace(receiveInputs(program, network, batch, false), false);
  if (network.quantizer() != nullptr) network.quantizer()->roundActivations(trace);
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
};

Objective measure(Program& program, const Network& network, const BatchType& batch, const Trace& trace) {
  Objective objective{receiveLabels(program, network, batch)};
  Tensors terms;
  for (const Head& head : network.heads())
    terms.push_back(network.loss(trace, head, objective.labels[terms.size()]));
  objective.loss = total(terms);
  return objective;
}

Tensor withRegularizers(const Network& network, const Tensor& loss) {
  Tensors terms{loss};
  for (const Weight* weight : network.weights()) {
    if (weight->spec.l2 > 0)
      terms.push_back(sumOfSquares(*weight, weight->variable->tensor()) * (weight->spec.l2 / 2));
  }
  return total(terms);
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
  /// How much this rank's mean counts in the batch's; no tensor unless the batch is shared.
  Tensor portion;
  std::optional<Buckets> buckets;
  /// Adds a mean over the batch to a sum over the step. In the step's last batch it returns the step's mean.
  using Accumulate = std::function<Tensor(const std::shared_ptr<Variable>& sum, const Tensor& mean)>;
  Accumulate accumulate;

  Program write() {
    std::optional<ShareScope> scope;
    if (batch.share)
      scope.emplace(*batch.share, network.settings().syncBatchNorm.valueOr(batch.share->ranks > 1));
    const Tensor objective = forward();
    if (kind.accumulates) accumulate = accumulation();
    if (!batch.share) addLoss(objective);
    const Tensors batchSlopes = backward(objective);
    // Weighed any sooner, it would fuse with the seed, and the backward pass would wait for the whole loss.
    if (batch.share) addLoss(overWholeBatch(objective * portion, true));
    const Tensor squaredNorm = kind.updates ? finishStep() : Tensor();
    if (scaling) skipUnlessFinite(kind.updates ? squaredNorm + loss : loss);
    program.updates.insert(program.updates.end(), learnt.begin(), learnt.end());
    program.savesMemory = *network.settings().recompute;
    if (kind.fp8 == StepKind::Fp8::off) return program;
    return withFp8(program, kind.fp8, state, network, batch, objective, batchSlopes);
  }

  Objective measureOwn(const Trace& trace) {
    const OwnLoss::Mean mean = kind.loss->write(program, trace);
    rows = mean.rows;
    return {{}, mean.loss};
  }

  /// As in a Trace.
  Tensor firstSample() const {
    Tensor earlier = kind.accumulates ? state.groupSamples->tensor() : Tensor();
    if (!batch.share || batch.share->first() == 0) return earlier;
    const auto first = static_cast<double>(batch.share->first());
    return earlier ? map([&](Scalar earlier) { return earlier + first; }, earlier)
                   : full({DType::i64, {}}, first);
  }

  double shareOfSamples() const {
    return static_cast<double>(batch.share->count()) / static_cast<double>(batch.size);
  }

  /// Sets the portion, and makes `rows` the whole batch's.
  void weigh(const TensorType& type) {
    portion = full(type, shareOfSamples());
    if (!rows) return;
    const Tensor own = batch.share->count() > 0 ? rows : rows * 0;
    rows = overWholeBatch(own);
    portion = map([](Scalar own, Scalar all) { return own / select(all > 0, all, 1); }, own, rows);
  }

  /// Takes the batch's loss into the sums.
  void addLoss(const Tensor& mean) {
    loss = kind.loss != nullptr ? mean : withRegularizers(network, mean);
    if (kind.loss == nullptr) state.training.addMean(program, Sums::loss, loss, batch.size);
    if (accumulate && kind.records) loss = accumulate(state.groupLoss, loss);
  }

  /// Statistics that each rank took from its own samples would drift apart.
  void averageOverRanks(std::vector<Update>& updates) const {
    Tensors changes;
    for (const Update& update : updates)
      changes.push_back((update.value - update.variable->tensor()) * shareOfSamples());
    changes = allReduce(changes, batch.share->ranks, true);
    for (size_t i = 0; i < updates.size(); ++i) updates[i].value = updates[i].variable->tensor() + changes[i];
  }

  /// Returns what is to be differentiated.
  Tensor forward() {
    const Tensor first = firstSample();
    Trace trace = network.trace(receiveInputs(program, network, batch, true, first), true, first);
    if (network.quantizer() != nullptr) network.quantizer()->roundActivations(trace);
    const Objective objective =
        kind.loss != nullptr ? measureOwn(trace) : measure(program, network, batch, trace);
    if (!rows && network.heads()[0].loss->countsRows())
      rows = sumAll(network.heads()[0].loss->rowWeights(objective.labels[0]));
    if (batch.share) weigh(objective.loss.type());
    for (size_t i = 0; i < objective.labels.size(); ++i)
      network.learn(trace, network.heads()[i], objective.labels[i]);
    for (const auto& [name, update] : trace.updates)
      (update.variable.get() == network.badData() ? program.updates : learnt).push_back(update);
    if (batch.share && batch.share->ranks > 1 && !ShareScope::current()->poolsStatistics)
      averageOverRanks(learnt);
    return objective.loss;
  }

  /// Returns this rank's gradients for this batch, and leaves the step's in `slopes`.
  Tensors backward(const Tensor& objective) {
    weights = network.weights();
    std::erase_if(weights, [](const Weight* weight) { return !weight->trained; });
    Tensors values;
    std::vector<std::string> names;
    for (const Weight* weight : weights) {
      values.push_back(weight->variable->tensor());
      names.push_back(weight->variable->name);
    }
    optimizer.checkGroups(names);

    const auto ofStep = [&](size_t i, const Tensor& slope) {
      return accumulate ? accumulate(state.slot(*weights[i], "sum of gradients"), slope) : slope;
    };
    Tensor seed = scaling ? scaling->scale->tensor() : full(objective.type(), 1);
    if (portion) seed = seed * portion;
    // Only a step's last batch exchanges gradients.
    if (!batch.share || !kind.updates) {
      Tensors own = gradients({objective}, {seed}, values);
      for (size_t i = 0; i < own.size(); ++i) slopes.push_back(ofStep(i, own[i]));
      return own;
    }
    buckets.emplace(network, state, optimizer, weights, *batch.share);
    Tensors own = gradients({objective}, {seed}, values,
                            [&](size_t i, const Tensor& slope) { buckets->add(i, ofStep(i, slope)); });
    slopes = buckets->sums();
    return own;
  }

  Accumulate accumulation() {
    const TensorType number{DType::f32, {}};
    const auto size = static_cast<double>(batch.size);
    const Tensor before = state.groupSamples->tensor();
    const Tensor after = map([&](Scalar before) { return before + size; }, before);
    program.updates.push_back({state.groupSamples, kind.updates ? full(before.type(), 0) : after});
    // The first batch ignores what a sum holds, so nothing has to clear it.
    const Tensor goesOn = mapAs(number, [](Scalar before) { return before > 0; }, before);
    const Tensor weight = rows ? rows : full(number, size);
    Tensor total = after;
    if (rows) {
      total = map([](Scalar sum, Scalar rows, Scalar goesOn) { return select(goesOn, sum, 0) + rows; },
                  state.groupRows->tensor(), rows, goesOn);
      program.updates.push_back({state.groupRows, total});
    }
    const Tensor share =
        mapAs(number, [](Scalar total) { return select(total > 0, 1 / total.to(DType::f32), 0); }, total);
    return [=, this](const std::shared_ptr<Variable>& sum, const Tensor& mean) {
      const SiteScope scope(sum->site);
      const Tensor added = map([](Scalar sum, Scalar mean, Scalar weight,
                                  Scalar goesOn) { return select(goesOn, sum, 0) + mean * weight; },
                               sum->tensor(), mean, weight, goesOn);
      if (!kind.updates) program.updates.push_back({sum, added});
      return kind.updates ? added * share : mean;
    };
  }

  /// Returns the gradients' squared norm. The planner drops that where nothing reads it.
  Tensor finishStep() {
    Tensors squares;
    for (size_t i = 0; i < weights.size(); ++i) {
      const SiteScope scope(weights[i]->variable->site);
      if (scaling) slopes[i] = scaling->unscaled(slopes[i]);
      squares.push_back(sumOfSquares(*weights[i], slopes[i]));
    }
    if (buckets) buckets->addUp(squares);
    Tensor squaredNorm = total(squares);
    clip(weights, squares, slopes);

    const Tensor step = network.step().tensor();
    const Tensor rate = rateAt(step);
    program.updates.push_back(
        {network.step().shared_from_this(), map([](Scalar step) { return step + 1; }, step)});
    const Tensor count = scaling ? scaling->updatesAmong(step) : step;
    Tensors shards(weights.size());
    for (size_t i = 0; i < weights.size(); ++i) shards[i] = descend(i, rate, count);
    if (buckets) std::ranges::move(buckets->gather(shards), std::back_inserter(learnt));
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

  /// Updates a weight and its state. Of a sharded weight it returns this rank's new shard instead.
  Tensor descend(size_t number, const Tensor& rate, const Tensor& count) {
    const Weight& weight = *weights[number];
    const SiteScope scope(weight.variable->site);
    const bool sharded = buckets && buckets->isSharded(number);
    Optimizer::Step step{
        sharded ? buckets->shardOf(number) : weight.variable->tensor(), slopes[number], {}, rate, count};
    std::vector<std::shared_ptr<Variable>> slots;
    for (const std::string& name : optimizer.inChargeOf(weight.variable->name).slots()) {
      slots.push_back(sharded ? state.shard(weight, name, step.weight.count()) : state.slot(weight, name));
      step.slots.push_back(slots.back()->tensor());
    }
    Tensors updated =
        trestle::descend(optimizer, weight.variable->name, step, weight.spec.decay, weight.spec.l2);
    if (isMatrix(weight.spec) && isOn(network.layerAt(weight.layer), "keep_zeros"))
      updated[0] = map([](Scalar old, Scalar next) { return select(equal(old, 0), 0, next); }, step.weight,
                       updated[0]);
    if (!sharded) learnt.push_back({weight.variable, updated[0]});
    for (size_t k = 0; k < slots.size(); ++k) learnt.push_back({slots[k], updated[k + 1]});
    return sharded ? updated[0] : Tensor();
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
  const Objective objective = measure(program, network, batch, trace);
  const Tensor loss = withRegularizers(network, objective.loss);
  state.evaluation.addMean(program, Sums::loss, loss, batch.size);
  const Head& head = network.heads()[0];
  state.evaluation.addScores(program, head, trace.outputs[head.layer][0], objective.labels[0], loss);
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
