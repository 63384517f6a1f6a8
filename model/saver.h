#pragma once

#include "model/model.h"

namespace trestle {

/// Saves a run's checkpoints without ever replacing a file that is not the run's own.
class Saver {
 public:
  /// Throws if a save path cannot be used, so that a run fails before its work.
  /// `ownFiles` are those that hold the run's earlier state.
  Saver(Model& model, std::vector<std::filesystem::path>& ownFiles);

  /// Does nothing if the key is not set.
  void save(const Property<std::filesystem::path>& key);
  /// Ends a message about a run that has failed: what is still on disk.
  std::string whatRemains() const;

 private:
  Model& model_;
  std::vector<std::filesystem::path>& ownFiles_;
  /// How far the run was at its last save.
  std::string saved_;
};

}  // namespace trestle
