// What training keeps besides the weights.
#pragma once

#include "engine/runtime.h"
#include "model/scores.h"

namespace trestle {

class TrainingState {
 public:
  /// The history has a row for each of this many steps, which go round it.
  static constexpr int64_t historyRows = 512;
  enum HistoryColumn : uint8_t { loss, rate, gradientNorm, lossScale, historyColumns };

  explicit TrainingState(const Network& network);

  /// An optimizer's state for one weight, named "layer:weight:slot". It starts as zeros.
  const std::shared_ptr<Variable>& slot(const Weight& weight, const std::string& name);
  /// This rank's part of such state, which then stands for it; see model/buckets.h.
  const std::shared_ptr<Variable>& shard(const Weight& weight, const std::string& name, int64_t length);
  struct Shard {
    const Weight* weight;
    std::string name;
    std::shared_ptr<Variable> variable;
  };
  const std::vector<Shard>& shards() const { return shards_; }
  /// Frees a slot that has shards.
  void dropSlot(const Weight& weight, const std::string& name);
  /// A number that belongs to the whole run, named "run:owner:name". It starts as `first`.
  const std::shared_ptr<Variable>& number(const std::string& owner, const std::string& name, DType dtype,
                                          double first);
  /// Those that one owner has so far.
  std::vector<Variable*> numbersOf(const std::string& owner) const;
  /// Takes every slot and number back to its start.
  void restart(Runtime& runtime);

  /// Apart, so that a callback can evaluate in the middle of an epoch.
  Sums training;
  Sums evaluation;

  // Of a step that accumulates. A run stops only between steps, so checkpoints need none of these, nor
  // the sums of gradients.
  /// i64: the samples in its batches so far.
  std::shared_ptr<Variable> groupSamples;
  /// f32: the sum of their losses.
  std::shared_ptr<Variable> groupLoss;
  /// f32: their rows, if the loss is a mean over those.
  std::shared_ptr<Variable> groupRows;

  /// f32 [historyRows, historyColumns].
  std::shared_ptr<Variable> history;

  // See model/replicas.h.
  /// The order of the axes in which all ranks exchange each weight's gradient.
  std::map<const Weight*, Dims> orders;
  /// The version of each weight that needs no comparing.
  std::map<const Weight*, uint64_t> trusted;

 private:
  struct Entry {
    std::shared_ptr<Variable> variable;
    double first = 0;
  };

  std::shared_ptr<const Site> home_;
  std::map<std::string, Entry> entries_;
  std::vector<Shard> shards_;
};

}  // namespace trestle
