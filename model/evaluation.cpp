#include "model/evaluation.h"

#include "engine/ranks.h"
#include "model/datasets.h"
#include "model/interruption.h"
#include "model/replicas.h"

namespace trestle {
namespace {

/// The device sums in f32, so the host takes the sums over this often. A fixed count keeps runs repeatable.
constexpr int64_t batchesPerSum = 512;
static_assert(batchesPerSum <= TrainingState::historyRows, "the history is read at the same moments");

}  // namespace

Tally::Tally(Runner& runner, const Sums& sums) : runner_(runner), sums_(sums) { clear(); }

void Tally::clear() {
  for (const auto& variable : sums_.variables) runner_.clear(*variable);
}

Sums::Values Tally::total() const {
  runner_.checkData();
  Sums::Values values = taken_;
  for (size_t i = 0; i < sums_.variables.size(); ++i) values[i] += runner_.readNumber(*sums_.variables[i]);
  return values;
}

bool Tally::add(int64_t samples) {
  samples_ += samples;
  if (++batches_ % batchesPerSum != 0) return false;
  taken_ = total();
  clear();
  return true;
}

RunStats Tally::overRanks() const {
  Sums::Values values = total();
  Ranks::world().sum("the end of an evaluation", values);
  return statsOf(values);
}

RunStats Tally::statsOf(const Sums::Values& values) const {
  RunStats stats{.loss = values[Sums::loss] / static_cast<double>(samples_),
                 .samples = samples_,
                 .seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count()};
  if (sums_.variables.size() == Sums::count) score(stats, runner_.network, values);
  return stats;
}

DatasetMode scoredSet(const Model& model) {
  const bool validates = !hasSamples(model, DatasetMode::test) && hasSamples(model, DatasetMode::valid);
  return validates ? DatasetMode::valid : DatasetMode::test;
}

RunStats evaluateOn(Model& model, DatasetMode mode, const Samples& samples) {
  Runner& runner = model.runner();
  Tally tally(runner, runner.state.evaluation);
  const LoaderOptions options = ownShare(loaderOptions(model, mode, false));
  Loader loader(samples, options);
  Plan* plan = nullptr;
  while (const Batch* batch = loader.next()) {
    Interruptible::check();
    if (const int64_t own = Share{options.rank, options.ranks, batch->size}.count(); own > 0) {
      if (plan == nullptr || batch->size != options.batchSize)
        plan = &runner.evaluationPlan({own, samples.columns()});
      plan->feed(batch->columns);
      plan->run();
    }
    tally.add(batch->size);
  }
  RunStats stats = tally.overRanks();
  if (std::isfinite(stats.loss)) return stats;
  warn(fmt::format("the loss on [{}] is NaN or infinite; look for such values in its data and in the weights",
                   sectionName(mode)));
  stats.accuracy.reset();
  return stats;
}

RunStats Model::evaluate(DatasetMode mode) {
  exchangeWeights();
  const std::unique_ptr<Samples> samples = openSamples(*this, mode);
  agreeOnModel(*this);
  agreeOnSamples(*samples, mode);
  return evaluateOn(*this, mode, *samples);
}

}  // namespace trestle
