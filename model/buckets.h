// How the ranks' gradients become one: in buckets, each of which leaves as soon as it is full.
#pragma once

#include "graph/share.h"
#include "model/optimizer.h"
#include "model/training_state.h"

namespace trestle {

/// A weight whose optimizer state is sharded is flattened in the order of TrainingState::orders, padded with
/// zeros, and cut into one shard for each rank. This is their length.
int64_t shardLength(const Weight& weight, int64_t ranks);

/// For one program. Weights are numbered as in `weights`.
class Buckets {
 public:
  Buckets(const Network& network, const TrainingState& state, const Optimizer& optimizer,
          const std::vector<const Weight*>& weights, const Share& share);

  /// Takes this rank's term of a gradient.
  void add(size_t weight, const Tensor& term);
  /// Once all have been added: each weight's whole gradient, or this rank's shard of it.
  const Tensors& sums() const { return sums_; }

  bool isSharded(size_t weight) const { return sharded_[weight]; }
  /// This rank's shard of its present values.
  Tensor shardOf(size_t weight) const;
  /// Takes a number for every weight, and sums those of the sharded ones over the ranks.
  void addUp(Tensors& numbers) const;
  /// From this rank's new shards, by weight, the updates of the whole weights.
  std::vector<Update> gather(const Tensors& shards) const;

 private:
  void fill(const Network& network);
  void send(const std::vector<size_t>& bucket);
  const Dims& orderOf(size_t weight) const;
  int64_t lengthOf(size_t weight) const { return shardLength(*weights_[weight], share_.ranks); }

  const TrainingState& state_;
  const std::vector<const Weight*>& weights_;
  Share share_;
  std::vector<bool> sharded_;
  /// In the order that they leave in, which depends only on the model. Each is on one engine, and is either
  /// sharded or not.
  std::vector<std::vector<size_t>> buckets_;
  size_t sent_ = 0;
  Tensors sums_;
};

}  // namespace trestle
