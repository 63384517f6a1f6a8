#include "graph/ops/elementwise.h"
#include "graph/ops/pool.h"
#include "graph/ops/reduce.h"
#include "layers/layer.h"
#include "layers/padding.h"

namespace trestle {
namespace {

class Pooling2d final : public Layer {
  Property<std::string> pooling_{this, "pooling", required, "The global kinds give C:1:1.",
                                 kinds::oneOf({"max", "average", "global_max", "global_average"})};
  Property<Dims> poolSize_{this, "pool_size", unset, "Size of the window; needed unless global.",
                           kinds::pair(1)};
  Property<Dims> stride_{this, "stride", "1,1", "Step between windows. It does not follow pool_size.",
                         kinds::pair(1)};
  Property<Padding> padding_{this, "padding", "valid",
                             "Never wins a maximum and is not counted in an average.", Padding::kind()};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (!pooling_->starts_with("global")) {
      const Window window = padding_->around(x.shape(), {*poolSize_, *stride_});
      return {*pooling_ == "max" ? maxPool(x, window) : averagePool(x, window)};
    }
    if (*stride_ != Dims{1, 1}) throw stride_.error("global pooling has no stride");
    if (padding_->same || padding_->before != Dims{0, 0} || padding_->after != Dims{0, 0})
      throw padding_.error("global pooling has no padding");
    return {cast(*pooling_ == "global_max" ? max(x, {2, 3}) : mean(x, {2, 3}), x.dtype())};
  }
};

const bool registered =
    layerTypes().add<Pooling2d>("pooling2d", "The maximum or average of each window over H and W.");

}  // namespace
}  // namespace trestle
