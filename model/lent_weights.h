// Pointers to weights that stay valid. A weight may be on a device, in a kernel's own layout, and have copies
// derived from it, so what is lent is a mirror on the host, which the model compares whenever it is called.
#pragma once

#include "model/model.h"

namespace trestle {

class LentWeights final : public WeightStore {
 public:
  explicit LentWeights(Model& model) : model_(model) {}

  std::vector<Entry> list(const Layer& layer) override;
  float* lend(const std::string& name) override;
  void write(const Entry& weight, const float* values) override;

  /// Writes the mirrors that the program has changed to the model, and renews those that the model has.
  void exchange();

 private:
  struct Mirror {
    std::vector<float> lent;
    /// The weight as of the variable's `version`.
    Array agreed;
    uint64_t version = 0;
  };

  Model& model_;
  std::map<std::string, Mirror> mirrors_;
};

}  // namespace trestle
