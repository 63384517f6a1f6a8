// What the commands that work on a model have in common.
#pragma once

#include "cli/options.h"
#include "cli/output.h"
#include "model/model.h"

namespace trestle::cli {

bool isCheckpoint(const Options& options);
std::unique_ptr<Model> openModel(const Options& options);
/// With the weights given, else those of the checkpoint or the imported model, else those at save_path.
std::unique_ptr<Model> openTrainedModel(const Options& options);

/// Loads the weights that fit, and says which those were.
void loadToFineTune(Model& model, const Options& options);

/// Throws unless it can be written, and is not there yet.
void checkNewFile(const std::string& path);

/// The figures as fields and as text, with `prefix` before each name.
Json fieldsOf(const std::string& prefix, const RunStats& stats);
std::string describe(const std::string& prefix, const RunStats& stats);

}  // namespace trestle::cli
