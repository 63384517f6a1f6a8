#include "model/replicas.h"

#include "engine/ranks.h"
#include "engine/variable.h"
#include "formats/ini.h"
#include "model/buckets.h"

namespace trestle {
namespace {

/// Whether hosts may differ in it. What lies behind a path is compared instead.
bool isLocal(const Section& section, const std::string& key) {
  if (!isReservedSection(section.name)) return key == "model_path";
  return key.ends_with("path") || key == "labels" || key == "threads" || key == "workers" ||
         key == "buffer_size" || key == "cache_mib";
}

/// A shard stands for its slot unless that has been written since.
bool isWritten(const Variable& slot) { return slot.version > 1; }

}  // namespace

void agreeOnModel(Model& model) {
  if (Ranks::world().size() == 1) return;
  Runner& runner = model.runner();
  std::vector<std::string> facts;
  for (const Section& section : model.description()) {
    for (const Setting& setting : section.settings) {
      facts.push_back(fmt::format("{}.{}", section.name, setting.key));
      if (!isLocal(section, setting.key)) facts.back() += " = " + setting.value;
    }
  }
  for (const int layer : runner.network.graph().order)
    facts.push_back(
        fmt::format("{} on {}", runner.network.site(layer)->layer, runner.network.site(layer)->engine));
  Ranks::world().agree("the model", facts);

  facts = {
      fmt::format("step {}, {} samples after epoch {}", runner.stepsTaken(), runner.position, runner.epoch)};
  for (const Weight* weight : runner.network.weights()) {
    Variable& variable = *weight->variable;
    const bool trusted = runner.state.trusted[weight] == variable.version;
    facts.push_back(fmt::format("{}, {}, {}", variable.name, toString(variable.type),
                                trusted ? "as trained" : checksum(runner.read(variable).bytes())));
  }
  Ranks::world().agree("the weights, which every rank must load", facts);
}

void trustWeights(Runner& runner) {
  for (const Weight* weight : runner.network.weights())
    runner.state.trusted[weight] = weight->variable->version;
}

void agreeOnSamples(const Samples& samples, DatasetMode mode) {
  if (Ranks::world().size() == 1) return;
  constexpr int64_t mostBytes = int64_t{64} << 20;
  constexpr int64_t fewest = 32;
  std::vector facts{fmt::format("{} samples", samples.size())};
  for (size_t column = 0; column < samples.columns().size(); ++column) {
    const int64_t bytes = samples.columns()[column].sampleBytes();
    const int64_t count =
        std::min(samples.size(),
                 samples.isSlow() ? fewest : std::max(mostBytes / std::max<int64_t>(bytes, 64), fewest));
    std::vector<int64_t> indices(count);
    for (int64_t i = 0; i < count; ++i)
      indices[i] = i * (samples.size() - 1) / std::max<int64_t>(count - 1, 1);
    std::vector<std::byte> values(count * bytes);
    if (count > 0) samples.gather(indices, column, values.data());
    facts.push_back(fmt::format("column {}, {}", column + 1, checksum(values)));
  }
  Ranks::world().agree(fmt::format("[{}]", sectionName(mode)), facts);
}

LoaderOptions ownShare(LoaderOptions options) {
  options.rank = Ranks::world().rank();
  options.ranks = Ranks::world().size();
  return options;
}

void agreeOnLayouts(Runner& runner, const Optimizer& optimizer, BatchType batch, const OwnLoss* loss) {
  // Planning a step of this rank alone settles the layout of each weight, and so of its gradient.
  batch = {batch.held(), batch.columns};
  makeSchedules(trainingStep(runner.network, runner.state, optimizer, batch, {.loss = loss}));
  std::vector<Dims> orders;
  for (const Weight* weight : runner.network.weights()) {
    const Dims& shape = weight->spec.shape;
    orders.push_back(axisOrder(shape, weight->variable->strides.value_or(denseStrides(shape))));
  }
  const std::string first =
      Ranks::world().gather("the choice of layouts", asText(std::as_bytes(std::span(orders))))[0];
  if (first.size() != orders.size() * sizeof(Dims)) throw InputError("the ranks have different models");
  std::ranges::copy(first, reinterpret_cast<char*>(orders.data()));
  for (auto order = orders.begin(); const Weight* weight : runner.network.weights())
    runner.state.orders[weight] = *order++;
}

void scatterSlots(Runner& runner) {
  const Ranks& ranks = Ranks::world();
  for (const auto& [weight, name, shard] : runner.state.shards()) {
    if (Variable& slot = *runner.state.slot(*weight, name); isWritten(slot)) {
      const Dims& shape = slot.type.shape;
      const int64_t length = shardLength(*weight, ranks.size());
      std::vector<float> all(length * ranks.size());
      copyStrided(shape, DType::f32, all.data(), denseStrides(shape, runner.state.orders.at(weight)),
                  DType::f32, runner.read(slot).bytes().data(), denseStrides(shape));
      const auto own = all.begin() + (ranks.rank() * length);
      runner.write(*shard, Array({length}, std::vector(own, own + length)));
    }
    runner.state.dropSlot(*weight, name);
  }
}

void onFirstWithWholeSlots(Runner* runner, const std::function<void()>& action) {
  Ranks& ranks = Ranks::world();
  if (runner == nullptr) {
    ranks.onFirst("a save", action);
    return;
  }
  scatterSlots(*runner);
  for (const auto& [weight, name, shard] : runner->state.shards()) {
    const std::vector<std::string> parts = ranks.gather("a save", asText(runner->read(*shard).bytes()));
    if (ranks.rank() > 0) continue;
    const Dims& shape = weight->spec.shape;
    Array whole(DType::f32, shape);
    copyStrided(shape, DType::f32, whole.bytes().data(), denseStrides(shape), DType::f32,
                join(parts, "").data(), denseStrides(shape, runner->state.orders.at(weight)));
    runner->write(*runner->state.slot(*weight, name), whole);
  }
  ranks.onFirst("a save", action);
  // After an error they stay, with the values that the shards have too, until the next step.
  for (const TrainingState::Shard& shard : runner->state.shards())
    runner->state.dropSlot(*shard.weight, shard.name);
}

}  // namespace trestle
