// What keeps the ranks' copies of a model alike, between steps. Every rank must call these together.
#pragma once

#include "model/runner.h"

namespace trestle {

/// Throws unless all ranks have the same settings, layers, weights and progress.
void agreeOnModel(Model& model);
/// Says that the weights are alike because the ranks have trained them together. They are then not compared
/// until they are changed: on a GPU their last bits may differ.
void trustWeights(Runner& runner);
/// Throws unless all ranks have the same samples. Of a large set it compares only some.
void agreeOnSamples(const Samples& samples, DatasetMode mode);

/// The options for reading only this rank's share of each batch.
LoaderOptions ownShare(LoaderOptions options);

/// Fills TrainingState::orders with the layouts that rank 0's kernels prefer for a batch like this.
void agreeOnLayouts(Runner& runner, const Optimizer& optimizer, BatchType batch, const OwnLoss* loss);

/// Moves optimizer state that was loaded whole into this rank's shards. It needs no other rank.
void scatterSlots(Runner& runner);
/// Runs on rank 0, where sharded optimizer state is whole for the while. `runner` may be null.
void onFirstWithWholeSlots(Runner* runner, const std::function<void()>& action);

}  // namespace trestle
