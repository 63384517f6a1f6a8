#include "model/batch.h"

#include "engine/variable.h"
#include "graph/ops/classes.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "graph/random.h"

namespace trestle {
namespace {

Tensor receive(Program& program, const BatchType& batch, const Field& field) {
  const Column& column = batch.columns.at(program.inputs.size());
  const Tensor& raw =
      program.inputs.emplace_back(placeholder({column.dtype, batched(batch.held(), column.shape)}));
  const TensorType type{DType::f32, batched(batch.held(), field.shape)};
  switch (column.encoding) {
    case Column::Encoding::pixels: return mapAs(type, [](Scalar x) { return x.to(DType::f32) / 255; }, raw);
    case Column::Encoding::classIds: return oneHot(raw, field.shape[2]);
    case Column::Encoding::plain: break;
  }
  return raw;
}

/// Shifts and mirrors each image by draws that depend only on the seed, the step and its place in the step,
/// so that inputs of one size, such as an image and its depth map, move together.
Tensor augment(const Tensor& x, const Transform& transform, const Tensor& step, const Tensor& firstSample) {
  const auto height = static_cast<double>(x.size(2));
  const auto width = static_cast<double>(x.size(3));
  const auto reach = static_cast<double>(transform.shift);
  const auto draw = [&](const char* name, double choices) {
    const auto choose = [&](Scalar step, Scalar first) {
      const RandomKey key = foldIn(randomKey(transform.seed, name), step);
      return randomBits(key, first + indexAlong(-4)).to(DType::i64) % choices;
    };
    return mapAs({DType::i64, {x.size(0), 1, 1, 1}}, choose, step,
                 firstSample ? firstSample : full(step.type(), 0));
  };
  const auto source = [&](Scalar down, Scalar right, Scalar mirrored) {
    const Scalar row = indexAlong(-2) + down - reach;
    const Scalar column = select(mirrored, (width - 1) - indexAlong(-1), indexAlong(-1)) + right - reach;
    const Scalar inside = (row >= 0) & (row < height) & (column >= 0) & (column < width);
    return select(inside, row * width + column, -1);
  };
  const Tensor places =
      mapAs({DType::i64, x.shape().with(1, 1)}, source, draw("data:down", (2 * reach) + 1),
            draw("data:right", (2 * reach) + 1), draw("data:mirror", transform.flip ? 2 : 1));
  const Dims planes{x.size(0), x.size(1), x.size(2) * x.size(3)};
  return reshape(takeAlong(reshape(x, planes), reshape(places, planes.with(1, 1)), 2), x.shape());
}

Tensor scale(const Tensor& x, const Scaling& scaling) {
  const Dims shape = Dims::filled(4, 1).with(x.size(1) > 1 ? 1 : 3, std::ssize(scaling.mean));
  const auto constant = [&](const std::vector<float>& values) {
    const auto fill = [values](std::byte* out) { std::ranges::copy(std::as_bytes(std::span(values)), out); };
    return std::make_shared<Variable>("a normalisation", TensorType{DType::f32, shape}, fill)->tensor();
  };
  const Tensor mean = constant(scaling.mean);
  return map([](Scalar x, Scalar mean, Scalar deviation) { return (x - mean) / deviation; }, x, mean,
             constant(scaling.deviation));
}

}  // namespace

std::string planKey(const BatchType& batch) {
  std::string key = fmt::format("{}{}", batch.size, batch.share ? " shared " : "");
  for (const Column& column : batch.columns) {
    key += static_cast<char>('a' + static_cast<int>(column.encoding));
    const Transform& transform = column.transform;
    if (transform == Transform{}) continue;
    key += fmt::format("({} {} {} {})", transform.shift, transform.flip, transform.seed,
                       transform.scaling.mean.size());
    for (const std::vector<float>* values : {&transform.scaling.mean, &transform.scaling.deviation})
      key.append(reinterpret_cast<const char*>(values->data()), values->size() * sizeof(float));
  }
  return key;
}

Tensors receiveInputs(Program& program, const Network& network, const BatchType& batch, bool training,
                      const Tensor& firstSample) {
  Tensors inputs;
  for (size_t i = 0; i < network.inputFields().size(); ++i) {
    const SiteScope scope(network.site(network.inputLayers()[i]));
    Tensor x = receive(program, batch, network.inputFields()[i]);
    const Transform& transform = batch.columns[i].transform;
    if (training && (transform.shift > 0 || transform.flip))
      x = augment(x, transform, network.step().tensor(), firstSample);
    inputs.push_back(transform.scaling.mean.empty() ? x : scale(x, transform.scaling));
  }
  return inputs;
}

Tensors receiveLabels(Program& program, const Network& network, const BatchType& batch) {
  Tensors labels;
  for (const Field& field : network.labelFields()) {
    const SiteScope scope(network.site(network.heads()[labels.size()].layer));
    labels.push_back(receive(program, batch, field));
  }
  return labels;
}

}  // namespace trestle
