#include "convert/onnx/patterns.h"

#include "convert/onnx/ops/ops.h"
#include "graph/ops/norm.h"

namespace trestle::onnx {
namespace {

/// A tensor of the graph, to be taken apart. What does not match gives an empty one, so that steps chain.
class Value {
 public:
  Value() = default;
  Value(Importer& importer, std::string name) : importer_(&importer), name_(std::move(name)) {
    // Exporters leave casts that change nothing.
    while (is("Identity") || (is("Cast") && importer.value(producer()->inputs[0]).id() == tensor().id()))
      name_ = producer()->inputs[0];
  }

  explicit operator bool() const { return !name_.empty(); }
  bool operator==(const Value& other) const { return *this && name_ == other.name_; }
  bool is(std::string_view type) const { return producer() != nullptr && producer()->type == type; }
  Tensor tensor() const { return importer_->value(name_); }
  Call call() const { return {*importer_, *producer()}; }
  std::optional<double> number() const { return *this ? numberIn(*importer_, tensor()) : std::nullopt; }

  /// That operand, if an op of that type made this.
  Value from(std::string_view type, size_t input = 0) const {
    return is(type) && input < producer()->inputs.size() ? Value(*importer_, producer()->inputs[input])
                                                         : Value();
  }
  /// The other operand and the number, if an op of that type made this from a number on either side.
  std::pair<Value, double> withNumber(std::string_view type) const {
    for (const size_t side : {1, 0}) {
      const Value other = from(type, 1 - side);
      const std::optional<double> found = from(type, side).number();
      if (found && other.tensor().shape() == tensor().shape()) return {other, *found};
    }
    return {};
  }

  /// What this is a multiple of. Multiplies `scale` by the factor.
  Value unscaled(double& scale) const {
    Value x = *this;
    while (true) {
      const auto [factor, times] = x.withNumber("Mul");
      const auto [dividend, by] = x.withNumber("Div");
      if (!factor && dividend != x.from("Div")) return x;
      scale *= factor ? times : 1 / by;
      x = factor ? factor : dividend;
    }
  }

  /// What this is the mean of, over the last axis.
  Value averaged() const {
    const Value x = from("ReduceMean");
    return x && x.tensor().rank() > 0 && tensor().shape() == x.tensor().shape().with(-1, 1) ? x : Value();
  }

  /// The x and the epsilon of sqrt(mean(x * x) + epsilon).
  std::pair<Value, double> rootMeanSquare() const {
    const auto [variance, epsilon] = from("Sqrt").withNumber("Add");
    const Value squares = variance.averaged();
    if (squares.from("Pow", 1).number() == 2) return {squares.from("Pow"), epsilon};
    return {squares.from("Mul") == squares.from("Mul", 1) ? squares.from("Mul") : Value(), epsilon};
  }

  /// The same of x / sqrt(mean(x * x) + epsilon).
  std::pair<Value, double> normalized() const {
    if (const auto found = from("Div", 1).rootMeanSquare(); found.first == from("Div")) return found;
    for (const size_t side : {0, 1}) {
      const Value inverse = from("Mul", side);
      const Value root =
          inverse.from("Div").number() == 1 ? inverse.from("Div", 1) : inverse.from("Reciprocal");
      if (const auto found = root.rootMeanSquare(); found.first == from("Mul", 1 - side)) return found;
    }
    return {};
  }

 private:
  const Operation* producer() const { return *this ? importer_->producer(name_) : nullptr; }

  Importer* importer_ = nullptr;
  std::string name_;
};

bool isRowOf(const Value& weight, const Value& x) {
  return weight && x && x.tensor().rank() > 0 && isFloat(x.tensor().dtype()) &&
         weight.tensor().shape() == Dims{x.tensor().size(-1)};
}

Tensor asRmsNorm(const Value& scaled, const Value& gamma) {
  const auto [x, epsilon] = scaled.normalized();
  return isRowOf(gamma, x) ? rmsNorm(x.tensor(), gamma.tensor(), epsilon) : Tensor();
}

Tensor asLayerNorm(const Value& scaled, const Value& beta) {
  for (const size_t side : {0, 1}) {
    const auto [centred, epsilon] = scaled.from("Mul", side).normalized();
    const Value x = centred.from("Sub");
    const Value gamma = scaled.from("Mul", 1 - side);
    if (x == centred.from("Sub", 1).averaged() && isRowOf(gamma, x) && isRowOf(beta, x) &&
        gamma.tensor().type() == beta.tensor().type()) {
      return layerNorm(x.tensor(), gamma.tensor(), beta.tensor(), {-1}, epsilon);
    }
  }
  return {};
}

/// shifted - log(sum(exp(shifted))) along one axis, where `shifted` has had its maximum taken off.
Tensor asLogSoftmax(const Value& shifted, const Value& logTotal) {
  const Value total = logTotal.from("Log");
  if (total.from("ReduceSum").from("Exp") != shifted ||
      shifted.from("Sub", 1).from("ReduceMax") != shifted.from("Sub"))
    return {};
  const Tensor x = shifted.tensor();
  for (int axis = 0; axis < x.rank() && x.count() > 0 && isFloat(x.dtype()); ++axis) {
    if (x.size(axis) > 1 && total.tensor().shape() == x.shape().with(axis, 1))
      return moveAxis(logSoftmax(moveAxis(x, axis, -1)), -1, axis);
  }
  return {};
}

/// Scores that are scale * product + bias. There may be no bias.
struct Scores {
  Value product;
  double scale = 1;
  Tensor bias;
};

/// Goes back through factors, sums and masks to a product of the same shape.
Scores scoresOf(const Value& value, int depth = 0) {
  constexpr int deepest = 3;
  constexpr double hidden = -1e9;  // Adding a score to it changes nothing.
  double scale = 1;
  const Value sum = value.unscaled(scale);
  if (sum.is("MatMul")) return {sum, scale};
  const bool masks = sum.is("Where");
  for (size_t side = 0; side < 2 && depth < deepest && (masks || sum.is("Add")); ++side) {
    const Value inner = masks ? sum.from("Where", 1 + side) : sum.from("Add", side);
    const Value other = masks ? sum.from("Where", 2 - side) : sum.from("Add", 1 - side);
    if (inner.tensor().shape() != sum.tensor().shape() || (masks && other.number().value_or(0) > hidden))
      continue;
    Scores scores = scoresOf(inner, depth + 1);
    if (!scores.product) continue;
    Tensor bias = other.tensor();
    if (masks) {
      const Tensor kept = scores.bias ? scores.bias : full({bias.dtype(), {}}, 0);
      bias = where(sum.from("Where").tensor(), side == 0 ? kept : bias, side == 0 ? bias : kept);
    } else if (scores.bias) {
      bias = scores.bias + bias;
    }
    return {scores.product, scores.scale * scale, scale == 1 ? bias : bias * scale};
  }
  return {};
}

/// PyTorch transposes keys with their leading axes merged, which would force a copy.
Tensor keysOf(const Value& transposed) {
  const Tensor turned = transpose(transposed.tensor());
  const Value middle = transposed.from("Reshape");
  const Value keys = middle.from("Transpose").from("Reshape");
  const bool same = keys && keys.tensor().shape() == turned.shape() &&
                    middle.call().integers("perm") == List{0, 2, 1} &&
                    middle.tensor().shape().slice(1, 3) ==
                        transposed.tensor().shape().slice(turned.rank() - 2, turned.rank());
  return same ? keys.tensor() : turned;
}

Tensor asAttention(Importer& importer, Value weights, const Tensor& value) {
  // PyTorch gives zeros for a query that sees nothing, as `attention` does.
  if (weights.from("Where").from("IsNaN") == weights.from("Where", 2) &&
      weights.from("Where", 1).number() == 0)
    weights = weights.from("Where", 2);
  const Value scores = weights.from("Softmax");
  if (!scores) return {};
  const int rank = scores.tensor().rank();
  if (rank < 3 || rank > 4 || weights.call().axis(importer.opset < 13 ? 1 : -1) != rank - 1) return {};
  auto [product, scale, bias] = scoresOf(scores);
  if (!product) return {};
  const Tensor query = product.from("MatMul").unscaled(scale).tensor();
  const Value turned = product.from("MatMul", 1).unscaled(scale);
  const Dims batch = scores.tensor().shape().slice(0, rank - 2);
  const auto fits = [&](const Tensor& x) {
    return x.rank() == rank && x.shape().slice(0, rank - 2) == batch && x.count() > 0 && isFloat(x.dtype());
  };
  if (!fits(query) || !fits(turned.tensor()) || !fits(value) || !(scale > 0)) return {};
  const auto headed = [&](const Tensor& x) { return x && rank == 3 && x.rank() == 3 ? unsqueeze(x, 1) : x; };
  const Tensor y =
      maskedAttention(importer, headed(query), headed(keysOf(turned)), headed(value), scale, headed(bias));
  return rank == 3 ? squeeze(y, 1) : y;
}

bool isPlainMap(const Tensor& x) {
  return x.node().op == &mapOp && x.node().attrs.expr("body").positions.empty();
}

}  // namespace

Tensor recognise(const Call& call) {
  const Operation& operation = call.operation;
  const std::string& type = operation.type;
  if ((type != "MatMul" && type != "Add" && type != "Mul" && type != "Sub") || !call.has(0) || !call.has(1))
    return {};
  const Value a(call.importer, operation.inputs[0]);
  const Value b(call.importer, operation.inputs[1]);
  if (type == "MatMul") return asAttention(call.importer, a, call[1]);
  if (type == "Sub") return asLogSoftmax(a, b);
  const auto match = type == "Add" ? asLayerNorm : asRmsNorm;
  const Tensor y = match(a, b);
  return y ? y : match(b, a);
}

Tensor mergeBranches(const Tensor& x) {
  constexpr size_t mostSteps = 16;
  constexpr size_t mostInstructions = 64;
  if (!isPlainMap(x) || !isFloat(x.dtype())) return x;
  const auto isNumber = [](const Tensor& input) { return isPlainMap(input) && input.node().inputs.empty(); };
  // Going back from the latest open tensor, the branches meet where just one is left.
  std::map<std::pair<uint64_t, int>, Tensor> open{{x.id(), x}};
  Tensors steps;
  size_t instructions = 0;
  while (steps.empty() || open.size() > 1) {
    const Tensor step = std::move(open.extract(std::prev(open.end())).mapped());
    if (steps.size() == mostSteps || !isPlainMap(step) || step.shape() != x.shape()) return x;
    steps.insert(steps.begin(), step);
    instructions += step.node().attrs.expr("body").code.size();
    for (const Tensor& input : step.node().inputs) {
      if (!isNumber(input)) open.emplace(input.id(), input);
    }
  }
  if (steps.size() == 1 || open.empty() || instructions > mostInstructions) return x;
  const Tensor& root = open.begin()->second;
  const auto formula = [&](Scalar first) {
    std::map<std::pair<uint64_t, int>, Scalar> values{{root.id(), first}};
    const auto result = [](const Tensor& step, const Scalars& arguments) {
      const Expr& body = step.node().attrs.expr("body");
      return ExprBuilder::current().resultOf(body, arguments).to(step.dtype());
    };
    for (const Tensor& step : steps) {
      Scalars arguments;
      for (const Tensor& input : step.node().inputs)
        arguments.push_back(isNumber(input) ? result(input, {}) : values.at(input.id()));
      values[step.id()] = result(step, arguments);
    }
    return values.at(x.id());
  };
  return mapAs(x.type(), formula, root);
}

}  // namespace trestle::onnx
