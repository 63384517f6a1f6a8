#include "model/quantize.h"

#include <cmath>

#include "cli/stages.h"
#include "model/datasets.h"
#include "model/inference.h"
#include "model/predict.h"
#include "model/runner.h"

namespace trestle::cli {
namespace {

/// What the options leave open stays as a quantised model has it. For any other it is int8, and weights of
/// 8-bit integers get inputs of 8 bits too.
std::vector<std::string> keysFor(Model& model, const QuantizeOptions& own) {
  const bool isQuantized = model.runner().network.quantizer() != nullptr;
  std::vector<std::string> types = isQuantized ? *model.quantizeWeights : std::vector<std::string>{"int8"};
  std::ranges::copy(own.types, std::back_inserter(types));
  for (const std::string& layer : own.spared) types.push_back(layer + "=none");
  const auto isGeneral = [](const std::string& type) { return type.find('=') == std::string::npos; };
  const auto general = std::find_if(types.rbegin(), types.rend(), isGeneral);
  const std::string type = general != types.rend() ? toLower(*general) : "none";
  std::erase_if(types, isGeneral);
  types.insert(types.begin(), type);

  std::vector<std::string> keys{"quantize_weights=" + join(types)};
  if (!own.activations.empty()) {
    keys.push_back("quantize_activations=" + own.activations);
  } else if (model.quantizeActivations.given() == nullptr && !isQuantized) {
    keys.push_back(std::string("quantize_activations=") + (type.ends_with("int8") ? "uint8" : "none"));
  }
  if (!own.per.empty()) keys.push_back("quantize_per=" + own.per);
  return keys;
}

/// Whether its keys ask for rounding that the weights did not come with.
bool awaitsRounding(Runner& runner) {
  const Network& network = runner.network;
  const auto isCoded = [&](const Weight* weight) { return network.codesOf(*weight) != nullptr; };
  if (network.quantizer() == nullptr) return false;
  return network.ranges().empty() ? std::ranges::none_of(network.weights(), isCoded) : !runner.isCalibrated();
}

double distance(const std::vector<Array>& outputs, const std::vector<Array>& originals) {
  double apart = 0;
  double size = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::span<const float> values = outputs[i].values<float>();
    for (size_t j = 0; const double original : originals[i].values<float>()) {
      apart += std::pow(values[j++] - original, 2);
      size += original * original;
    }
  }
  return apart == 0 ? 0 : std::sqrt(apart / size);
}

}  // namespace

void quantize(const Options& options) {
  const QuantizeOptions& own = options.quantize;
  checkResult("quantize", options);
  std::unique_ptr<Model> model = openTrainedModel(options);
  checkEpochs(*model, own.epochs);
  const std::unique_ptr<Model> rounding = withQuantization(*model, keysFor(*model, own));
  if (awaitsRounding(model->runner()))
    model = withQuantization(*model, {"quantize_weights=none", "quantize_activations=none"});

  const std::unique_ptr<Samples> given =
      options.inputs.empty() ? nullptr : openInputs(*model, {options.inputs.begin(), options.inputs.end()});
  if (given) {
    calibrate(*rounding, *given, own.samples);
  } else if (!rounding->runner().isCalibrated()) {
    if (!hasSamples(*model, DatasetMode::train)) {
      throw InputError(
          "rounding activations needs samples to measure them on: give --input or a [train_set], or round "
          "only the "
          "weights with --activations none");
    }
    calibrate(*rounding, own.samples);
  }

  std::unique_ptr<Model> packed = packWeights(*rounding);
  std::vector stages{measure("original", *model, options)};
  const std::vector<Array> originals =
      given && !stages[0].score ? infer(*model, *given) : std::vector<Array>{};
  if (!originals.empty()) stages[0].distance = 0;
  const auto addStage = [&](const std::string& name) {
    Stage& stage = stages.emplace_back(measure(name, *packed, options));
    if (!originals.empty()) stage.distance = distance(infer(*packed, *given), originals);
  };
  addStage("quantised");
  if (own.epochs > 0) {
    fineTune(*rounding, own.epochs);
    packed = packWeights(*rounding);
    addStage("fine-tuned");
  }
  finish(*packed, stages, options);
}

}  // namespace trestle::cli
