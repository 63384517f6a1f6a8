#pragma once

#include "graph/ops/window.h"
#include "layers/weighted_layer.h"

namespace trestle {

/// Filters that slide over the input, and a bias for each.
class Convolution : public WeightedLayer {
 public:
  using Function = Tensor (*)(const Tensor& x, const Tensor& filter, const Window& window, int64_t groups);

 protected:
  Tensor convolve(Pass& pass, Function function, const Tensor& x, const Window& window) const {
    if (x.size(1) % *groups_ != 0 || *filters_ % *groups_ != 0)
      throw groups_.error(
          fmt::format("it must divide the {} channels and the {} filters", x.size(1), *filters_));
    const Tensor filter =
        weight(pass, "filter", {*filters_, x.size(1) / *groups_, window.size[0], window.size[1]});
    return addBias(pass, function(x, filter, window, *groups_), {1, *filters_, 1, 1});
  }

 private:
  Property<int64_t> filters_{this, "filters", required, "Channels of the output.", kinds::integer(1)};
  Property<int64_t> groups_{this, "groups", "1",
                            "Splits the channels and the filters into this many separate runs. As many as "
                            "there are channels makes it depthwise.",
                            kinds::integer(1)};
};

}  // namespace trestle
