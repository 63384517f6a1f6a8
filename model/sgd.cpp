#include "graph/ops/elementwise.h"
#include "model/optimizer.h"

namespace trestle {
namespace {

class Sgd final : public Optimizer {
 public:
  Sgd() : Optimizer("0.0001") {}

 private:
  Property<double> momentum_{this, "momentum", "0", "The share of the last direction that is kept.",
                             kinds::number(0, 1, kinds::Ends::low)};

  std::vector<std::string> slots() const override {
    return *momentum_ > 0 ? std::vector<std::string>{"velocity"} : std::vector<std::string>{};
  }

  Tensors update(const Step& step) const override {
    const auto descend = [](Scalar w, Scalar direction, Scalar rate) { return w - rate * direction; };
    if (step.slots.empty()) return {map(descend, step.weight, step.gradient, step.rate)};
    const Tensor velocity =
        map([&](Scalar v, Scalar g) { return *momentum_ * v + g; }, step.slots[0], step.gradient);
    return {map(descend, step.weight, velocity, step.rate), velocity};
  }
};

const bool registered = optimizerTypes().add<Sgd>("sgd", "v = momentum * v + g, then w -= rate * v.");

}  // namespace
}  // namespace trestle
