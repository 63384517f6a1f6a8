#include "layers/run_layer.h"

#include "graph/ops/shape.h"
#include "layers/activation.h"

namespace trestle {
namespace {

void checkInputShapes(const Layer& layer, const Tensors& inputs) {
  if (!layer.inputShape.has() || std::ranges::equal(*layer.inputShape, inputs, {}, {}, sampleShape)) return;
  std::vector<std::string> shapes;
  for (const Tensor& input : inputs) shapes.push_back(toColonString(sampleShape(input)));
  throw layer.inputShape.error("its input is " + join(shapes));
}

/// Runs the layer on the rows of a B:1:H:W input as if they were B * H samples.
Tensors distributed(const Layer& layer, Pass& pass, const Tensors& inputs) {
  if (inputs.size() != 1 || inputs[0].size(1) != 1)
    throw layer.distribute.error("this needs a single input with C = 1");
  const Tensor& x = inputs[0];
  const Tensor y = layer.forward(pass, {reshape(x, {x.size(0) * x.size(2), 1, 1, x.size(3)})}).at(0);
  return {reshape(y, {x.size(0), 1, x.size(2), sampleShape(y).count()})};
}

}  // namespace

LayerResult runLayer(const Layer& layer, Pass& pass, const Tensors& inputs) {
  if (!inputs.empty() && pass.decoding() == nullptr) checkInputShapes(layer, inputs);
  Tensors outputs = *layer.distribute ? distributed(layer, pass, inputs) : layer.forward(pass, inputs);
  const auto isBatch = [&](const Tensor& y) { return y.rank() == 4 && y.size(0) == pass.batchSize(); };
  if (outputs.empty() || !std::ranges::all_of(outputs, isBatch))
    throw InputError("must give B:C:H:W outputs");
  const Tensor raw = outputs[0];
  for (Tensor& y : outputs) {
    y = activate(layer.activation.valueOr("none"), y);
    if (*layer.flatten && !*layer.distribute) y = reshape(y, {y.size(0), 1, 1, sampleShape(y).count()});
  }
  return {outputs, raw};
}

}  // namespace trestle
