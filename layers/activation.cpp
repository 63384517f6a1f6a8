#include "layers/activation.h"

#include <numbers>

#include "graph/ops/elementwise.h"
#include "graph/ops/softmax.h"
#include "layers/layer.h"

namespace trestle {
namespace {

// Both branches of a select are computed and differentiated, so each is kept from overflowing on the other's
// side.
Scalar elu(Scalar x, double alpha) { return select(x > 0, x, alpha * expm1(select(x > 0, 0, x))); }
Scalar softplus(Scalar x) { return maximum(x, 0) + log1p(exp(-abs(x))); }

using Function = Scalar (*)(Scalar);

const std::map<std::string, Function>& functions() {
  static const std::map<std::string, Function> table{
      {"none", [](Scalar x) { return x; }},
      {"relu", relu},
      {"squared_relu", [](Scalar x) { return relu(x) * relu(x); }},
      {"tanh", tanh},
      {"sigmoid", sigmoid},
      {"leaky_relu", [](Scalar x) { return select(x > 0, x, 0.01 * x); }},
      {"swish", [](Scalar x) { return x * sigmoid(x); }},
      {"gelu", [](Scalar x) { return 0.5 * x * (1 + erf(x * (1 / std::numbers::sqrt2))); }},
      {"tanh_gelu",
       [](Scalar x) {
         // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
         const double twice = 2 * std::sqrt(2 / std::numbers::pi);
         return x * sigmoid(x * (twice + twice * 0.044715 * (x * x)));
       }},
      {"sigmoid_gelu", [](Scalar x) { return x * sigmoid(1.702 * x); }},
      {"softplus", softplus},
      {"elu", [](Scalar x) { return elu(x, 1); }},
      {"selu", [](Scalar x) { return 1.05070098 * elu(x, 1.67326324); }},
      {"mish", [](Scalar x) { return x * tanh(softplus(x)); }},
  };
  return table;
}

/// The model applies every layer's `activation` key, so this one only insists on having it.
class Activation final : public Layer {
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    if (!activation.has()) activation.throwMissing();
    return inputs;
  }
};

const bool registered = layerTypes().add<Activation>(
    "activation", "Applies the function that its `activation` key names. `softmax` runs over W.");

}  // namespace

std::vector<std::string> activationNames() {
  std::vector<std::string> names{"softmax"};
  for (const auto& entry : functions()) names.push_back(entry.first);
  std::ranges::sort(names);
  return names;
}

Tensor activate(const std::string& name, const Tensor& x) {
  // Probabilities keep full precision even where activations are narrow.
  if (name == "softmax") return softmax(cast(x, computeType(x.dtype())));
  const auto found = functions().find(name);
  if (found == functions().end())
    throw InputError("there is no activation '{}'; {}", name, suggest(name, activationNames()));
  return map(found->second, x);
}

}  // namespace trestle
