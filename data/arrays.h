// Data sets that hold an array for each input and each label.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/fit.h"
#include "formats/elements.h"

namespace trestle {

/// The arrays are in files, one each. One that is larger than the cache stays there if `map` can leave it.
class ArrayFiles final : public Dataset {
 public:
  using Reader = Array (*)(const std::filesystem::path&);
  using Mapper = std::optional<MappedArray> (*)(const std::filesystem::path&);

  using Paths = std::vector<std::filesystem::path>;
  static Kind<Paths> paths();

  ArrayFiles(Reader read, Mapper map) : read_(read), map_(map) {}
  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t seed) const override;

 private:
  SharedArray openFile(const std::filesystem::path& path) const;

  Property<Paths> inputs_{
      this, "path", required,
      "The file of inputs, or one for each model input. Unsigned bytes are scaled to 0..1.", paths()};
  Property<Paths> labels_{this, "labels", unset,
                          "The file of labels, or one for each model output. Classes may be ids or one-hot.",
                          paths()};
  Reader read_;
  Mapper map_;
};

/// As createDataset for Arrays, but the values stay where they are.
std::unique_ptr<Dataset> datasetSharing(std::vector<SharedArray> inputs, std::vector<SharedArray> labels);

}  // namespace trestle
