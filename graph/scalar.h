// Scalar formulas in ordinary C++. Arithmetic on Scalars records an Expr, which every engine can run:
//
//   map([](Scalar x) { return x * sigmoid(x); }, tensor)
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "graph/expr.h"

namespace trestle {

/// A value inside the formula being recorded on this thread; it must not outlive that formula.
class Scalar {
 public:
  /// A literal, which takes the type of what it is combined with.
  Scalar(double literal = 0) : literal_(literal) {}  // NOLINT(*-explicit-*)

  bool isLiteral() const { return id_ < 0; }
  /// A literal on its own is f32.
  DType type() const;
  /// The value after storing it as `dtype` and loading it again.
  Scalar to(DType dtype) const;

 private:
  friend class ExprBuilder;
  int id_ = -1;
  double literal_ = 0;
};
using Scalars = std::vector<Scalar>;

/// Records one Expr. Repeated instructions are shared and constants are folded on the way.
class ExprBuilder {
 public:
  ExprBuilder();
  ExprBuilder(const ExprBuilder&) = delete;
  ExprBuilder& operator=(const ExprBuilder&) = delete;
  ~ExprBuilder();
  static ExprBuilder& current();

  Scalar input(int number, DType dtype);
  Scalar position(const Dims& weights);
  Scalar cast(Scalar value, DType dtype);
  Scalar reduce(Prim combine, Scalar value);
  /// Brings the arguments to one type first.
  Scalar apply(Prim prim, Scalars args);
  /// Gives what stands for an instruction with these arguments, or nothing to keep it.
  using Substitute = std::optional<Scalar> (*)(const Instr& instr, const Scalars& args);
  /// Copies another body, reading `inputs`. Returns the value of each of its instructions.
  Scalars splice(const Expr& expr, const Scalars& inputs, Substitute substitute = nullptr);
  /// The same, for the value of its first result.
  Scalar resultOf(const Expr& expr, const Scalars& inputs, Substitute substitute = nullptr) {
    return splice(expr, inputs, substitute)[expr.results[0]];
  }
  /// Exact, unlike a literal, which passes through a double.
  Scalar constant(Number value, DType type);
  DType typeOf(Scalar value) const;
  std::optional<double> constantOf(Scalar value) const;

  struct Result {
    Expr expr;
    /// The number that each of the Expr's inputs had here; those that no result needs are gone.
    std::vector<int> inputs;
  };
  Result finish(const Scalars& results);

 private:
  Scalar add(const Instr& instr);
  std::optional<Scalar> shortcut(Prim prim, const Scalars& args) const;

  Expr expr_;
  std::map<std::tuple<Prim, DType, std::array<int, 3>, uint64_t, int64_t>, int> known_;
  ExprBuilder* outer_;
};

Scalar operator+(Scalar a, Scalar b);
Scalar operator-(Scalar a, Scalar b);
Scalar operator*(Scalar a, Scalar b);
/// Truncates if both are integers, and then gives 0 unless b is positive. So does %.
Scalar operator/(Scalar a, Scalar b);
Scalar operator%(Scalar a, Scalar b);
Scalar operator-(Scalar a);
Scalar operator<(Scalar a, Scalar b);
Scalar operator<=(Scalar a, Scalar b);
Scalar operator>(Scalar a, Scalar b);
Scalar operator>=(Scalar a, Scalar b);
Scalar operator&(Scalar a, Scalar b);
Scalar operator|(Scalar a, Scalar b);
Scalar operator^(Scalar a, Scalar b);
Scalar operator<<(Scalar a, Scalar b);
Scalar operator>>(Scalar a, Scalar b);
Scalar equal(Scalar a, Scalar b);
Scalar select(Scalar condition, Scalar yes, Scalar no);
Scalar maximum(Scalar a, Scalar b);
Scalar minimum(Scalar a, Scalar b);
Scalar pow(Scalar a, Scalar b);
Scalar abs(Scalar a);
Scalar relu(Scalar a);
Scalar sqrt(Scalar a);
Scalar exp(Scalar a);
Scalar expm1(Scalar a);
Scalar log(Scalar a);
Scalar log1p(Scalar a);
Scalar tanh(Scalar a);
Scalar sigmoid(Scalar a);
Scalar erf(Scalar a);
Scalar sin(Scalar a);
Scalar cos(Scalar a);
Scalar tan(Scalar a);
Scalar asin(Scalar a);
Scalar acos(Scalar a);
Scalar atan(Scalar a);
Scalar cbrt(Scalar a);
Scalar log2(Scalar a);
Scalar log10(Scalar a);
Scalar floor(Scalar a);
/// Ties go to the even neighbour.
Scalar round(Scalar a);

/// The element's index times `weights`, summed; with row-major strides, its place in the tensor.
Scalar position(const Dims& weights);
/// The element's index along one axis, counted from the end: -1 is the last.
Scalar indexAlong(int axis);

/// Reverse-mode derivative of a one-result body. `result` is what it gave and `upstream` the derivative
/// with respect to that. Returns one value per input, nothing where no derivative flows.
std::vector<std::optional<Scalar>> derivatives(const Expr& expr, const Scalars& inputs, Scalar result,
                                               Scalar upstream);
/// The same for any body, from the value of each instruction and a derivative for each result that has one.
std::vector<std::optional<Scalar>> derivatives(const Expr& expr, const Scalars& values,
                                               const std::vector<std::optional<Scalar>>& upstream);

}  // namespace trestle
