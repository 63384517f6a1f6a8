// What exporters write as many small ops, put together again so that the kernels for the whole can run.
#pragma once

#include "convert/onnx/importer.h"

namespace trestle::onnx {

/// The call's result, if it is the last step of a layer norm, an RMS norm, a log-softmax or attention; or no
/// tensor. The earlier steps are then dead, unless something else reads them.
Tensor recognise(const Call& call);

/// If x joins branches of element-wise work on one tensor, as GELU and swish do, the same as a single map,
/// which a product before it can take as its epilogue. Otherwise x.
Tensor mergeBranches(const Tensor& x);

}  // namespace trestle::onnx
