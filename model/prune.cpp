#include "model/prune.h"

#include <cmath>

#include "engine/variable.h"
#include "model/channels.h"
#include "model/draft.h"
#include "model/runner.h"
#include "model/surgery.h"

namespace trestle {
namespace {

/// The numbers of the spared layers.
std::vector<int> checkRequest(Model& model, double share, const std::vector<std::string>& spared) {
  if (std::isnan(share) || share < 0 || share >= 1)
    throw InputError("the share to prune is {}; it must be from 0 to below 1", share);
  model.compile();
  std::vector<std::string> names;
  for (const auto& layer : model.layers()) names.push_back(layer->getName());
  std::vector<int> numbers;
  for (const std::string& name : spared) {
    const auto found = std::ranges::find(names, toLower(name));
    if (found == names.end()) throw InputError("there is no layer '{}'; {}", name, suggest(name, names));
    numbers.push_back(static_cast<int>(found - names.begin()));
  }
  return numbers;
}

/// Adds each slice's sum of squares, over the mean of those, so that every weight has an equal say.
void addImportance(const Channels::Cut& cut, const Array& array, std::vector<double>& importance) {
  const int64_t inner = array.shape().slice(cut.axis + 1, 4).count();
  const std::span<const float> values = array.values<float>();
  std::vector<double> squares(cut.channels.size());
  double total = 0;
  for (int64_t i = 0; i < array.count(); ++i) {
    const double square = static_cast<double>(values[i]) * values[i];
    squares[i / inner % std::ssize(squares)] += square;
    total += square;
  }
  for (size_t i = 0; total > 0 && i < squares.size(); ++i)
    importance[cut.channels[i]] += squares[i] / total * static_cast<double>(squares.size());
}

}  // namespace

std::unique_ptr<Model> pruneWeights(Model& model, double share, const std::vector<std::string>& spared) {
  const std::vector<int> sparedLayers = checkRequest(model, share, spared);
  Draft draft(model);
  std::vector<std::span<float>> matrices;
  std::vector<float> sizes;
  for (const Weight* weight : model.runner().network.weights()) {
    const Layer& layer = *model.layers()[weight->layer];
    if (!isMatrix(weight->spec) || std::ranges::count(sparedLayers, weight->layer) > 0 ||
        std::ranges::count(layer.properties(), "keep_zeros", &PropertyBase::key) == 0)
      continue;
    draft.section(weight->layer).set({"keep_zeros", "true"});
    for (const float value : matrices.emplace_back(draft.values[weight].values<float>()))
      sizes.push_back(std::abs(value));
  }
  if (sizes.empty()) {
    throw InputError(
        "the model has no dense, convolution, recurrent or attention layer to prune; those inside an ONNX "
        "graph "
        "do not count");
  }

  const auto count = static_cast<int64_t>(share * static_cast<double>(sizes.size()));
  std::ranges::nth_element(sizes, sizes.begin() + count);
  const float threshold = sizes[count];
  int64_t ties = std::count(sizes.begin(), sizes.begin() + count, threshold);
  for (const std::span<float> matrix : matrices) {
    for (float& value : matrix) {
      if (std::abs(value) < threshold || (std::abs(value) == threshold && ties-- > 0)) value = 0;
    }
  }
  for (const auto& [weight, array] : draft.values) {
    if (isMatrix(weight->spec) && std::ranges::count(array.values<float>(), 0.0F) == array.count())
      warn(weight->variable->name + " is all zeros now; spare its layer, or prune less");
  }
  return draft.build();
}

std::unique_ptr<Model> pruneChannels(Model& model, double share, const std::vector<std::string>& spared) {
  Channels channels(model.runner().network, checkRequest(model, share, spared));
  if (channels.groups.empty()) {
    throw InputError(
        "the model has no channels that can go: each reaches an output, or a layer that needs "
        "them all, or is inside an ONNX graph. Other layers can be pruned by magnitude instead");
  }
  Draft draft(model);
  std::vector<double> importance(channels.limit);
  for (const Channels::Cut& cut : channels.cuts) {
    if (isMatrix(cut.weight->spec) || cut.weight->spec.name == "gamma")
      addImportance(cut, draft.values[cut.weight], importance);
  }
  std::vector<bool> goes(channels.limit);
  for (std::vector<int64_t>& group : channels.groups) {
    std::ranges::stable_sort(group, {}, [&](int64_t channel) { return importance[channel]; });
    const int64_t count = std::llround(share * static_cast<double>(group.size()));
    for (int64_t i = 0; i < std::min(count, std::ssize(group) - 1); ++i) goes[group[i]] = true;
  }

  const auto survivors = [&](const std::vector<int64_t>& all) {
    std::vector<int64_t> places;
    for (int64_t i = 0; i < std::ssize(all); ++i) {
      if (!goes[all[i]]) places.push_back(i);
    }
    return places;
  };
  for (const auto& [weight, axis, all] : channels.cuts)
    draft.values[weight] = pickSlices(draft.values[weight], axis, survivors(all));
  for (const auto& [layer, key, all] : channels.counts)
    draft.section(layer).set({key, std::to_string(survivors(all).size())});
  for (const auto& [layer, axis] : channels.axes) draft.section(layer).set({"axis", std::to_string(axis)});
  for (int layer = 0; layer < std::ssize(model.layers()); ++layer) {
    // Beside input_layers it is only a check, of the old sizes.
    if (!model.layers()[layer]->inputLayers.has()) continue;
    std::erase_if(draft.section(layer).settings, [](const Setting& own) { return own.key == "input_shape"; });
  }
  return draft.build();
}

}  // namespace trestle
