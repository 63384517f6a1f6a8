#include "contexts/codegen/text.h"

#include <cctype>

namespace trestle::codegen {
namespace {

bool isNarrowFloat(DType dtype) { return isFloat(dtype) && byteSize(dtype, 1) <= 2; }

}  // namespace

std::string instructionText(const Expr& body, const Instr& instr, const std::array<std::string, 3>& args) {
  if (instr.prim == Prim::constant) return constantText(instr.immediate, instr.type);
  if (instr.prim != Prim::cast) return formulaText(instr.prim, instr.type, args);
  return rounded(args[0], body.code[instr.args[0]].type, static_cast<DType>(instr.immediate.integer));
}

std::string formulaText(Prim prim, DType type, const std::array<std::string, 3>& args) {
  if (type == DType::f32 && prim == Prim::divide) return fmt::format("DIVIDE_f32({}, {})", args[0], args[1]);
  if (type == DType::f32 && prim == Prim::sqrt) return fmt::format("SQRT_f32({})", args[0]);
  if (type == DType::f32 && prim == Prim::sigmoid) return fmt::format("SIGMOID_f32(({}))", args[0]);
  if (type == DType::f32 && prim == Prim::maximum)
    return fmt::format("MAXIMUM_f32({}, {})", args[0], args[1]);
  const std::string_view formula = info(prim).formula;
  const auto isLetter = [&](size_t i) { return i < formula.size() && std::isalnum(formula[i]) != 0; };
  std::string text;
  for (size_t i = 0; i < formula.size(); ++i) {
    const bool alone = !isLetter(i - 1) && !isLetter(i + 1);
    if (alone && formula[i] == 'T') {
      text += toString(type);
    } else if (alone && formula[i] >= 'a' && formula[i] <= 'c') {
      text += args[formula[i] - 'a'];
    } else {
      text += formula[i];
    }
  }
  return text;
}

std::string constantText(Number value, DType type) {
  if (type == DType::f32)
    return fmt::format("BITS_f32({:#x})", std::bit_cast<uint32_t>(static_cast<float>(value.real)));
  if (type == DType::f64) return fmt::format("BITS_f64({:#x})", std::bit_cast<uint64_t>(value.real));
  return fmt::format("({}){:#x}", toString(type), static_cast<uint64_t>(value.integer));
}

std::string widened(const std::string& value, DType dtype) {
  if (isNarrowFloat(dtype)) return fmt::format("widen_{}({})", toString(dtype), value);
  return fmt::format("({}){}", toString(computeType(dtype)), value);
}

std::string narrowed(const std::string& value, DType from, DType dtype) {
  if (isNarrowFloat(dtype)) return fmt::format("narrow_{}((f32){})", toString(dtype), value);
  return fmt::format("({}){}({})", toString(dtype), isFloat(from) && !isFloat(dtype) ? "truncated" : "",
                     value);
}

std::string rounded(const std::string& value, DType from, DType dtype) {
  if (isNarrowFloat(dtype)) return fmt::format("round_{}((f32){})", toString(dtype), value);
  return widened(narrowed(value, from, dtype), dtype);
}

std::string Code::define(std::string_view type, const std::string& value, const std::string& condition) {
  const auto [entry, isNew] = names_.try_emplace(fmt::format("{} {} {}", type, value, condition));
  if (!isNew) return entry->second;
  entry->second = fmt::format("v{}", count_++);
  if (condition.empty()) {
    line("const {} {} = {};", type, entry->second, value);
  } else {
    line("{0} {1} = {{0}}; if ({2}) {1} = {3};", type, entry->second, condition, value);
  }
  return entry->second;
}

void Code::open(const std::string& head) {
  line("{} {{", head);
  outer_.push_back(names_);
}

void Code::close() {
  line("}}");
  names_ = std::move(outer_.back());
  outer_.pop_back();
}

}  // namespace trestle::codegen
