#pragma once

#include "model/coded_weight.h"
#include "model/model.h"
#include "model/network.h"

namespace trestle {

/// A model like another, whose settings, layers and weights can be changed before it is built. It has no save
/// paths, so that it cannot replace the original's files.
class Draft {
 public:
  /// Throws InputError unless all weights are finite.
  explicit Draft(Model& model);

  /// [Model].
  Section& settings() { return sections_.front(); }
  Section& section(int layer) { return sections_[sections_.size() - model_.layers().size() + layer]; }
  std::unique_ptr<Model> build();

  std::map<const Weight*, Array> values;
  /// These take the place of values.
  std::map<const Weight*, CodedWeight> codes;

 private:
  Model& model_;
  Description sections_;
};

}  // namespace trestle
