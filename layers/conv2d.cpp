#include "graph/ops/conv.h"
#include "layers/convolution.h"
#include "layers/padding.h"

namespace trestle {
namespace {

class Conv2d final : public Convolution {
 public:
  explicit Conv2d(Function function) : function_(function) {}

 private:
  Function function_;
  Property<Dims> kernelSize_{this, "kernel_size", required, "Size of each filter.", kinds::pair(1)};
  Property<Dims> stride_{this, "stride", "1,1", "Step between windows.", kinds::pair(1)};
  Property<Dims> dilation_{this, "dilation", "1,1", "Step between a window's taps.", kinds::pair(1)};
  Property<Padding> padding_{this, "padding", "valid",
                             "Zeros around the input; same puts an odd one at the end.", Padding::kind()};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    const Window window = padding_->around(x.shape(), {*kernelSize_, *stride_, *dilation_});
    return {convolve(pass, function_, x, window)};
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
