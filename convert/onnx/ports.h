// Between a graph's inputs and outputs, which have any rank, and the B:C:H:W of layers.
#pragma once

#include "convert/onnx/document.h"
#include "graph/tensor.h"

namespace trestle::onnx {

/// The port's axis that has the name of the first input's first axis; or else 0.
int batchAxis(const Graph& graph, const Port& port);
/// Whether an input is one number, or has a fixed size where the batch should be that cannot be the batch's.
/// Each sample then holds all of it.
bool lacksBatch(const Graph& graph, const Port& port);
/// Its sizes without the batch, -1 where they are open. A port with no stated shape is taken for an image.
Dims sampleSizes(const Graph& graph, const Port& port);
/// As C:H:W: with ones in front, or with the first axes as one.
Dims asSample(const Dims& sizes);

/// x, which is B:C:H:W, in the port's shape. Throws unless it fits.
Tensor toPort(const Graph& graph, const Port& port, const Tensor& x);
Tensor fromPort(const Graph& graph, const Port& port, const Tensor& y, int64_t batch);

}  // namespace trestle::onnx
