#include "model/prune.h"

#include "cli/stages.h"
#include "model/datasets.h"

namespace trestle::cli {

void prune(const Options& options) {
  const PruneOptions& own = options.prune;
  checkResult("prune", options);
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const bool canTrain = hasSamples(*model, DatasetMode::train);
  const int64_t epochs = own.epochs.value_or(canTrain ? *model->epochs : 0);
  checkEpochs(*model, epochs);
  if (!own.epochs && !canTrain) note("note: there is no [train_set], so the model is not fine-tuned");

  std::unique_ptr<Model> pruned;
  if (own.channels) pruned = pruneChannels(*model, *own.channels, own.spared);
  if (own.magnitude) pruned = pruneWeights(pruned ? *pruned : *model, *own.magnitude, own.spared);
  std::vector stages{measure("original", *model, options), measure("pruned", *pruned, options)};
  if (epochs > 0) {
    fineTune(*pruned, epochs);
    stages.push_back(measure("fine-tuned", *pruned, options));
  }
  finish(*pruned, stages, options);
}

}  // namespace trestle::cli
