#include "graph/ops/conv.h"
#include "layers/padding.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class Conv2d final : public WeightedLayer {
 public:
  using Function = Tensor (*)(const Tensor& x, const Tensor& filter, const Window& window);
  explicit Conv2d(Function function) : function_(function) {}

 private:
  Function function_;
  Property<int64_t> filters_{this, "filters", required, "Channels of the output.", kinds::integer(1)};
  Property<Dims> kernelSize_{this, "kernel_size", required, "Size of each filter.", kinds::pair(1)};
  Property<Dims> stride_{this, "stride", "1,1", "Step between windows.", kinds::pair(1)};
  Property<Dims> dilation_{this, "dilation", "1,1", "Step between a window's taps.", kinds::pair(1)};
  Property<Padding> padding_{this, "padding", "valid",
                             "Zeros around the input; same puts an odd one at the end.", Padding::kind()};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Window window = padding_->around(x.shape(), {*kernelSize_, *stride_, *dilation_});
    const Tensor filter = weight(pass, "filter", {*filters_, x.size(1), window.size[0], window.size[1]});
    return {addBias(pass, function_(x, filter, window), {1, *filters_, 1, 1})};
  }
};

const bool registered =
    layerTypes().add<Conv2d>("conv2d", "Cross-correlation over H and W, plus a bias for each filter.",
                             conv2d) &&
    layerTypes().add<Conv2d>(
        "conv2dtranspose",
        "The transpose of `conv2d`: H becomes (H - 1) * stride + the filter's reach - the padding.",
        conv2dTranspose);

}  // namespace
}  // namespace trestle
