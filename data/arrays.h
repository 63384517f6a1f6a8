// Data sets that hold an array for each input and each label.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/fit.h"

namespace trestle {

/// The arrays are read from files, one each, by `read`.
class ArrayFiles final : public Dataset {
 public:
  using Reader = SharedArray (*)(const std::filesystem::path&, int64_t cacheBytes);

  using Paths = std::vector<std::filesystem::path>;
  static Kind<Paths> paths();

  explicit ArrayFiles(Reader read) : read_(read) {}
  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t seed) const override;

 private:
  Property<Paths> inputs_{
      this, "path", required,
      "The file of inputs, or one for each model input. Unsigned bytes are scaled to 0..1.", paths()};
  Property<Paths> labels_{this, "labels", unset,
                          "The file of labels, or one for each model output. Classes may be ids or one-hot.",
                          paths()};
  Reader read_;
};

}  // namespace trestle
