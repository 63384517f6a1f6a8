#include "graph/ops/conv.h"
#include "layers/convolution.h"
#include "layers/padding.h"

namespace trestle {
namespace {

class Conv1d final : public Convolution {
  struct Sides {
    Padding padding;
    bool causal = false;
  };

  static Kind<Sides> sidesKind() {
    return {"valid, same, causal, or whole numbers as all or left,right",
            [](const Setting& setting) -> std::optional<Sides> {
              const std::string word = toLower(setting.value);
              if (word == "valid" || word == "same" || word == "causal")
                return Sides{{.same = word != "valid"}, word == "causal"};
              const auto n = kinds::listOf(kinds::integer(0, INT32_MAX)).parse(setting);
              if (!n || n->size() > 2) return std::nullopt;
              return Sides{{false, {0, n->front()}, {0, n->back()}}};
            }};
  }

  Property<int64_t> kernelSize_{this, "kernel_size", required, "Size of each filter.",
                                kinds::integer(1, INT32_MAX)};
  Property<int64_t> stride_{this, "stride", "1", "Step between windows.", kinds::integer(1, INT32_MAX)};
  Property<int64_t> dilation_{this, "dilation", "1", "Step between a window's taps.",
                              kinds::integer(1, INT32_MAX)};
  Property<Sides> padding_{this, "padding", "valid", "causal is as much as same, all on the left.",
                           sidesKind()};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(2) != 1) throw InputError("needs a C:1:W input, not {}", sampleText(x));
    Window window = padding_->padding.around(x.shape(), {{1, *kernelSize_}, {1, *stride_}, {1, *dilation_}});
    if (padding_->causal) window.padBefore[1] += std::exchange(window.padAfter[1], 0);
    return {convolve(pass, conv2d, x, window)};
  }
};

const bool registered = layerTypes().add<Conv1d>(
    "conv1d", "Cross-correlation along W of a C:1:W input, plus a bias for each filter.");

}  // namespace
}  // namespace trestle
