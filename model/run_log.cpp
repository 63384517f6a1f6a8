#include "model/run_log.h"

#include <cmath>

#include "engine/ranks.h"
#include "graph/error.h"

namespace trestle {

RunLog::RunLog(const std::filesystem::path& folder) {
  if (Ranks::world().rank() == 0) file_.emplace(folder);
}

TrainCallbacks RunLog::attachTo(TrainCallbacks callbacks) {
  if (!file_) return callbacks;
  callbacks.steps = [this, next = callbacks.steps](const std::vector<StepStats>& steps) {
    add(steps);
    if (next) next(steps);
  };
  callbacks.epoch = [this, next = callbacks.epoch](const EpochStats& stats) {
    const auto samples = static_cast<double>(stats.train.samples);
    file_->add(stats.step,
               std::vector<EventFile::Point>{{"epoch/number", static_cast<double>(stats.epoch)},
                                             {"epoch/loss", stats.train.loss},
                                             {"epoch/samples_per_second", samples / stats.train.seconds}});
    if (stats.valid) add("valid", stats.step, *stats.valid);
    file_->flush();
    if (next) next(stats);
  };
  return callbacks;
}

void RunLog::add(const std::string& name, int64_t step, const RunStats& stats) {
  if (!file_) return;
  std::vector<EventFile::Point> points{{name + "/loss", stats.loss}};
  for (const auto& [figure, value] : {std::pair("/accuracy", stats.accuracy),
                                      {"/mae", stats.meanAbsoluteError},
                                      {"/rmse", stats.rootMeanSquaredError}}) {
    if (value) points.push_back({name + figure, *value});
  }
  file_->add(step, points);
  file_->flush();
}

void RunLog::add(const std::vector<StepStats>& steps) {
  for (const StepStats& stats : steps) {
    if (step_ != stats.step - 1) {
      if (stats.step == 1 && (step_ || file_->followsOthers())) {
        warn(fmt::format(
            "{} holds an earlier run, whose curves this one will hide; give each run a folder of its own",
            file_->path().parent_path().string()));
      }
      file_->startAt(stats.step);  // A run that was killed has logged steps that came after its last save.
    }
    step_ = stats.step;
    std::vector<EventFile::Point> points{{"train/loss", stats.loss},
                                         {"train/learning_rate", stats.learningRate}};
    if (!stats.lossScale || std::isfinite(stats.gradientNorm))
      points.push_back({"train/gradient_norm", stats.gradientNorm});
    if (stats.lossScale) points.push_back({"train/loss_scale", *stats.lossScale});
    file_->add(stats.step, points);
  }
  file_->flush();
}

}  // namespace trestle
