#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "model/optimizer.h"

namespace trestle {
namespace {

class Muon final : public Optimizer {
 public:
  Muon() : Optimizer("0.02") {}

 private:
  Property<double> momentum_{this, "momentum", "0.95", "The share of the last direction that is kept.",
                             kinds::number(0, 1, kinds::Ends::low)};
  Property<bool> nesterov_{this, "nesterov", "true",
                           "Steps along the direction as it would be after the same gradient again.",
                           kinds::boolean()};
  Property<int64_t> rounds_{this, "ns_steps", "5", "Rounds of the Newton-Schulz iteration.",
                            kinds::integer(1, 100)};
  Property<double> weightDecay_{this, "weight_decay", "0", "Each step shrinks the weight by rate times this.",
                                kinds::number(0)};

  std::vector<std::string> slots() const override { return {"velocity"}; }
  bool decays() const override { return true; }

  /// Brings every singular value, of at most 1, near 1. The coefficients are Keller Jordan's, which trade
  /// accuracy for speed.
  Tensor orthogonalize(Tensor x) const {
    const bool tall = x.size(0) > x.size(1);
    // With its constant term on the diagonal, no pass over x is left outside the products.
    const auto polynomial = [](Scalar first, Scalar second) {
      const Scalar rest = (-4.775 * first) + (2.0315 * second);
      return select(equal(indexAlong(-1), indexAlong(-2)), rest + 3.4445, rest);
    };
    for (int64_t round = 0; round < *rounds_; ++round) {
      const Tensor gram = tall ? matmul(transpose(x), x) : matmul(x, transpose(x));
      const Tensor factor = map(polynomial, gram, matmul(gram, transpose(gram)));
      x = tall ? matmul(x, factor) : matmul(factor, x);
    }
    return x;
  }

  Tensors update(const Step& step) const override {
    const Dims& shape = step.weight.shape();
    if (squeeze(shape).size() < 2) {
      throw error(
          fmt::format("is for matrices, and not for a weight of {}; give it a group of its own, as "
                      "[optimizer/matrices], beside adamw",
                      toColonString(shape)));
    }
    const auto blend = [&](Scalar old, Scalar g) { return (*momentum_ * old) + ((1 - *momentum_) * g); };
    const Tensor velocity = map(blend, step.slots[0], step.gradient);
    // From the old velocity, so that the new one is stored only where it is kept.
    const auto ahead = [&](Scalar old, Scalar g) {
      return *nesterov_ ? blend(blend(old, g), g) : blend(old, g);
    };
    const Tensor direction = map(ahead, step.slots[0], step.gradient);
    const auto scaled = [](Scalar x, Scalar squares) { return x * (1 / maximum(sqrt(squares), 1e-7)); };
    const Tensor unit = castForProduct(map(scaled, direction, sumAll(direction * direction)));
    // A filter has its outputs first, and any other weight has them last.
    const bool isFilter = shape.size() > 2 && shape[0] > 1;
    const int64_t outputs = isFilter ? shape[0] : shape[-1];
    const int64_t inputs = shape.count() / outputs;
    const Tensor change = reshape(
        orthogonalize(reshape(unit, isFilter ? Dims{outputs, inputs} : Dims{inputs, outputs})), shape);
    const double gain = std::sqrt(std::max(1.0, static_cast<double>(outputs) / static_cast<double>(inputs)));
    const auto descend = [&](Scalar w, Scalar change, Scalar rate) {
      return w - rate * ((gain * change) + (*weightDecay_ * w));
    };
    return {map(descend, step.weight, change, step.rate), velocity};
  }
};

const bool registered =
    optimizerTypes().add<Muon>("muon",
                               "For matrices: momentum, made orthogonal, and scaled by the root of outputs "
                               "over inputs if that is above 1. The layers' own decay keys do not apply.");

}  // namespace
}  // namespace trestle
