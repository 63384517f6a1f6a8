#include "layers/translation.h"

#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"

namespace trestle {

Tensors TranslationSource::forward(Pass& /*pass*/, const Tensors& inputs) const {
  const Tensor& x = inputs[0];
  if (x.size(1) * x.size(2) != 1) throw InputError("needs ids as 1:1:L, not {}", sampleText(x));
  const auto end = [&](Scalar id) {
    return select(equal(id, static_cast<double>(*padId)), 0, indexAlong(-1) + 1);
  };
  return {x, max(mapAs({DType::f32, x.shape()}, end, x), {3})};
}

namespace {

const bool registered =
    layerTypes().add<TranslationSource>(
        "translation_source",
        "The input of an encoder: 1:1:L ids. Output 1 is their number without the padding at the end.") &&
    layerTypes().add<TranslationTarget>(
        "translation_target",
        "The input of a decoder: 1:1:L ids, from start_id on. Its other keys steer the search.");

}  // namespace
}  // namespace trestle
