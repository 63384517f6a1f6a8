// One table of seeded op cases, which holds every engine to the reference engine's results.
#pragma once

#include <optional>

#include "engine/program.h"
#include "tensor/array.h"

namespace trestle::conformance {

/// Random values, uniform from `low` to `high`.
struct Input {
  Dims shape;
  double low = -1;
  double high = 1;
  /// If not 0, values are low + k * step. On a coarse grid sums are exact, and so are ties and signs.
  double step = 0;
  /// By default the variant's float type.
  std::optional<DType> dtype;
};

struct Case {
  std::string name;
  std::vector<Input> inputs;
  std::function<Tensors(const Tensors& inputs)> build;
  /// False where the inputs sit on ties or steps on purpose, or are too many, so finite differences do not
  /// apply.
  bool smooth = true;
};

/// Each case runs in every variant. All but `steady` check the gradients as well as the outputs.
enum class Variant : uint8_t {
  f32,
  /// Inputs are views with reversed axes, gaps and an offset.
  strided,
  /// Inputs after the first are variables, which change between two runs.
  steady,
  bf16,
  f16,
  f64,
};
inline constexpr std::array variants{Variant::f32,  Variant::strided, Variant::steady,
                                     Variant::bf16, Variant::f16,     Variant::f64};
std::string_view toString(Variant variant);

std::vector<Case>& cases();
/// Returns true, so that a file can add its cases by initialising a constant.
bool addCases(const std::vector<Case>& more);

/// A case as a program on one engine, with the values of its inputs.
struct Instance {
  Instance(const Case& which, Variant variant, const std::string& engine);

  /// Its inputs are the case's, then an upstream derivative for each float output.
  /// Its outputs are the case's, then a gradient for each float input.
  Program program;
  std::vector<Array> values;
  std::vector<std::pair<std::shared_ptr<Variable>, Input>> variables;
  size_t forwardOutputs = 0;
};

/// Runs with guard bytes. Returns what is wrong, with the first bad element, or nothing.
std::optional<std::string> check(const Case& which, Variant variant, const std::string& engine,
                                 int threads = 0);

}  // namespace trestle::conformance
