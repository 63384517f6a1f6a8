#include "layers/initializer.h"

#include "graph/ops/elementwise.h"
#include "graph/random.h"

namespace trestle {
namespace {

/// The normal's variance is 1/in, 2/(in + out) or 2/in, with nntrainer's fans.
double variance(const std::string& initializer, const Dims& shape) {
  if (initializer == "normal") return 1;
  const bool isMatrix = shape[0] * shape[1] == 1;
  const int64_t rows = shape[2] == 1 ? shape[3] : shape[2];
  const auto in = static_cast<double>(isMatrix ? rows : shape.with(0, 1).count());
  const auto out = static_cast<double>(isMatrix ? shape[3] : shape.with(1, 1).count());
  if (initializer.starts_with("lecun")) return 1 / in;
  return initializer.starts_with("he") ? 2 / in : 2 / (in + out);
}

}  // namespace

Kind<std::string> initializerKind() {
  return kinds::oneOf({"zeros", "ones", "none", "normal", "lecun_normal", "lecun_uniform", "xavier_normal",
                       "xavier_uniform", "he_normal", "he_uniform"});
}

Tensor initialValues(const std::string& initializer, const Dims& shape, uint64_t seed,
                     const std::string& name) {
  const TensorType type{DType::f32, shape};
  const bool normal = initializer.ends_with("normal");
  if (!normal && !initializer.ends_with("_uniform")) return full(type, initializer == "ones" ? 1 : 0);
  // A uniform with that variance reaches sqrt(3) deviations, but nntrainer's lecun_uniform stops at one.
  const double scale =
      std::sqrt(variance(initializer, shape) * (normal || initializer == "lecun_uniform" ? 1 : 3));
  return mapAs(type, [&] {
    const RandomKey key = randomKey(seed, name);
    const Scalar counter = position(denseStrides(shape));
    return scale * (normal ? randomNormal(key, counter) : 2 * randomUniform(key, counter) - 1);
  });
}

}  // namespace trestle
