// A model's data sets, opened to fit its inputs and labels.
#pragma once

#include "data/loader.h"
#include "model/model.h"

namespace trestle {

bool hasSamples(const Model& model, DatasetMode mode);
/// Throws if there is no such data set, or it cannot be read or does not fit the model.
std::unique_ptr<Samples> openSamples(Model& model, DatasetMode mode);
/// For a pass from the start of epoch 0.
LoaderOptions loaderOptions(const Model& model, DatasetMode mode, bool training);

}  // namespace trestle
