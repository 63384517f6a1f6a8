#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "layers/weighted_layer.h"

namespace trestle {
namespace {

class Embedding final : public WeightedLayer {
  /// Ids travel as f32, which holds every whole number up to here.
  static constexpr int64_t mostIds = int64_t{1} << 24;

  Property<int64_t> count_{this, "in_dim", required, "How many ids there are. One out of range is an error.",
                           kinds::integer(1, mostIds)};
  Property<int64_t> width_{this, "out_dim", required, "Width of each vector.", kinds::integer(1)};
  Property<double> scale_{this, "scale", "1", "Multiplies the vectors.", kinds::number()};

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const Tensor& x = inputs[0];
    if (x.size(1) * x.size(2) != 1) throw InputError("needs ids as 1:1:L, not {}", sampleText(x));
    const Tensor table = weight(pass, "embedding", {1, 1, *count_, *width_});
    const Tensor vectors = reshape(gather(table, reshape(pass.ids(x, *count_), {x.count()}), 2),
                                   {x.size(0), 1, x.size(3), *width_});
    return {*scale_ == 1 ? vectors : vectors * *scale_};
  }
};

const bool registered = layerTypes().add<Embedding>(
    "embedding", "Looks up a trained vector for each id: 1:1:L gives 1:L:out_dim.");

}  // namespace
}  // namespace trestle
