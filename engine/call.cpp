#include "engine/call.h"

#include "graph/error.h"

namespace trestle {
namespace {

std::string describe(const std::vector<Operand>& operands) {
  std::vector<std::string> texts;
  for (const Operand& operand : operands) {
    std::string text = toString(TensorType{operand.dtype, operand.shape});
    if (!operand.isDense(allAxes(operand.shape.size()))) text += " strides " + toString(operand.strides);
    if (operand.alignment != bufferAlignment) text += fmt::format(" aligned {}", operand.alignment);
    texts.push_back(operand.steady ? text + " steady" : text);
  }
  return join(texts);
}

}  // namespace

const Op loopOp{.name = "loop"};
const Op assignOp{.name = "assign"};
const Op togetherOp{.name = "together"};

int64_t bytesMoved(const Call& call) {
  int64_t bytes = 0;
  for (const Operand& input : call.inputs) bytes += input.bytes();
  for (const Operand& output : call.outputs) bytes += output.bytes();
  return bytes;
}

std::string toString(const Call& call) {
  std::string text = fmt::format("{}({}) -> ({}) {}", call.op->name, describe(call.inputs),
                                 describe(call.outputs), toString(call.attrs));
  for (const Call& part : call.parts) text += "\n  " + toString(part);
  return text;
}

}  // namespace trestle
