// A run's curves, in a folder that TensorBoard reads. Every curve is over steps.
#pragma once

#include "formats/event_file.h"
#include "model/training.h"

namespace trestle {

class RunLog {
 public:
  /// Only rank 0 writes.
  explicit RunLog(const std::filesystem::path& folder);

  /// The callbacks, with logging added. The log must outlive them. A resumed run continues the folder's
  /// curves.
  TrainCallbacks attachTo(TrainCallbacks callbacks = {});
  /// A pass that came after `step` steps, under a name such as "test".
  void add(const std::string& name, int64_t step, const RunStats& stats);

 private:
  void add(const std::vector<StepStats>& steps);

  std::optional<EventFile> file_;
  /// The last step logged.
  std::optional<int64_t> step_;
};

}  // namespace trestle
