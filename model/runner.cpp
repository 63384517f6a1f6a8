#include "model/runner.h"

#include "engine/engine.h"
#include "engine/ranks.h"
#include "engine/variable.h"
#include "formats/description_json.h"
#include "graph/recent.h"
#include "model/fp8.h"
#include "model/loss_scale.h"
#include "model/quantizer.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

/// Enough for full and short batches of training, validation, testing and inference.
constexpr size_t mostPlans = 12;

/// By default, ranks that may run on the same cores divide them.
int threadsFor(const ModelSettings& settings) {
  const int sharers = Ranks::world().coreSharers();
  if (settings.threads.has() || sharers == 1) return static_cast<int>(settings.threads.valueOr(0));
  const int cores = Engine::Global().getRegisteredContext("cpu").createStream({})->workersFor(HUGE_VAL);
  return std::max(cores / sharers, 1);
}

}  // namespace

Runner::Runner(const std::vector<std::shared_ptr<Layer>>& layers, const ModelSettings& settings)
    : network(layers, settings),
      state(network),
      runtime({.threads = threadsFor(settings),
               .tf32 = *settings.precision == "tf32",
               .deterministic = *settings.deterministic}) {}

Plan& Runner::plan(std::string key, const BatchType& batch, const std::function<Program()>& build) {
  key += planKey(batch);
  std::erase_if(plans_, [&](const auto& entry) { return entry.first == key && entry.second->isOutdated(); });
  if (!bringToFront(plans_, mostPlans, [&](const auto& entry) { return entry.first == key; }))
    plans_.emplace_front(key, std::make_unique<Plan>(runtime, build()));
  return *plans_.front().second;
}

Plan& Runner::inferencePlan(const BatchType& batch) {
  checkCalibrated();
  return timingPlan(batch);
}

Plan& Runner::timingPlan(const BatchType& batch) {
  return plan("infer", batch, [&] { return inferenceStep(network, batch); });
}

Plan& Runner::evaluationPlan(const BatchType& batch) {
  checkCalibrated();
  return plan("evaluate", batch, [&] { return evaluationStep(network, state, batch); });
}

Plan& Runner::trainingPlan(const BatchType& batch, const Optimizer& optimizer, const StepKind& kind) {
  // The optimizer's settings are constants in the plan, and may change between two calls of train().
  Description settings{optimizer.describe()};
  if (optimizer.scheduler() != nullptr) settings.push_back(optimizer.scheduler()->describe());
  for (const auto& group : optimizer.groups()) settings.push_back(group.second->describe());
  const std::string key =
      fmt::format("train {} {} {} {} {} {}", kind.accumulates, kind.updates, kind.records,
                  static_cast<int>(kind.fp8), kind.loss != nullptr ? kind.loss->key : "", toJson(settings));
  return plan(key, batch, [&] { return trainingStep(network, state, optimizer, batch, kind); });
}

bool Runner::weightsAreFinite() {
  Plan& check = plan("check", {}, [&] { return weightCheck(network); });
  check.run();
  return fetch(check, 0, {DType::f32, {}}).values<float>()[0] == 0;
}

bool Runner::isCalibrated() {
  const std::vector<Variable*> ranges = network.ranges();
  uint64_t stamp = 0;
  for (const Variable* range : ranges) stamp += range->version;
  const auto isMeasured = [&](Variable* range) {
    return read(*range).toVector()[Quantizer::isMeasured] != 0;
  };
  if (stamp != calibratedStamp_ && std::ranges::all_of(ranges, isMeasured)) calibratedStamp_ = stamp;
  return stamp == calibratedStamp_;
}

void Runner::checkCalibrated() {
  if (isCalibrated()) return;
  throw network.settings().quantizeActivations.error(
      "these weights came with no ranges for the activations; measure them with 'trestle quantize', or "
      "train");
}

void Runner::copyRanges(Runner& from) {
  for (Variable* range : from.network.ranges()) {
    if (network.quantizer() != nullptr && network.quantizer()->ranges().contains(range->name))
      write(*network.quantizer()->ranges().at(range->name), from.read(*range));
  }
}

void Runner::checkData() {
  if (network.badData() == nullptr) return;
  const int64_t flag = read(*network.badData()).values<int64_t>()[0];
  if (flag == 0) return;
  clear(*network.badData());
  throw network.badDataError(flag);
}

Array Runner::read(Variable& variable) { return trestle::read(runtime, variable); }
double Runner::readNumber(Variable& variable) { return read(variable).toVector<double>().at(0); }
int64_t Runner::stepsTaken() { return read(network.step()).values<int64_t>()[0]; }

void Runner::write(Variable& variable, const Array& values) { trestle::write(runtime, variable, values); }
void Runner::write(const Weight& weight, const CodedWeight& codes) {
  if (network.quantizer() == nullptr || !network.quantizer()->hold(weight, codes))
    write(*weight.variable, codes.values());
}
void Runner::clear(Variable& variable) { variable.clear(runtime.stream(variable.context)); }

void Runner::restart() {
  epoch = 0;
  position = 0;
  best = {};
  clear(network.step());
  state.restart(runtime);
}

std::vector<Variable*> optimizerVariables(Model& model) {
  std::vector<Variable*> slots;
  if (model.optimizer() == nullptr) return slots;
  for (const Weight* weight : model.runner().network.weights()) {
    if (!weight->trained) continue;
    for (const std::string& name : model.optimizer()->inChargeOf(weight->variable->name).slots())
      slots.push_back(model.runner().state.slot(*weight, name).get());
  }
  return slots;
}

std::map<std::string, Variable*> scheduleVariables(Model& model) {
  std::map<std::string, Variable*> variables;
  const HostScheduler* scheduler =
      model.optimizer() != nullptr ? model.optimizer()->hostScheduler() : nullptr;
  if (scheduler == nullptr) return variables;
  // No plan uses these, so they stay on the host, and an engine need not have f64.
  for (const auto& [name, first] : scheduler->firstState())
    variables[name] = model.runner().state.number("schedule", name, DType::f64, first).get();
  return variables;
}

std::vector<Variable*> trainingVariables(Model& model) {
  std::vector<Variable*> variables = optimizerVariables(model);
  for (const auto& entry : scheduleVariables(model)) variables.push_back(entry.second);
  if (const auto scaling = LossScale::of(model, model.runner().state))
    variables.insert(variables.end(),
                     {scaling->scale.get(), scaling->goodSteps.get(), scaling->skippedSteps.get()});
  std::ranges::copy(model.runner().state.numbersOf(fp8Owner), std::back_inserter(variables));
  return variables;
}

}  // namespace trestle
