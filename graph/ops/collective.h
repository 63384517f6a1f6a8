// Ops that all ranks of a run execute together. Each rank must create the same ones in the same order.
#pragma once

#include "graph/op.h"
#include "graph/share.h"

namespace trestle {

// Each has the attributes `ranks`, and `overlaps`: 1 if other work should go on until the result is needed.
// A context may have kernels for them, which get one flat input and one flat output; those of all_reduce are
// the same memory. Otherwise they run through the host.
/// Any number of tensors of one dtype -> the sum of each over the ranks, in a single exchange.
extern const Op allReduceOp;
/// [ranks, ...] -> this rank's row of the sum.
extern const Op reduceScatterOp;
/// [...] -> [ranks, ...], a row from each rank.
extern const Op allGatherOp;
bool isCollective(const Op* op);

/// Sums are in the compute type.
Tensors allReduce(Tensors terms, int64_t ranks, bool overlaps = false);
Tensor reduceScatter(const Tensor& rows, bool overlaps = false);
Tensor allGather(const Tensor& row, int64_t ranks, bool overlaps = false);

/// While it lives, the batch that this thread traces is only a share of the whole.
class ShareScope {
 public:
  /// `poolsStatistics` has batchNorm take its statistics from the whole batch.
  ShareScope(const Share& share, bool poolsStatistics);
  ShareScope(const ShareScope&) = delete;
  ShareScope& operator=(const ShareScope&) = delete;
  ~ShareScope();
  /// Null if the batch is whole.
  static const ShareScope* current();

  const Share share;
  const bool poolsStatistics;

 private:
  const ShareScope* outer_;
};

/// From a sum over the samples at hand, that over the whole batch. A layer needs it for state that it
/// updates.
Tensor overWholeBatch(const Tensor& sum, bool overlaps = false);

}  // namespace trestle
