// Samples as a model is to see them: all of a data set or one side of a split, with transforms.
#pragma once

#include "data/samples.h"

namespace trestle {

/// Cuts the samples into `heldOut` even stretches and holds out one at random from each. That needs no table,
/// keeps their order, and holds out a fair share of each class of a sorted data set.
struct Split {
  int64_t heldOut = 0;
  uint64_t seed = 0;
  /// Which side is seen.
  bool takesHeldOut = false;
};

/// `transforms` are for the first columns.
std::unique_ptr<Samples> viewOf(std::shared_ptr<const Samples> samples,
                                const std::vector<Transform>& transforms, const Split& split = {});

/// The mean and deviation of the given columns, over a fixed random choice of at most 100,000 samples. They
/// are for each value of a flat column of floats, and otherwise for each channel.
std::vector<Scaling> measureScaling(const Samples& samples, const std::vector<size_t>& columns);

}  // namespace trestle
