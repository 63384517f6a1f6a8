// The layers that are a single formula.
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "layers/layer.h"

namespace trestle {
namespace {

class Hinted : public Layer {
  Property<bool> inPlace_{this, "inplace", unset, "Has no effect: the planner places everything.",
                          kinds::boolean()};
  Property<std::string> direction_{this, "inplace_direction", unset, "Likewise.",
                                   kinds::oneOf({"left", "right", "none"})};
};

class Unary final : public Hinted {
 public:
  using Function = Scalar (*)(Scalar);
  explicit Unary(Function function) : function_(function) {}

 private:
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {map(function_, inputs[0])};
  }
  Function function_;
};

class Binary final : public Hinted {
 public:
  using Function = Tensor (*)(const Tensor&, const Tensor&);
  explicit Binary(Function function) : function_(function) {}

 private:
  Arity inputCount() const override { return {2, 2}; }
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {function_(inputs[0], inputs[1])};
  }
  Function function_;
};

class Power final : public Hinted {
  Property<double> exponent_{this, "exponent", "1", "The power.", kinds::number()};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {map([&](Scalar x) { return pow(x, *exponent_); }, inputs[0])};
  }
};

class Cast final : public Layer {
  Property<std::string> dtype_{this, "tensor_dtype", "fp32", "The type of the output.",
                               kinds::oneOf({"fp32", "fp16", "bf16"})};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    if (*dtype_ == "fp32") return {cast(inputs[0], DType::f32)};
    return {cast(inputs[0], *dtype_ == "fp16" ? DType::f16 : DType::bf16)};
  }
};

class Reduction final : public Layer {
 public:
  using Function = Tensor (*)(const Tensor&, const Dims&);
  explicit Reduction(Function function) : function_(function) {}

 private:
  Property<int64_t> axis_{this, "axis", required, "It stays, with size 1.", kinds::integer(1, 3)};

  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override {
    return {cast(function_(inputs[0], {*axis_}), inputs[0].dtype())};
  }
  Function function_;
};

bool addUnary(const std::string& type, const std::string& help, Unary::Function function) {
  return layerTypes().add<Unary>(type, help, function);
}
bool addBinary(const std::string& type, const std::string& help, Binary::Function function) {
  return layerTypes().add<Binary>(type, help, function);
}

template <class Operator>
Tensor combined(const Tensor& a, const Tensor& b) {
  return Operator()(a, b);
}

Tensor swiglu(const Tensor& gate, const Tensor& x) {
  return map([](Scalar gate, Scalar x) { return gate * sigmoid(gate) * x; }, gate, x);
}

const bool registered =
    addUnary("sqrt", "The square root.", sqrt) && addUnary("sin", "The sine.", sin) &&
    addUnary("cos", "The cosine.", cos) && addUnary("tan", "The tangent.", tan) &&
    addUnary("negative", "Minus its input.", operator-) &&
    addBinary("add", "The sum of two inputs. Axes of size 1 are stretched.", combined<std::plus<>>) &&
    addBinary("subtract", "The first input minus the second. Axes of size 1 are stretched.",
              combined<std::minus<>>) &&
    addBinary("multiply", "The product of two inputs, value by value. Axes of size 1 are stretched.",
              combined<std::multiplies<>>) &&
    addBinary("divide", "The first input over the second. Axes of size 1 are stretched.",
              combined<std::divides<>>) &&
    addBinary("matmul", "C:H:K times C:K:N gives C:H:N.", matmul) &&
    addBinary("swiglu", "The swish of the first input, times the second.", swiglu) &&
    layerTypes().add<Power>("pow", "Raises each value to a power.") &&
    layerTypes().add<Cast>("cast", "Rounds to another float type.") &&
    layerTypes().add<Reduction>("reduce_sum", "The sum along one axis.", sum) &&
    layerTypes().add<Reduction>("reduce_mean", "The mean along one axis.", mean);

}  // namespace
}  // namespace trestle
