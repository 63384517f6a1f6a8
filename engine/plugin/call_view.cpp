#include "engine/plugin/call_view.h"

#include "engine/loop.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

static_assert(static_cast<int>(DType::f32) == TRESTLE_F32 && static_cast<int>(DType::bf16) == TRESTLE_BF16 &&
                  static_cast<int>(DType::u8) == TRESTLE_U8 && Dims::maxRank == TRESTLE_MAX_RANK &&
                  bufferAlignment == 256,
              "plugins depend on these numbers");

/// The C interface's numbers are fixed, while Prim's may move. Derived primitives have none.
int32_t numberOf(Prim prim) {
  switch (prim) {
    case Prim::input: return TRESTLE_INPUT;
    case Prim::constant: return TRESTLE_CONSTANT;
    case Prim::position: return TRESTLE_POSITION;
    case Prim::cast: return TRESTLE_CAST;
    case Prim::reduce: return TRESTLE_REDUCE;
    case Prim::add: return TRESTLE_ADD;
    case Prim::subtract: return TRESTLE_SUBTRACT;
    case Prim::multiply: return TRESTLE_MULTIPLY;
    case Prim::maximum: return TRESTLE_MAXIMUM;
    case Prim::minimum: return TRESTLE_MINIMUM;
    case Prim::less: return TRESTLE_LESS;
    case Prim::lessEqual: return TRESTLE_LESS_EQUAL;
    case Prim::equal: return TRESTLE_EQUAL;
    case Prim::select: return TRESTLE_SELECT;
    case Prim::divide: return TRESTLE_DIVIDE;
    case Prim::pow: return TRESTLE_POW;
    case Prim::negate: return TRESTLE_NEGATE;
    case Prim::abs: return TRESTLE_ABS;
    case Prim::relu: return TRESTLE_RELU;
    case Prim::sqrt: return TRESTLE_SQRT;
    case Prim::exp: return TRESTLE_EXP;
    case Prim::expm1: return TRESTLE_EXPM1;
    case Prim::log: return TRESTLE_LOG;
    case Prim::log1p: return TRESTLE_LOG1P;
    case Prim::tanh: return TRESTLE_TANH;
    case Prim::sigmoid: return TRESTLE_SIGMOID;
    case Prim::erf: return TRESTLE_ERF;
    case Prim::sin: return TRESTLE_SIN;
    case Prim::cos: return TRESTLE_COS;
    case Prim::quotient: return TRESTLE_QUOTIENT;
    case Prim::remainder: return TRESTLE_REMAINDER;
    case Prim::bitAnd: return TRESTLE_BIT_AND;
    case Prim::bitOr: return TRESTLE_BIT_OR;
    case Prim::bitXor: return TRESTLE_BIT_XOR;
    case Prim::shiftLeft: return TRESTLE_SHIFT_LEFT;
    case Prim::shiftRight: return TRESTLE_SHIFT_RIGHT;
    default: throw Error("a plugin cannot be given {}", info(prim).name);
  }
}

template <class Range, class F>
auto converted(const Range& values, const F& convert) {
  std::vector<std::remove_cvref_t<decltype(convert(*values.begin()))>> result;
  result.reserve(values.size());
  for (const auto& value : values) result.push_back(convert(value));
  return result;
}

TrestleDims dimsOf(const Dims& dims) {
  TrestleDims result{dims.size(), {}};
  std::ranges::copy(dims, result.at);
  return result;
}

TrestleTensor tensorOf(const Operand& operand) {
  return {static_cast<int32_t>(operand.dtype), operand.steady ? 1 : 0, dimsOf(operand.shape),
          dimsOf(broadcastStrides(operand.shape, operand.strides, operand.shape)), operand.alignment};
}

void takeLayouts(std::vector<Operand>& operands, const TrestleTensor* tensors, std::string_view op) {
  for (Operand& operand : operands) {
    const TrestleTensor& tensor = *tensors++;
    Dims strides = operand.strides;
    std::copy_n(tensor.strides.at, strides.size(), strides.begin());
    if (sameLayout(operand.shape, strides, operand.strides) && tensor.alignment <= operand.alignment)
      continue;
    operand.require(axisOrder(operand.shape, strides));
    if (!sameLayout(operand.shape, strides, operand.strides)) {
      throw Error("a claim of {} asked for the strides {} on {}; use trestle_require", op, toString(strides),
                  toString(operand.shape));
    }
  }
}

}  // namespace

template <class T>
T* CallView::keep(std::vector<T> values) {
  const auto kept = std::make_shared<std::vector<T>>(std::move(values));
  kept_.push_back(kept);
  return kept->data();
}

TrestleExpression CallView::expression(const Expr& expr) {
  const auto instruction = [](const Instr& instr) {
    const int64_t integer = instr.prim == Prim::reduce ? numberOf(static_cast<Prim>(instr.immediate.integer))
                                                       : instr.immediate.integer;
    return TrestleInstruction{numberOf(instr.prim), static_cast<int32_t>(instr.type),
                              instr.arity(),        {instr.args[0], instr.args[1], instr.args[2]},
                              instr.immediate.real, integer};
  };
  return {static_cast<int32_t>(expr.code.size()),    expr.inputs,
          static_cast<int32_t>(expr.results.size()), static_cast<int32_t>(expr.positions.size()),
          keep(converted(expr.code, instruction)),   keep(expr.results),
          keep(converted(expr.positions, dimsOf))};
}

const TrestleLoop* CallView::loop() {
  if (call_.op != &mapOp && call_.op != &reduceOp && call_.op != &loopOp) return nullptr;
  const Loop loop(call_);
  const auto strides = [](const Loop::Access& access) { return dimsOf(access.strides); };
  return keep<TrestleLoop>(
      {{dimsOf(loop.shape), dimsOf(loop.reduced), keep(converted(loop.inputs, strides)),
        keep(converted(loop.outputs, strides)), expression(loop.body), keep(loop.stages), loop.passes()}});
}

CallView::CallView(Call call) : call_(std::move(call)) {
  const auto attribute = [&](const Attrs::Entry& entry) {
    TrestleAttribute result{entry.first.c_str(), 0, 0, nullptr, nullptr};
    if (const auto* dims = std::get_if<Dims>(&entry.second)) {
      result.dims = keep<TrestleDims>({dimsOf(*dims)});
    } else if (const auto* expr = std::get_if<std::shared_ptr<const Expr>>(&entry.second)) {
      result.expression = keep<TrestleExpression>({expression(**expr)});
    } else if (const auto* real = std::get_if<double>(&entry.second)) {
      result.real = *real;
      result.integer = convert<int64_t>(*real);
    } else {
      const int64_t integer = std::get<int64_t>(entry.second);
      result.integer =
          call_.op == &reduceOp && entry.first == "combine" ? numberOf(static_cast<Prim>(integer)) : integer;
      result.real = static_cast<double>(result.integer);
    }
    return result;
  };
  const auto part = [&](const Call& inner) -> const TrestleCall* { return parts_.emplace_back(inner).get(); };
  std::vector<char> name(call_.op->name.begin(), call_.op->name.end());
  name.push_back('\0');
  view_ = {sizeof view_,
           keep(name),
           static_cast<int32_t>(call_.inputs.size()),
           static_cast<int32_t>(call_.outputs.size()),
           static_cast<int32_t>(call_.attrs.entries().size()),
           static_cast<int32_t>(call_.parts.size()),
           keep(converted(call_.inputs, tensorOf)),
           keep(converted(call_.outputs, tensorOf)),
           keep(converted(call_.attrs.entries(), attribute)),
           loop(),
           keep(converted(call_.parts, part)),
           this};
}

Call CallView::callOf(const TrestleCall& view) {
  Call call = static_cast<const CallView*>(view.host)->call_;
  takeLayouts(call.inputs, view.inputs, call.op->name);
  takeLayouts(call.outputs, view.outputs, call.op->name);
  return call;
}

void CallView::setLayouts(TrestleCall& view, const Call& call) {
  std::ranges::transform(call.inputs, view.inputs, tensorOf);
  std::ranges::transform(call.outputs, view.outputs, tensorOf);
}

}  // namespace trestle
