#include "data/dataset.h"

namespace trestle {

Registry<Dataset>& datasetTypes() {
  static Registry<Dataset> types("data set");
  return types;
}

std::unique_ptr<Dataset> createDataset(const std::string& type, const std::vector<std::string>& properties) {
  std::unique_ptr<Dataset> dataset = datasetTypes().create(type);
  dataset->setProperty(properties);
  return dataset;
}

}  // namespace trestle
