// Which loops to run: the call's own, or two if its rows are split. splice.cpp writes their code.
#include "loop.h"

#include <algorithm>

namespace trestle::ptx {
namespace {

/// Enough to fill the largest card several times over, so that the last wave of blocks matters little.
constexpr int64_t plentyOfBlocks = 4096;
/// A kernel's arguments may take 4 KiB.
constexpr int mostOperands = 500;

Loop loopOf(const TrestleCall& call) {
  const TrestleLoop& given = *call.loop;
  const TrestleExpression& body = given.body;
  Loop loop{.shape = innermostFirst(given.shape),
            .reduced = innermostFirst(given.reduced),
            .code = {body.code, body.code + body.length},
            .results = {body.results, body.results + body.outputs}};
  for (int i = 0; i < call.input_count; ++i)
    loop.inputs.emplace_back(Operand::of(call, i)).strides = innermostFirst(given.inputs[i]);
  for (int i = 0; i < call.output_count; ++i)
    loop.outputs.emplace_back(Operand::of(call, call.input_count + i)).strides =
        innermostFirst(given.outputs[i]);
  for (int i = 0; i < body.position_count; ++i) loop.positions.push_back(innermostFirst(body.positions[i]));
  return loop;
}

/// The first step leaves each part's totals in the workspace, and stores the outputs that are per element.
/// The second has the parts as its reduced axis, and stores the rest.
void addSplit(Routine& routine, const Loop& whole, int64_t parts) {
  const auto perRow = [&](const Dims& dims, int64_t ofParts) {
    Dims kept;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (whole.reduced[axis] == 0) kept.push_back(dims[axis]);
    }
    kept.push_back(ofParts);
    return kept;
  };
  Loop first = whole;
  first.outputs.clear();
  first.results.clear();
  Loop second = first;
  second.shape = perRow(whole.shape, parts);
  second.reduced = perRow(whole.reduced, 1);
  for (Operand& input : second.inputs) input.strides = perRow(input.strides, 0);
  for (Dims& weights : second.positions) weights = perRow(weights, 0);
  for (size_t i = 0; i < whole.outputs.size(); ++i) {
    Operand output = whole.outputs[i];
    Loop& owner = whole.isPerElement(output.strides) ? first : second;
    if (&owner == &second) output.strides = perRow(output.strides, 0);
    owner.outputs.push_back(output);
    owner.results.push_back(whole.results[i]);
  }

  Dims dense;
  int64_t rows = 1;
  for (size_t axis = 0; axis < whole.shape.size(); ++axis) {
    dense.push_back(whole.reduced[axis] == 1 ? 0 : rows);
    if (whole.reduced[axis] == 0) rows *= whole.shape[axis];
  }
  for (int32_t i = 0; i < std::ssize(whole.code); ++i) {
    if (whole.code[i].primitive != TRESTLE_REDUCE) continue;
    const int type = whole.code[i].type;
    first.outputs.push_back({routine.workspace, type, dense, 256, routine.workspaceBytes, rows});
    first.results.push_back(i);
    const int32_t totals =
        second.read({routine.workspace, type, perRow(dense, rows), 256, routine.workspaceBytes});
    second.code[i].args[0] = totals;
    routine.workspaceBytes += divideUp(parts * rows * bytesOf(type), 256) * 256;
  }
  routine.steps = {first.step(parts), second.step()};
}

/// A long flat map whose length is not a multiple of four: one step with vectors, and one for the last few.
void addWithTail(Routine& routine, Loop loop) {
  const int64_t tail = loop.shape[0] % 4;
  const int64_t start = loop.shape[0] -= tail;
  routine.steps.push_back(loop.step());
  for (std::vector<Operand>* operands : {&loop.inputs, &loop.outputs}) {
    for (Operand& operand : *operands) operand.offset = start * operand.strides[0] * bytesOf(operand.dtype);
  }
  loop.shape[0] = tail;
  routine.steps.push_back(loop.step());
}

}  // namespace

Teams Loop::teams() const {
  const auto hasVectors = [](const Operand& operand) { return operand.hasVectors(); };
  return {shape, reduced,
          std::ranges::any_of(inputs, hasVectors) || std::ranges::any_of(outputs, hasVectors)};
}

bool Loop::isPerElement(const Dims& strides) const {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (reduced[axis] == 1 && strides[axis] != 0) return true;
  }
  return false;
}

int32_t Loop::read(const Operand& input) {
  code.push_back(
      {.primitive = TRESTLE_INPUT, .type = computeType(input.dtype), .integer = std::ssize(inputs)});
  inputs.push_back(input);
  return static_cast<int32_t>(code.size()) - 1;
}

Step sumParts(Operand from, Operand to, int64_t count, int64_t parts) {
  from.strides = {1, count};
  to.strides = {1, 0};
  Loop loop{.shape = {count, parts}, .reduced = {0, 1}, .outputs = {to}, .results = {1}};
  loop.read(from);
  loop.code.push_back({TRESTLE_REDUCE, computeType(from.dtype), 1, {0}, 0, TRESTLE_ADD});
  return loop.step();
}

Step fillWithZeros(Operand to, int64_t count) {
  to.strides = {1};
  return Loop{{count}, {0}, {}, {to}, {{TRESTLE_CONSTANT, computeType(to.dtype)}}, {0}}.step();
}

Routine writeLoop(const TrestleCall& call, bool /*deterministic*/) {
  const Loop loop = loopOf(call);
  const Teams teams = loop.teams();
  const int64_t parts = std::min(plentyOfBlocks / teams.blocks(), teams.rounds() / 8);
  Routine routine(call);
  if (call.loop->passes == 1 && parts >= 4) {
    addSplit(routine, loop, parts);
  } else if (loop.reduced == Dims{0} && loop.positions.empty() && loop.shape[0] % 4 != 0 &&
             teams.blocks() > plentyOfBlocks) {
    addWithTail(routine, loop);
  } else {
    routine.steps = {loop.step()};
  }
  return routine;
}

/// A row that takes several passes cannot be split, so a few long ones are better off unfused.
int32_t claimLoop(void* /*device*/, TrestleCall* call) {
  const Teams teams = loopOf(*call).teams();
  const bool starves = call->loop->passes > 1 && teams.blocks() < 128 && teams.rounds() > 64;
  return !starves && call->input_count + call->output_count <= mostOperands ? 1 : 0;
}

}  // namespace trestle::ptx
