// nntrainer's names for models. docs/nntrainer.md lists the differences.
#pragma once

#include "api/dataset.h"
#include "api/layer.h"
#include "api/optimizer.h"

namespace nntrainer {

using RunLayerContext = trestle::NoLayerContext;

}  // namespace nntrainer

namespace ml::train {

using trestle::copyConfiguration;
using trestle::createModel;
using trestle::Model;
using trestle::ModelFormat;
using trestle::ReferenceLayersType;
using RunStats = trestle::PercentStats;

enum class ModelType : uint8_t { KNN, NEURAL_NET, UNKNOWN };

std::unique_ptr<Model> createModel(ModelType type, const std::vector<std::string>& properties = {});

}  // namespace ml::train
