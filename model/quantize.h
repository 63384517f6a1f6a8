// Models in fewer bits, from trained ones. docs/quantisation.md describes the steps.
#pragma once

#include "model/model.h"

namespace trestle {

/// A copy with these quantize_ keys of [Model], the same data sets and no save paths. Its weights are still
/// fp32, and are rounded where they are read, so it can be trained further.
std::unique_ptr<Model> withQuantization(Model& model, const std::vector<std::string>& keys);

constexpr int64_t calibrationSamples = 512;
/// Measures the ranges of the activations on at most that many samples, drawn by the model's seed.
void calibrate(Model& model, const Samples& samples, int64_t most = calibrationSamples);
/// On the training set.
void calibrate(Model& model, int64_t most = calibrationSamples);

/// A copy that holds its quantised weights as codes alone, and saves them so.
std::unique_ptr<Model> packWeights(Model& model);

/// What its weights take in a checkpoint.
int64_t weightBytes(Model& model);

}  // namespace trestle
