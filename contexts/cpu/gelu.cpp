#include "contexts/cpu/gelu.h"

#include <numbers>

namespace trestle::cpu {
namespace {

/// An instruction as a number times at most a few others.
struct Factors {
  Factors(const Expr& body, int number) { collect(body, number); }

  void collect(const Expr& body, int number) {
    const Instr& instr = body.code[number];
    const Instr& right = body.code[instr.args[1]];
    if (instr.prim == Prim::constant) {
      scale *= instr.immediate.real;
    } else if (instr.prim == Prim::divide && right.prim == Prim::constant) {
      scale /= right.immediate.real;
      collect(body, instr.args[0]);
    } else if (instr.prim == Prim::multiply && others.size() < 3) {
      collect(body, instr.args[0]);
      collect(body, instr.args[1]);
    } else {
      others.push_back(number);
    }
  }

  double scale = 1;
  std::vector<int> others;
};

}  // namespace

std::optional<Gelu> geluAt(const Expr& body, int number) {
  const Factors outer(body, number);
  const auto factor = static_cast<float>(2 * outer.scale);
  if (!std::isnormal(factor) || outer.others.size() != 2) return std::nullopt;
  const auto [x, last] = std::minmax(outer.others[0], outer.others[1]);
  const Instr& sum = body.code[last];
  for (int side = 0; side < 2 && sum.prim == Prim::add; ++side) {
    const Instr& one = body.code[sum.args[side]];
    const Instr& function = body.code[sum.args[1 - side]];
    if (one.prim != Prim::constant || one.immediate.real != 1 || function.prim != Prim::erf) continue;
    const Factors inner(body, function.args[0]);
    if (inner.others == std::vector{x} && std::abs((inner.scale * std::numbers::sqrt2) - 1) < 2e-7)
      return Gelu{x, factor, sum.args[1 - side]};
  }
  return std::nullopt;
}

}  // namespace trestle::cpu
