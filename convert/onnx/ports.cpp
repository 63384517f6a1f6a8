#include "convert/onnx/ports.h"

#include "convert/onnx/ops/ops.h"

namespace trestle::onnx {

int batchAxis(const Graph& graph, const Port& port) {
  if (!port.shape || graph.inputs.empty() || !graph.inputs[0].shape || graph.inputs[0].shape->empty())
    return 0;
  const std::string& name = graph.inputs[0].shape->front().name;
  const auto found = std::ranges::find(*port.shape, name, &Port::Axis::name);
  return name.empty() || found == port.shape->end() ? 0 : static_cast<int>(found - port.shape->begin());
}

bool lacksBatch(const Graph& graph, const Port& port) {
  if (!port.shape || port.shape->empty()) return port.shape.has_value();
  const Port& first = graph.inputs[0];
  const int64_t size = (*port.shape)[batchAxis(graph, port)].size;
  return size > 1 && first.shape && (first.shape->empty() || first.shape->front().size != size);
}

Dims sampleSizes(const Graph& graph, const Port& port) {
  if (!port.shape) return {-1, -1, -1};
  Dims sizes;
  for (int axis = 0; axis < std::ssize(*port.shape); ++axis) {
    if (axis != batchAxis(graph, port) || lacksBatch(graph, port))
      sizes.push_back(std::max<int64_t>((*port.shape)[axis].size, -1));
  }
  return sizes;
}

Dims asSample(const Dims& sizes) {
  const int rank = sizes.size();
  if (rank <= 3) return Dims::filled(3 - rank, 1) + sizes;
  return {sizes.slice(0, rank - 2).count(), sizes[-2], sizes[-1]};
}

Tensor toPort(const Graph& graph, const Port& port, const Tensor& x) {
  const Dims stated = sampleSizes(graph, port);
  const Dims given = x.shape().slice(1, 4);
  Dims sizes;
  if (stated.size() > 3) {
    sizes = stated.slice(0, stated.size() - 2);
    int64_t left = given[0];
    for (const int64_t size : sizes) left /= std::max<int64_t>(size, 1);
    for (int64_t& size : sizes) size = size < 0 ? std::exchange(left, 1) : size;
    sizes = sizes + given.slice(1, 3);
  } else {
    // The first axes of size 1 go, so both 1:H:W and C:1:W can be a matrix.
    for (int spare = 3 - stated.size(); const int64_t size : given) {
      if (size != 1 || spare-- <= 0) sizes.push_back(size);
    }
  }
  const auto fits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
  if (!std::ranges::equal(stated, sizes, fits) || sizes.count() != given.count())
    throw InputError("the input {} cannot take samples of {}", toString(port), toColonString(given));
  if (lacksBatch(graph, port)) return reshape(slice(x, 0, 0, 1), sizes);
  return moveAxis(reshape(x, Dims{x.size(0)} + sizes), 0, batchAxis(graph, port));
}

Tensor fromPort(const Graph& graph, const Port& port, const Tensor& y, int64_t batch) {
  int axis = batchAxis(graph, port);
  // A recurrent op's last state has its directions first.
  if (axis == 0 && y.rank() == 3 && y.size(0) != batch && y.size(1) == batch) axis = 1;
  if (axis < y.rank() && y.size(axis) == batch) {
    const Tensor first = moveAxis(y, axis, 0);
    return reshape(first, Dims{batch} + asSample(first.shape().slice(1, y.rank())));
  }
  if (batch == 1) return reshape(y, Dims{1} + asSample(y.shape()));
  throw InputError(
      "the output '{}' is {}, with no axis for the batch of {}; set batch_size = 1, or choose other outputs",
      port.name, toString(y.shape()), batch);
}

}  // namespace trestle::onnx
