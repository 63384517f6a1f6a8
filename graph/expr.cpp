#include "graph/expr.h"

#include "graph/error.h"

namespace trestle {
namespace {

template <class T>
T apply(Prim prim, T a, T b, T c) {
#define X(name, arity, formula) \
  case Prim::name: return primitives::name(a, b, c);
  switch (prim) {
    TRESTLE_NUMBER_PRIMITIVES(X)
    default: break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    switch (prim) {
      TRESTLE_FLOAT_PRIMITIVES(X)
      default: break;
    }
  } else {
    switch (prim) {
      TRESTLE_INTEGER_PRIMITIVES(X)
      default: break;
    }
  }
#undef X
  throw InputError("{} does not apply to {}", info(prim).name, toString(dtypeOf<T>()));
}

}  // namespace

const PrimInfo& info(Prim prim) {
#define X(name, arity, formula) PrimInfo{#name, arity, #formula},
  static constexpr std::array table{PrimInfo{"input", 0, ""},    PrimInfo{"constant", 0, ""},
                                    PrimInfo{"position", 0, ""}, PrimInfo{"cast", 1, ""},
                                    PrimInfo{"reduce", 1, ""},   TRESTLE_PRIMITIVES(X)};
#undef X
  return table[static_cast<size_t>(prim)];
}

std::string toString(const Expr& expr) {
  std::string text;
  for (size_t i = 0; i < expr.code.size(); ++i) {
    const Instr& instr = expr.code[i];
    const int64_t integer = instr.immediate.integer;
    std::vector<std::string> args;
    args.reserve(4);
    for (int a = 0; a < instr.arity(); ++a) args.push_back(fmt::format("%{}", instr.args[a]));
    if (instr.prim == Prim::position) {
      args.push_back(toString(expr.positions[integer]));
    } else if (instr.prim == Prim::cast) {
      args.emplace_back(toString(static_cast<DType>(integer)));
    } else if (instr.prim == Prim::reduce) {
      args.emplace_back(info(static_cast<Prim>(integer)).name);
    } else if (instr.prim == Prim::constant && isFloat(instr.type)) {
      args.push_back(fmt::format("{}", instr.immediate.real));
    } else if (instr.arity() == 0) {
      args.push_back(std::to_string(integer));
    }
    text += fmt::format("%{} = {} {}({}); ", i, toString(instr.type), info(instr.prim).name, join(args));
  }
  text += "return";
  for (const int result : expr.results) text += fmt::format(" %{}", result);
  return text;
}

Number evaluate(const Instr& instr, DType from, Number a, Number b, Number c) {
  if (instr.prim == Prim::cast) {
    return visit(static_cast<DType>(instr.immediate.integer), [&]<class T>(T) {
      const T stored = isFloat(from) ? convert<T>(a.real) : convert<T>(a.integer);
      return isFloat(instr.type) ? Number{.real = convert<double>(stored)}
                                 : Number{.integer = convert<int64_t>(stored)};
    });
  }
  if (isFloat(instr.type)) return {.real = apply(instr.prim, a.real, b.real, c.real)};
  if (instr.type == DType::i64) return {.integer = apply(instr.prim, a.integer, b.integer, c.integer)};
  const auto low = [](Number number) { return static_cast<uint32_t>(number.integer); };
  return {.integer = apply(instr.prim, low(a), low(b), low(c))};
}

Number identity(Prim combine, DType type) {
  if (combine == Prim::add) return {};
  const bool lowest = combine == Prim::maximum;
  if (isFloat(type)) return {.real = lowest ? -HUGE_VAL : HUGE_VAL};
  if (type == DType::u32) return {.integer = lowest ? 0 : int64_t{UINT32_MAX}};
  return {.integer = lowest ? INT64_MIN : INT64_MAX};
}

}  // namespace trestle
