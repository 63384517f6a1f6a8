#pragma once

#include <string>
#include <vector>

namespace trestle {

/// What a model knows about the data that it was trained on. It travels in checkpoints.
struct DataProfile {
  /// By their numbers. Empty if the classes have no names.
  std::vector<std::string> classes;
};

}  // namespace trestle
