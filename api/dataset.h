// nntrainer's names for data sets.
#pragma once

#include "api/common.h"
#include "model/model.h"

namespace ml::train {

using trestle::createDataset;
using trestle::Dataset;
using DatasetModeType = trestle::DatasetMode;
/// As ml_train_datagen_cb.
using datagen_cb = std::function<int(float** inputs, float** labels, bool* last, void* data)>;

enum class DatasetType : uint8_t { GENERATOR, FILE, DIR, UNKNOWN };

std::unique_ptr<Dataset> createDataset(DatasetType type, const std::vector<std::string>& properties = {});
std::unique_ptr<Dataset> createDataset(DatasetType type, const char* path,
                                       const std::vector<std::string>& properties = {});
std::unique_ptr<Dataset> createDataset(DatasetType type, datagen_cb generator, void* data = nullptr,
                                       const std::vector<std::string>& properties = {});

}  // namespace ml::train
