#include "conformance/case.h"

#include <random>

#include "engine/plan.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/shape.h"
#include "tensor/evaluate.h"

namespace trestle::conformance {
namespace {

DType floatType(Variant variant) {
  switch (variant) {
    case Variant::bf16: return DType::bf16;
    case Variant::f16: return DType::f16;
    case Variant::f64: return DType::f64;
    default: return DType::f32;
  }
}

/// Relative to an output's largest value. Sums differ in order, and narrow floats in where they are rounded.
double tolerance(Variant variant) {
  switch (variant) {
    case Variant::bf16: return 3e-2;
    case Variant::f16: return 4e-3;
    case Variant::f64: return 1e-10;
    default: return 2e-5;
  }
}

Array draw(const Input& input, const TensorType& type, std::mt19937_64& random) {
  std::vector<double> values(type.shape.count());
  for (double& value : values) {
    const double offset =
        static_cast<double>(random() >> 11U) * 0x1p-53 * (input.high - input.low + input.step);
    value = input.low + (input.step == 0 ? offset : std::floor(offset / input.step) * input.step);
  }
  return Array(type.shape, values).to(type.dtype);
}

Dims reversed(Dims dims) {
  std::ranges::reverse(dims);
  return dims;
}

/// The shape of the memory behind a strided input, and the view of it.
Dims spreadShape(const Dims& shape) {
  return shape.empty() ? shape : reversed(shape).with(0, (2 * shape[-1]) + 1);
}

Tensor spreadView(const Tensor& memory) {
  if (memory.rank() == 0) return memory;
  return permute(slice(memory, 0, 1, memory.size(0), 2), reversed(allAxes(memory.rank())));
}

std::vector<Array> run(const Case& which, Variant variant, const std::string& engine, int threads = 0) {
  const Instance instance(which, variant, engine);
  Runtime runtime({.threads = threads, .guarded = true});
  Plan plan(runtime, instance.program);
  for (size_t i = 0; i < instance.values.size(); ++i) plan.feed(i, instance.values[i].bytes());
  std::mt19937_64 random(2);  // NOLINT(cert-msc*)
  // Twice, where that is cheap: a kernel must leave its own state ready for the next run.
  for (int round = engine == "reference" ? 1 : 0; round < 2; ++round) {
    random.seed(round + 2);
    for (const auto& [variable, input] : instance.variables)
      write(runtime, *variable, draw(input, variable->type, random));
    plan.run();
  }
  std::vector<Array> results;
  for (const Tensor& output : instance.program.outputs)
    results.push_back(fetch(plan, results.size(), output.type()));
  return results;
}

std::optional<std::string> compare(const Array& got, const Array& expected, double tolerance) {
  const std::vector<double> ours = got.toVector<double>();
  const std::vector<double> theirs = expected.toVector<double>();
  double scale = 0.1;
  for (const double value : theirs) scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
  const double allowed = isFloat(got.dtype()) ? tolerance * scale : 0;
  Dims index = Dims::filled(got.shape().size(), 0);
  for (size_t i = 0; i < ours.size(); ++i, advance(index, got.shape())) {
    if (ours[i] == theirs[i] || std::abs(ours[i] - theirs[i]) <= allowed ||
        (std::isnan(ours[i]) && std::isnan(theirs[i])))
      continue;
    return fmt::format("{} at {} is {}, not {} within {:.2g}", toString(got.type()), toString(index), ours[i],
                       theirs[i], allowed);
  }
  return std::nullopt;
}

}  // namespace

std::string_view toString(Variant variant) {
  constexpr std::array names{"f32", "strided", "steady", "bf16", "f16", "f64"};
  return names[static_cast<size_t>(variant)];
}

std::vector<Case>& cases() {
  static std::vector<Case> table;
  return table;
}

bool addCases(const std::vector<Case>& more) {
  cases().insert(cases().end(), more.begin(), more.end());
  return true;
}

Instance::Instance(const Case& which, Variant variant, const std::string& engine) {
  const SiteScope scope(Site{which.name, engine});
  std::mt19937_64 random(1);  // NOLINT(cert-msc*): every run must see the same values.
  const auto feed = [&](const Input& input, const TensorType& type) {
    const bool strided = variant == Variant::strided;
    const Tensor memory = program.inputs.emplace_back(
        placeholder({type.dtype, strided ? spreadShape(type.shape) : type.shape}));
    values.push_back(draw(input, memory.type(), random));
    return strided ? spreadView(memory) : memory;
  };

  Tensors inputs;
  for (const Input& input : which.inputs) {
    const TensorType type{input.dtype.value_or(floatType(variant)), input.shape};
    if (variant == Variant::steady && !inputs.empty()) {
      inputs.push_back(
          variables.emplace_back(std::make_shared<Variable>("weight", type), input).first->tensor());
    } else {
      inputs.push_back(feed(input, type));
    }
  }
  program.outputs = which.build(inputs);
  forwardOutputs = program.outputs.size();
  if (variant == Variant::steady) return;

  const auto isInteger = [](const Tensor& tensor) { return !isFloat(tensor.dtype()); };
  Tensors outputs = program.outputs;
  std::erase_if(outputs, isInteger);
  std::erase_if(inputs, isInteger);
  Tensors seeds;
  for (const Tensor& output : outputs) seeds.push_back(feed({}, output.type()));
  for (const Tensor& gradient : gradients(outputs, seeds, inputs)) program.outputs.push_back(gradient);
}

std::optional<std::string> check(const Case& which, Variant variant, const std::string& engine, int threads) {
  try {
    const std::vector<Array> got = run(which, variant, engine, threads);
    const std::vector<Array> expected = run(which, variant, "reference");
    for (size_t i = 0; i < got.size(); ++i) {
      // An f64 case may still have f32 parts.
      const bool mixed = variant == Variant::f64 && std::ranges::any_of(got, [](const Array& output) {
                           return output.dtype() == DType::f32;
                         });
      // And a steady one may have 16-bit results.
      const bool narrow = variant == Variant::steady && byteSize(got[i].dtype(), 1) == 2;
      const double allowed = tolerance(narrow ? Variant::bf16 : variant);
      if (const auto problem = compare(got[i], expected[i], mixed ? tolerance(Variant::f32) : allowed)) {
        return fmt::format("output {} (gradients follow the case's own), {}", i, *problem);
      }
    }
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace trestle::conformance
