#include "model/scores.h"

#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"

namespace trestle {

Sums::Sums(const Network& network, int kept) {
  const SiteScope scope(network.home());
  for (int i = 0; i < kept; ++i)
    variables.push_back(std::make_shared<Variable>("a sum over samples", TensorType{DType::f32, {}}));
}

void Sums::addMean(Program& program, Name name, const Tensor& terms, int64_t samples) const {
  const std::shared_ptr<Variable>& sum = variables.at(name);
  // One factor, which is 1 where there is a term for each sample: counts stay exact.
  program.updates.push_back({sum, sum->tensor() + sumAll(terms) * (static_cast<double>(samples) /
                                                                   static_cast<double>(terms.count()))});
}

void Sums::addScores(Program& program, const Head& head, const Tensor& prediction, const Tensor& label,
                     const Tensor& meanLoss) const {
  const Tensor weights = head.loss->rowWeights(label);
  if (weights) {
    addMean(program, rowLoss, meanLoss * sumAll(weights), 1);
    addMean(program, rows, sumAll(weights), 1);
  }
  // A softmax is scored row by row, and anything else sample by sample.
  const int64_t samples = label.size(0);
  const Dims shape = head.link == "softmax" ? label.shape() : Dims{samples, label.count() / samples};
  const Tensor p = reshape(cast(prediction, DType::f32), shape);
  const Tensor t = reshape(weights ? label * weights : label, shape);
  const auto add = [&](Name name, const Tensor& terms) { addMean(program, name, terms, samples); };
  // A label of zeros, as pads a sequence, adds nothing to the loss and is not scored either.
  const Tensor present = map([](Scalar largest) { return largest > 0; }, max(t, {-1}));
  // These two are counts of rows, so that their ratio does not depend on how the samples were batched.
  addMean(program, labelled, present, present.count());
  addMean(program, topHits, mapAs(present.type(), equal, argmax(p), argmax(t)) * present, present.count());
  if (head.link == "softmax") return;

  const Tensor fractional = max(map([](Scalar t) { return 1 - maximum(equal(t, 0), equal(t, 1)); }, t), {-1});
  add(notBinary, fractional);
  add(notOneHot, map([](Scalar fractional, Scalar ones) { return maximum(fractional, 1 - equal(ones, 1)); },
                     fractional, sum(t, {-1})));
  add(thresholdHits, min(map([](Scalar p, Scalar t) { return equal(p >= 0.5, t >= 0.5); }, p, t), {-1}));
  add(absoluteError, map([](Scalar p, Scalar t) { return abs(p - t); }, p, t));
  add(squaredError, (p - t) * (p - t));
}

void score(RunStats& stats, const Network& network, const Sums::Values& sums) {
  const Head& head = network.heads().at(0);
  const auto mean = [&](Sums::Name name) { return sums[name] / static_cast<double>(stats.samples); };
  if (sums[Sums::rows] > 0) stats.loss = sums[Sums::rowLoss] / sums[Sums::rows];
  const bool single = network.shape(head.layer).count() == 1;
  if (head.link == "softmax" || (!single && sums[Sums::notOneHot] == 0)) {
    if (sums[Sums::labelled] > 0) stats.accuracy = sums[Sums::topHits] / sums[Sums::labelled];
  } else if (head.link == "sigmoid" &&
             (sums[Sums::notBinary] == 0 || (single && head.loss->link() == "sigmoid"))) {
    stats.accuracy = mean(Sums::thresholdHits);
  } else {
    stats.meanAbsoluteError = mean(Sums::absoluteError);
    stats.rootMeanSquaredError = std::sqrt(mean(Sums::squaredError));
  }
}

}  // namespace trestle
