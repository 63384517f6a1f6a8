#include "model/buckets.h"

#include <numeric>

#include "engine/variable.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// A smaller weight's state is not worth the copies.
constexpr int64_t smallestSharded = 1024;

/// Whether the optimizer can update any part of the weight by itself.
bool isElementwise(const Optimizer& optimizer, const TensorType& type) {
  const Optimizer::Step step{placeholder(type), placeholder(type),
                             Tensors(optimizer.slots().size(), placeholder(type)),
                             placeholder({DType::f32, {}}), placeholder({DType::i64, {}})};
  return std::ranges::all_of(sortedNodes(optimizer.update(step)), [](const Tensor& first) {
    const Node& node = first.node();
    return node.op == nullptr || (node.op == &mapOp && node.attrs.expr("body").positions.empty());
  });
}

Tensor unpermute(const Tensor& x, const Dims& order) {
  Dims inverse = order;
  for (int i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  return permute(x, inverse);
}

Tensor padded(const Tensor& x, int64_t length) {
  return x.count() == length ? x : concat({x, full({x.dtype(), {length - x.count()}}, 0)});
}

Tensor joinRows(const Tensors& parts) { return parts.size() == 1 ? parts[0] : concat(parts, -1); }

}  // namespace

int64_t shardLength(const Weight& weight, int64_t ranks) {
  return divideUp(weight.spec.shape.count(), ranks);
}

Buckets::Buckets(const Network& network, const TrainingState& state, const Optimizer& optimizer,
                 const std::vector<const Weight*>& weights, const Share& share)
    : state_(state), weights_(weights), share_(share), sums_(weights.size()) {
  for (const Weight* weight : weights) {
    const Variable& variable = *weight->variable;
    sharded_.push_back(*network.settings().shardOptimizer && variable.type.shape.count() >= smallestSharded &&
                       isElementwise(optimizer.inChargeOf(variable.name), variable.type));
  }
  fill(network);
}

// From the first layer on, starting small: that bucket leaves last, when no work is left to hide it.
void Buckets::fill(const Network& network) {
  std::map<int, size_t> firstUse;
  for (const int layer : network.graph().order)
    firstUse.try_emplace(network.ownerOfWeights(layer), firstUse.size());
  std::vector<size_t> order(weights_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t weight) { return firstUse.at(weights_[weight]->layer); });

  struct Open {
    size_t bucket = 0;
    double room = 0;
    double limit = 0;
  };
  const double largest = *network.settings().bucketMib * 0x1p20;
  std::map<std::pair<std::string, bool>, Open> kinds;
  for (const size_t weight : order) {
    const Variable& variable = *weights_[weight]->variable;
    const auto bytes = static_cast<double>(variable.type.bytes());
    Open& open = kinds[{variable.site->engine, sharded_[weight]}];
    if (bytes > open.room) {
      const double limit = std::clamp(4 * open.limit, largest / 16, largest);
      open = {buckets_.size(), limit, limit};
      buckets_.emplace_back();
    }
    open.room -= bytes;
    buckets_[open.bucket].push_back(weight);
  }
  std::ranges::reverse(buckets_);
}

const Dims& Buckets::orderOf(size_t weight) const { return state_.orders.at(weights_[weight]); }

void Buckets::add(size_t weight, const Tensor& term) {
  const SiteScope scope(weights_[weight]->variable->site);
  sums_[weight] = permute(term, orderOf(weight));
  const auto hasCome = [&](size_t member) { return static_cast<bool>(sums_[member]); };
  while (sent_ < buckets_.size() && std::ranges::all_of(buckets_[sent_], hasCome)) send(buckets_[sent_++]);
}

void Buckets::send(const std::vector<size_t>& bucket) {
  const SiteScope scope(weights_[bucket[0]]->variable->site);
  Tensors terms;
  for (const size_t weight : bucket) terms.push_back(sums_[weight]);
  if (!sharded_[bucket[0]]) {
    terms = allReduce(terms, share_.ranks, true);
    for (size_t i = 0; i < bucket.size(); ++i) sums_[bucket[i]] = unpermute(terms[i], orderOf(bucket[i]));
    return;
  }
  for (size_t i = 0; i < bucket.size(); ++i)
    terms[i] =
        reshape(padded(reshape(terms[i], {-1}), share_.ranks * lengthOf(bucket[i])), {share_.ranks, -1});
  const Tensor shards = reduceScatter(joinRows(terms), true);
  for (int64_t start = 0; const size_t weight : bucket) {
    sums_[weight] = slice(shards, 0, start, start + lengthOf(weight));
    start += lengthOf(weight);
  }
}

Tensor Buckets::shardOf(size_t weight) const {
  const Tensor all = reshape(permute(weights_[weight]->variable->tensor(), orderOf(weight)), {-1});
  const auto edge = [&](int64_t rank) { return std::min(rank * lengthOf(weight), all.count()); };
  return padded(slice(all, 0, edge(share_.rank), edge(share_.rank + 1)), lengthOf(weight));
}

void Buckets::addUp(Tensors& numbers) const {
  Tensors terms;
  for (size_t weight = 0; weight < numbers.size(); ++weight) {
    if (sharded_[weight]) terms.push_back(numbers[weight]);
  }
  terms = allReduce(terms, share_.ranks);
  auto sum = terms.begin();
  for (size_t weight = 0; weight < numbers.size(); ++weight) {
    if (sharded_[weight]) numbers[weight] = *sum++;
  }
}

std::vector<Update> Buckets::gather(const Tensors& shards) const {
  std::vector<Update> updates;
  for (const std::vector<size_t>& bucket : buckets_) {
    if (!sharded_[bucket[0]]) continue;
    const SiteScope scope(weights_[bucket[0]]->variable->site);
    Tensors own;
    for (const size_t weight : bucket) own.push_back(shards[weight]);
    const Tensor rows = allGather(joinRows(own), share_.ranks, true);
    for (int64_t start = 0; const size_t weight : bucket) {
      const Tensor old = permute(weights_[weight]->variable->tensor(), orderOf(weight));
      const Tensor all = reshape(slice(rows, 1, start, start + lengthOf(weight)), {-1});
      const Tensor whole = reshape(slice(all, 0, 0, old.count()), old.shape());
      updates.push_back({weights_[weight]->variable, unpermute(whole, orderOf(weight))});
      start += lengthOf(weight);
    }
  }
  return updates;
}

}  // namespace trestle
