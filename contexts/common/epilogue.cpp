#include "contexts/common/epilogue.h"

namespace trestle {

std::optional<Epilogue> Epilogue::of(const Call& call, int channelAxis) {
  Epilogue parts;
  const Expr* body = call.epilogue();
  if (body == nullptr) return parts;
  const Operand& result = call.outputs[0];
  const Dims channels = Dims::filled(result.shape.size(), 1).with(channelAxis, result.shape[channelAxis]);

  // Rounding to the result's dtype on the way is not needed, and a library does not do it.
  const auto unrounded = [&](int number) {
    const Instr* instr = &body->code[number];
    while (instr->prim == Prim::cast && static_cast<DType>(instr->immediate.integer) == result.dtype &&
           body->code[instr->args[0]].type == instr->type)
      instr = &body->code[instr->args[0]];
    return instr;
  };
  const auto isExtra = [](const Instr* instr) {
    return instr->prim == Prim::input && instr->immediate.integer > 0;
  };

  const Instr* instr = unrounded(body->results[0]);
  if (instr->arity() == 1 && instr->prim != Prim::cast) {
    parts.activation = instr->prim;
    instr = unrounded(instr->args[0]);
  }
  while (instr->prim == Prim::add) {
    const Instr* term = unrounded(instr->args[1]);
    instr = unrounded(instr->args[0]);
    if (!isExtra(term)) std::swap(term, instr);
    if (!isExtra(term)) return std::nullopt;
    const auto number = static_cast<int>(std::ssize(call.inputs) - body->inputs + term->immediate.integer);
    const Operand& extra = call.inputs[number];
    if (!parts.bias && isFloat(extra.dtype) && extra.shape.count() == channels.count() &&
        broadcastShapes(extra.shape, channels) == channels) {
      parts.bias = number;
    } else if (!parts.addend && extra.shape == result.shape && extra.dtype == result.dtype) {
      parts.addend = number;
    } else {
      return std::nullopt;
    }
  }
  return instr->prim == Prim::input && !isExtra(instr) ? std::optional(parts) : std::nullopt;
}

void Epilogue::require(Call& call) const {
  const Operand& result = call.outputs[0];
  if (bias) call.inputs[*bias].require(allAxes(call.inputs[*bias].shape.size()));
  if (addend) call.inputs[*addend].require(axisOrder(result.shape, result.strides));
}

}  // namespace trestle
