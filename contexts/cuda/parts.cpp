#include "contexts/cuda/parts.h"

#include <numeric>

#include "engine/planner/bundles.h"
#include "graph/ops/elementwise.h"

namespace trestle::cuda {

std::optional<size_t> Part::outputAt(int64_t link) const {
  for (size_t output = 0; output < call.outputs.size(); ++output) {
    if (outputLink(output) == link) return output;
  }
  return std::nullopt;
}

bool Part::isLoop() const { return call.op == &mapOp || call.op == &loopOp; }

std::vector<Part> partsOf(const Call& call) {
  const bool isBundle = call.op == &bundleOp;
  std::vector<Part> parts;
  for (const Call& own : isBundle ? call.parts : std::vector{call}) {
    Part& part = parts.emplace_back(Part{own});
    for (size_t i = 0; i < own.inputs.size() + own.outputs.size(); ++i)
      part.links.push_back(isBundle ? linkOf(own, i) : static_cast<int64_t>(i));
  }
  return parts;
}

std::vector<std::string> addressesOf(const Part& part, const codegen::Routine& routine) {
  std::vector<std::string> addresses;
  for (const int64_t link : part.links)
    addresses.push_back(link < routine.operands ? fmt::format("ARGUMENT({})", link) : "");
  return addresses;
}

const std::string_view earlyStart = R"(
#undef ENTER
#define ENTER()
#if __CUDA_ARCH__ >= 900
#define LET_NEXT_START() asm volatile("griddepcontrol.launch_dependents;")
#define AWAIT() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define LET_NEXT_START()
#define AWAIT()
#endif
)";

std::string Elements::offset(const Dims& strides, const std::string& element) {
  if (strides == guide_) return element;
  const bool isSmall = std::ranges::min(strides) >= 0 && dot(strides, loop.shape) <= INT32_MAX;
  std::string sum = "0";
  for (int axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] != 0 && loop.shape[axis] > 1)
      sum += fmt::format(" + {} / {}u % {}u * {}{}", element, guide_[axis], loop.shape[axis], strides[axis],
                         isSmall ? "u" : "ll");
  }
  return code_.define(isSmall ? "u32" : "i64", sum);
}

std::string Elements::load(size_t input, const std::string& element) {
  if (const auto found = given.find(static_cast<int64_t>(input)); found != given.end()) return found->second;
  const Loop::Access& access = loop.inputs[input];
  const std::string stored =
      code_.define(toString(access.dtype), fmt::format("((const {}*){})[{}]", toString(access.dtype),
                                                       addresses_[input], offset(access.strides, element)));
  return "(" + codegen::widened(stored, access.dtype) + ")";
}

std::string Elements::evaluate(int instruction, const std::string& element, std::vector<std::string>& known) {
  std::string& name = known[instruction];
  if (!name.empty()) return name;
  const Instr& instr = loop.body.code[instruction];
  if (instr.prim == Prim::reduce) return totals.at(instruction);
  std::string text;
  if (instr.prim == Prim::input) {
    text = load(instr.immediate.integer, element);
  } else if (instr.prim == Prim::position) {
    text = offset(loop.body.positions[instr.immediate.integer], element);
  } else {
    std::array<std::string, 3> args;
    for (int a = 0; a < instr.arity(); ++a) args[a] = evaluate(instr.args[a], element, known);
    text = codegen::instructionText(loop.body, instr, args);
  }
  return name = code_.define(toString(instr.type), text);
}

std::string Elements::value(int instruction, const std::string& element) {
  std::vector<std::string> known(instruction + 1);
  return evaluate(instruction, element, known);
}

std::string Elements::result(size_t output, const std::string& element) {
  const int last = loop.body.results[output];
  const DType dtype = loop.outputs[output].dtype;
  return code_.define(toString(dtype),
                      codegen::narrowed(value(last, element), loop.body.code[last].type, dtype));
}

void Elements::store(size_t output, const std::string& element, const std::string& condition) {
  const std::string& address = addresses_[loop.inputs.size() + output];
  if (address.empty()) return;
  const Loop::Access& access = loop.outputs[output];
  const std::string stored = result(output, element);
  const std::string place = offset(access.strides, element);
  code_.line("if ({}) (({}*){})[{}] = {};", condition, toString(access.dtype), address, place, stored);
}

}  // namespace trestle::cuda
