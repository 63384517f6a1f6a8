// Smaller models from trained ones. docs/pruning.md says what can go.
#pragma once

#include "model/model.h"

namespace trestle {

// Each returns a new model with the same settings and data sets, ready to be fine-tuned; it has no save
// paths, so that it cannot replace the original's files. `share` is from 0 to below 1. The layers named in
// `spared` keep all their weights or channels. Each throws InputError if nothing can be pruned.

/// Sets that share of the matrices' and filters' values to zero: the smallest of them all. Their layers get
/// `keep_zeros = true`.
std::unique_ptr<Model> pruneWeights(Model& model, double share, const std::vector<std::string>& spared = {});

/// Removes that share of each layer's filters or units, with all that reads them.
std::unique_ptr<Model> pruneChannels(Model& model, double share, const std::vector<std::string>& spared = {});

}  // namespace trestle
