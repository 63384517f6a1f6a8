#include "model/batch.h"

#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

Tensor receive(Program& program, const BatchType& batch, const Field& field) {
  const Column& column = batch.columns.at(program.inputs.size());
  const auto batched = [&](const Dims& sample) { return Dims{batch.size, sample[0], sample[1], sample[2]}; };
  const Tensor& raw = program.inputs.emplace_back(placeholder({column.dtype, batched(column.shape)}));
  const TensorType type{DType::f32, batched(field.shape)};
  switch (column.encoding) {
    case Column::Encoding::pixels: return mapAs(type, [](Scalar x) { return x.to(DType::f32) / 255; }, raw);
    case Column::Encoding::classIds:
      return mapAs(type, [](Scalar id) { return equal(id, indexAlong(-1)); }, raw);
    case Column::Encoding::plain: break;
  }
  return raw;
}

}  // namespace

std::string planKey(const BatchType& batch) {
  std::string key = std::to_string(batch.size);
  for (const Column& column : batch.columns)
    key += static_cast<char>('a' + static_cast<int>(column.encoding));
  return key;
}

Tensors receiveInputs(Program& program, const Network& network, const BatchType& batch, bool /*training*/) {
  Tensors inputs;
  for (size_t i = 0; i < network.inputFields().size(); ++i) {
    const SiteScope scope(network.site(network.inputLayers()[i]));
    inputs.push_back(receive(program, batch, network.inputFields()[i]));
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
