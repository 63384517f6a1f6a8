#include "graph/ops/shape.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Flatten final : public Layer {
  Property<int64_t> start_{this, "start_dimension", "1", "The first axis to merge.", kinds::integer(1, 3)};
  Property<int64_t> end_{this, "end_dimension", "3", "The last, which takes all the values.",
                         kinds::integer(1, 3)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    if (*start_ > *end_) throw start_.error("it is past end_dimension");
    Dims shape = inputs[0].shape();
    for (int64_t axis = *start_; axis < *end_; ++axis) shape[*end_] *= std::exchange(shape[axis], 1);
    return {reshape(inputs[0], shape)};
  }
};

const bool registered =
    layerTypes().add<Flatten>("flatten", "Merges a range of axes; by default C:H:W becomes 1:1:CHW.");

}  // namespace
}  // namespace trestle
