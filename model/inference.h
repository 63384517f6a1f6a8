#pragma once

#include "data/loader.h"
#include "engine/plan.h"
#include "model/model.h"

namespace trestle {

/// Runs the model on each batch in turn, and calls `use` while the plan holds the outputs. Columns after the
/// inputs are only passed on.
void inferBatches(Model& model, const Samples& samples, const std::function<void(Plan&, const Batch&)>& use);

/// f32 N:C:H:W for each output of the last layers.
std::vector<Array> infer(Model& model, const Samples& samples);

}  // namespace trestle
