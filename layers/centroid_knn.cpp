#include <cfloat>

#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "layers/loss.h"

namespace trestle {
namespace {

/// Everything here is laid out as batch : 1 : classes : features.
class CentroidKnn final : public Loss {
  Property<int64_t> classes_{this, "num_class", required, "How many classes there are.",
                             kinds::integer(1, INT32_MAX)};

  struct Centroids {
    Tensor samples;
    Tensor means;
    Tensor counts;
  };

  Centroids centroids(Pass& pass, const Tensor& x) const {
    const int64_t features = x.shape().slice(1, 4).count();
    return {reshape(cast(x, promote(x.dtype(), DType::f32)), {x.size(0), 1, 1, features}),
            pass.weight({"means", {1, 1, *classes_, features}, "zeros", false}),
            pass.weight({"counts", {1, 1, *classes_, 1}, "zeros", false})};
  }

  Tensors forward(Pass& pass, const Tensors& inputs) const override {
    const auto [x, means, counts] = centroids(pass, inputs[0]);
    const Tensor squares =
        sum(map([](Scalar x, Scalar mean) { return (x - mean) * (x - mean); }, x, means), {3});
    const auto score = [](Scalar squares, Scalar count) {
      return select(count > 0, -sqrt(squares), -FLT_MAX);
    };
    return {reshape(map(score, squares, counts), {x.size(0), 1, 1, *classes_})};
  }

  void learn(Pass& pass, const Tensor& input, const Tensor& label) const override {
    const Centroids known = centroids(pass, input);
    const Tensor shares = reshape(label, {label.size(0), 1, *classes_, 1});
    Tensor counts;
    pass.update(known.counts,
                [&](const Tensor& before) { return counts = before + overWholeBatch(sum(shares, {0})); });
    pass.update(known.means, [&](const Tensor& means) {
      const Tensor pull = sum(map([](Scalar share, Scalar x, Scalar mean) { return share * (x - mean); },
                                  shares, known.samples, means),
                              {0});
      return map(
          [](Scalar mean, Scalar pull, Scalar count) { return select(count > 0, mean + pull / count, mean); },
          means, overWholeBatch(pull), counts);
    });
  }

  Tensor loss(const Tensor& /*x*/, const Tensor& /*label*/) const override {
    return full({DType::f32, {}}, 0);
  }
  bool takesClasses() const override { return true; }
};

const bool registered = layerTypes().add<CentroidKnn>(
    "centroid_knn",
    "A last layer that takes a label and keeps each class's mean input, with no gradient and a loss of 0. "
    "Outputs "
    "minus the distance to each mean, and the lowest float for a class that it has not seen.");

}  // namespace
}  // namespace trestle
