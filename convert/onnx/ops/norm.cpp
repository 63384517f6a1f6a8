// Normalisations.
#include "graph/ops/norm.h"

#include "convert/onnx/ops/ops.h"
#include "layers/layer.h"

namespace trestle::onnx {
namespace {

double epsilonOf(const Call& c) { return c.real("epsilon", 1e-5); }
Tensor wide(const Tensor& x) { return cast(x, computeType(x.dtype())); }

Tensors batchNormalized(const Call& c) {
  const Tensor x = c[0].rank() == 1 ? unsqueeze(c[0], 1) : c[0];
  const auto operand = [&](size_t input) { return wide(along(x, 1, c[input])); };
  Pass* pass = c.importer.pass;
  const auto moves = [&](size_t input) {
    return c[input] && c.importer.statistics.contains(c.operation.inputs[input]);
  };
  // In a model, the pass says whether this is training, and not the file.
  const bool training = pass != nullptr ? pass->training() && moves(3) && moves(4) : c.flag("training_mode");
  if (!training) {
    const Tensor y = normalize(x, operand(3), operand(4), operand(1), operand(2), epsilonOf(c));
    return {reshape(y, c[0].shape()), c[3], c[4]};
  }
  const Normalized batch = batchNorm(x, operand(1), operand(2), Dims{0} + axesFrom(x, 2), epsilonOf(c));
  const double momentum = c.real("momentum", 0.9);
  Tensors outputs{reshape(batch.y, c[0].shape())};
  for (const size_t input : {3, 4}) {
    const auto blend = [&](const Tensor& old) {
      return cast(
          old * momentum + reshape(input == 3 ? batch.mean : batch.variance, old.shape()) * (1 - momentum),
          old.dtype());
    };
    outputs.push_back(blend(c[input]));
    if (pass != nullptr) pass->update(beforeReshapes(c[input]), blend);
  }
  return outputs;
}

/// Statistics over each of that many groups of channels, in each sample.
Tensors groupNormalized(const Call& c, int64_t groups) {
  const Tensor& x = c[0];
  if (x.size(1) % checkRange("the number of groups", groups, 1) != 0)
    throw InputError("{} groups do not divide the channels of {}", groups, toString(x.type()));
  // Before opset 21, the scale and the bias were given for each group.
  const auto operand = [&](size_t input) { return wide(reshape(c[input], {1, groups, -1, 1})); };
  const Tensor grouped =
      reshape(x, {x.size(0), groups, x.size(1) / groups, x.shape().slice(2, x.rank()).count()});
  return {reshape(layerNorm(grouped, operand(1), operand(2), {2, 3}, epsilonOf(c)), x.shape())};
}

Tensors layerNormalized(const Call& c) {
  const Tensor scale = wide(c[1]);
  const Tensor bias = c.has(2) ? wide(c[2]) : full(scale.type(), 0);
  const Dims shape = broadcastShapes(scale.shape(), bias.shape());
  const Tensor y =
      layerNorm(c[0], expand(scale, shape), expand(bias, shape), axesFrom(c[0], c.axis(-1)), epsilonOf(c));
  return {y, y.sibling(1), 1 / sqrt(y.sibling(2) + epsilonOf(c))};
}

Tensors rmsNormalized(const Call& c) {
  const Tensor& x = c[0];
  const int axis = c.axis(-1);
  const Dims inner = x.shape().slice(axis, x.rank());
  const Tensor rows = reshape(x, x.shape().slice(0, axis) + Dims{inner.count()});
  if (c[1].shape() == inner)
    return {reshape(rmsNorm(rows, reshape(c[1], {inner.count()}), epsilonOf(c)), x.shape())};
  return {reshape(rmsNorm(rows, full({x.dtype(), {inner.count()}}, 1), epsilonOf(c)), x.shape()) * c[1]};
}

Tensors lpNormalized(const Call& c) {
  const Tensor x = wide(c[0]);
  const Dims axis{c.axis(-1)};
  const Tensor size =
      checkRange("p", c.integer("p", 2), 1, 2) == 1 ? sum(abs(x), axis) : sqrt(sum(square(x), axis));
  return {mapAs(c[0].type(), [](Scalar x, Scalar size) { return x / select(size, size, 1); }, x, size)};
}

Tensors localResponse(const Call& c) {
  const Tensor& x = c[0];
  const int64_t size = checkRange("size", c.integer("size"), 1);
  const Slide channels{.size = size, .before = (size - 1) / 2, .steps = x.size(1)};
  const Tensor total = squeeze(sum(take(square(wide(x)), channels.taps(), 1), {2}), 2);
  const Tensor base = c.real("bias", 1) + c.real("alpha", 1e-4) / real(size) * total;
  return {cast(x / pow(base, c.real("beta", 0.75)), x.dtype())};
}

Tensors standardized(const Call& c) {
  const Dims axes = axesOf(c[0], c.has("axes") ? c.integers("axes") : List{0, 2, 3});
  const Tensor centred = c[0] - mean(c[0], axes);
  return {cast(centred / (sqrt(mean(square(centred), axes)) + c.real("epsilon", 1e-9)), c[0].dtype())};
}

}  // namespace

Rules normRules() {
  return {
      {"BatchNormalization", batchNormalized, 3, true},
      {"GroupNormalization", [](const Call& c) { return groupNormalized(c, c.integer("num_groups")); },
       Rule::none, true},
      {"InstanceNormalization", [](const Call& c) { return groupNormalized(c, c[0].size(1)); }},
      {"LayerNormalization", layerNormalized, Rule::none, true},
      {"LpNormalization", lpNormalized},
      {"LRN", localResponse},
      {"MeanVarianceNormalization", standardized},
      {"RMSNormalization", rmsNormalized, Rule::none, true},
  };
}

}  // namespace trestle::onnx
