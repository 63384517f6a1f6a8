#include "model/stepper.h"

#include "engine/ranks.h"
#include "model/fp8.h"
#include "model/replicas.h"

namespace trestle {
namespace {

HostScheduler::State readScheduleState(Model& model) {
  HostScheduler::State state;
  for (const auto& [name, variable] : scheduleVariables(model))
    state[name] = model.runner().readNumber(*variable);
  return state;
}

BatchType batchOf(int64_t size, const std::vector<Column>& columns) {
  if (!Ranks::areLaunched()) return {size, columns};
  return {size, columns, Share{Ranks::world().rank(), Ranks::world().size(), size}};
}

}  // namespace

Stepper::Stepper(Model& model, std::vector<Column> columns, bool records, const OwnLoss* loss)
    : runner_(model.runner()),
      optimizer_(*model.optimizer()),
      columns_(std::move(columns)),
      records_(Ranks::world().any("the start of an epoch", records)),
      loss_(loss),
      batchesPerStep_(*model.accumulate),
      scheduleState_(readScheduleState(model)),
      fp8Size_(*model.precision == "fp8" && loss == nullptr ? *model.batchSize : 0),
      step_(runner_.stepsTaken()),
      taken_(step_) {
  runner_.clear(*runner_.state.groupSamples);  // An error may have ended the last pass within a step.
  if (loss != nullptr && Ranks::world().size() > 1)
    throw InputError("training with a loss of the program's own, as GRPO does, runs on one rank only");
  if (fp8Size_ == 0) return;
  Variable& measured = measuredCount(runner_.state, runner_.network, batchOf(fp8Size_, columns_));
  toMeasure_ = measuredBatches - std::llround(runner_.readNumber(measured));
}

Plan& Stepper::planFor(int64_t batchSize, bool updates) {
  Cached& cached = plans_[updates ? 1 : 0];
  StepKind kind{.accumulates = batchesPerStep_ > 1, .updates = updates, .records = records_, .loss = loss_};
  if (batchSize == fp8Size_) kind.fp8 = measures() ? StepKind::Fp8::measuring : StepKind::Fp8::on;
  if (cached.batchSize != batchSize || cached.kind != kind || cached.plan->isOutdated()) {
    const BatchType batch = batchOf(batchSize, columns_);
    if (batch.share && runner_.state.orders.empty()) agreeOnLayouts(runner_, optimizer_, batch, loss_);
    cached = {&runner_.trainingPlan(batch, optimizer_, kind), batchSize, kind};
    scatterSlots(runner_);
  }
  const HostScheduler* scheduler = optimizer_.hostScheduler();
  if (!updates || scheduler == nullptr) return *cached.plan;

  const double rate = scheduler->rateAt(step_, scheduleState_);
  if (std::isnan(rate) || rate < 0 || rate > kinds::unbounded)
    throw InputError("the schedule gave the learning rate {} for step {}; it must be finite and at least 0",
                     rate, step_);
  hostRate_ = static_cast<float>(rate);
  if (std::exchange(cached.rate, hostRate_) != hostRate_)
    cached.plan->feed(cached.plan->schedule().inputs.size() - 1, std::as_bytes(std::span(&hostRate_, 1)));
  return *cached.plan;
}

bool Stepper::run(const Batch& batch) {
  const bool updates = ++batches_ % batchesPerStep_ == 0 || batch.last;
  Plan& plan = planFor(batch.size, updates);
  plan.feed(batch.columns);
  plan.run();
  if (updates) ++step_;
  if (batch.size == fp8Size_ && measures()) --toMeasure_;
  return updates;
}

double Stepper::rate() const { return optimizer_.rateAt(std::max<int64_t>(step_ - 1, 0), hostRate_); }

std::vector<StepStats> Stepper::takeHistory() {
  using State = TrainingState;
  const Array history = runner_.read(*runner_.state.history);
  std::vector<StepStats> steps;
  for (; taken_ < step_; ++taken_) {
    const auto row = history.values<float>().subspan(taken_ % State::historyRows * State::historyColumns);
    StepStats& stats = steps.emplace_back(
        StepStats{taken_ + 1, row[State::loss], row[State::rate], row[State::gradientNorm]});
    if (row[State::lossScale] > 0) stats.lossScale = row[State::lossScale];
  }
  return steps;
}

void tellSchedule(Model& model, double validationLoss) {
  const HostScheduler* scheduler = model.optimizer()->hostScheduler();
  if (scheduler == nullptr) return;
  HostScheduler::State state = readScheduleState(model);
  scheduler->observe(validationLoss, state);
  for (const auto& [name, variable] : scheduleVariables(model))
    model.runner().write(*variable, Array({}, std::vector{state.at(name)}));
}

}  // namespace trestle
