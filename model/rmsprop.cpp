#include "graph/ops/elementwise.h"
#include "model/optimizer.h"

namespace trestle {
namespace {

/// Divides each gradient by the root of a running total of its squares.
class Scaled : public Optimizer {
 public:
  explicit Scaled(const char* defaultRate) : Optimizer(defaultRate) {}

 private:
  Property<double> epsilon_{this, "epsilon", "1e-7", "Added to the root.",
                            kinds::number(0, kinds::unbounded, kinds::Ends::high)};

  virtual Scalar accumulate(Scalar total, Scalar square) const = 0;
  std::vector<std::string> slots() const override { return {"squares"}; }

  Tensors update(const Step& step) const override {
    const Tensor total =
        map([&](Scalar total, Scalar g) { return accumulate(total, g * g); }, step.slots[0], step.gradient);
    const auto descend = [&](Scalar w, Scalar g, Scalar total, Scalar rate) {
      return w - rate * g / (sqrt(total) + *epsilon_);
    };
    return {map(descend, step.weight, step.gradient, total, step.rate), total};
  }
};

class RmsProp final : public Scaled {
 public:
  RmsProp() : Scaled("0.001") {}

 private:
  Property<double> rho_{this, "rho", "0.9", "Decay of the mean square.",
                        kinds::number(0, 1, kinds::Ends::low)};

  Scalar accumulate(Scalar total, Scalar square) const override {
    return *rho_ * total + (1 - *rho_) * square;
  }
};

class Adagrad final : public Scaled {
 public:
  Adagrad() : Scaled("0.01") {}

 private:
  Scalar accumulate(Scalar total, Scalar square) const override { return total + square; }
};

const bool registered =
    optimizerTypes().add<RmsProp>("rmsprop",
                                  "Divides the gradient by the root of a moving mean of its squares.") &&
    optimizerTypes().add<Adagrad>("adagrad",
                                  "Divides the gradient by the root of the sum of all its squares so far.");

}  // namespace
}  // namespace trestle
