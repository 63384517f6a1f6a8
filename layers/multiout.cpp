#include "layers/layer.h"

namespace trestle {
namespace {

class Multiout final : public Layer {
  bool repeatsOutput() const override { return true; }
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override { return inputs; }
};

const bool registered =
    layerTypes().add<Multiout>(
        "multiout",
        "Passes its input on as every output. It is never needed: any output can feed many layers.") &&
    layerTypes().add<Multiout>("output", "Another name for `multiout`.");

}  // namespace
}  // namespace trestle
