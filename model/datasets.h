// A model's data sets, opened to fit its inputs and labels.
#pragma once

#include "data/loader.h"
#include "data/profile.h"
#include "model/model.h"

namespace trestle {

/// A validation set may also be a split of the training set.
bool hasSamples(const Model& model, DatasetMode mode);
/// With the classes, columns and normalisation that the model was trained with. Throws if there is no such
/// data set, or it cannot be read or does not fit the model.
std::unique_ptr<Samples> openSamples(Model& model, DatasetMode mode);
/// Opens the training set for a run. Unless that continues an earlier run, the model takes its profile anew.
std::unique_ptr<Samples> openTrainingSamples(Model& model);
/// For a pass from the start of epoch 0.
LoaderOptions loaderOptions(const Model& model, DatasetMode mode, bool training);

/// From the model's run or checkpoint. Weights that came without one, as from a .bin file, get the training
/// set's. That is read only if it must be measured, or if `named` and it has names.
DataProfile profileOf(Model& model, bool named);
/// The inputs, then the labels if asked for, with the names that the profile has for them.
std::vector<Field> namedFields(Model& model, const DataProfile& profile, bool withLabels);
/// Adds the model's normalisation to the columns of a batch, whose inputs come first.
std::vector<Column> normalized(Model& model, std::vector<Column> columns);

}  // namespace trestle
