#include "data/dataset.h"

#include "formats/utf8.h"

namespace trestle {

Kind<std::vector<std::string>> Dataset::words() {
  return kinds::listOf(Kind<std::string>{"a name", [](const Setting& setting) {
                                           return setting.value.empty()
                                                      ? std::nullopt
                                                      : std::optional(composeName(setting.value));
                                         }});
}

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
