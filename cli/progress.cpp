#include "cli/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "cli/output.h"

namespace trestle::cli {
namespace {

constexpr size_t mostStretches = 10;

}  // namespace

void TrainingProgress::extendCurve(const EpochStats& soFar) {
  const auto stretchOf = [](const RunStats& run) {
    return Stretch{run.loss * static_cast<double>(run.samples), run.samples};
  };
  if (reports_++ % reportsPerStretch_ == 0) {
    if (stretches_.size() == mostStretches) {
      for (size_t i = 0; i < mostStretches; i += 2) {
        stretches_[i / 2] = {stretches_[i].lossSum + stretches_[i + 1].lossSum,
                             stretches_[i].samples + stretches_[i + 1].samples};
      }
      stretches_.resize(mostStretches / 2);
      reportsPerStretch_ *= 2;
    }
    stretches_.emplace_back();
  }
  const Stretch now = stretchOf(soFar.train);
  const Stretch before = soFar.epoch == last_.epoch ? stretchOf(last_.train) : Stretch{};
  stretches_.back().lossSum += now.lossSum - before.lossSum;
  stretches_.back().samples += now.samples - before.samples;
  last_ = soFar;
}

std::string TrainingProgress::curve() const {
  constexpr std::array bars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  std::vector<double> losses;
  losses.reserve(stretches_.size());
  for (const Stretch& stretch : stretches_)
    losses.push_back(stretch.lossSum / static_cast<double>(stretch.samples));
  const auto [low, high] = std::ranges::minmax(losses);
  std::string text;
  for (const double loss : losses)
    text += bars.at(high > low ? std::lround((loss - low) / (high - low) * 7) : 0);
  return text + std::string(mostStretches - losses.size(), ' ');
}

std::string TrainingProgress::timeLeft(double epochsDone) {
  const auto now = std::chrono::steady_clock::now();
  if (!epochsAtFirst_) {
    epochsAtFirst_ = epochsDone;
    began_ = now;
  }
  if (epochsDone <= *epochsAtFirst_) return "-:--";
  const double pace = std::chrono::duration<double>(now - began_).count() / (epochsDone - *epochsAtFirst_);
  const int64_t seconds = std::llround(std::min(pace * (static_cast<double>(epochs_) - epochsDone), 1e12));
  return seconds < 3600 ? fmt::format("{}:{:02}", seconds / 60, seconds % 60)
                        : fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

void TrainingProgress::show(const EpochStats& soFar, int64_t samples, int64_t skipped) {
  const RunStats& run = soFar.train;
  // A generator does not say how long an epoch is.
  const double share =
      samples > 0 ? static_cast<double>(skipped + run.samples) / static_cast<double>(skipped + samples) : 0;
  extendCurve(soFar);
  showProgress(fmt::format("epoch {}/{}", soFar.epoch, epochs_), share,
               {fmt::format("loss {:.4f} {}", run.loss, curve()),
                timeLeft(static_cast<double>(soFar.epoch - 1) + share) + " left",
                grouped(std::llround(static_cast<double>(run.samples) / run.seconds)) + " samples/s",
                fmt::format("rate {:.3g}", soFar.learningRate)});
}

}  // namespace trestle::cli
