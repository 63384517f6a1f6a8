#include "contexts/codegen/generator.h"
#include "contexts/codegen/sums.h"
#include "contexts/codegen/text.h"
#include "contexts/codegen/writer.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"

namespace trestle::codegen {
namespace {

Routine generateGather(const Call& call, const Target& target, bool /*deterministic*/) {
  const auto axis = static_cast<int>(call.attrs.integer("axis"));
  Operand x = call.inputs[0];
  Sums sums(call, {});
  const Lookup lookup{
      .weights = sums.weights({}), .input = 0, .size = x.shape[axis], .stride = x.strides[axis]};
  x.shape[axis] = 1;
  sums.read(1, sums.weights({{axis, call.inputs[1].strides[0]}}));
  Routine routine(call);
  addStep(routine, sums.finish({sums.read(0, sums.broadcast(x), {lookup})}, call.outputs[0]), target);
  return routine;
}

bool claimScatter(Call& call, const Target& /*target*/) {
  for (Operand& input : call.inputs) input.require(allAxes(input.shape.size()));
  return true;
}

/// Zeroes totals in the compute type, adds to them, and narrows them if the output's type is another.
Routine generateScatter(const Call& call, const Target& target, bool deterministic) {
  const auto axis = static_cast<int>(call.attrs.integer("axis"));
  const Operand& x = call.inputs[0];
  const Operand& y = call.outputs[0];
  const Operand totals = Operand::dense({computeType(y.dtype), y.shape});
  Routine routine(call);
  const bool narrows = totals.dtype != y.dtype;
  const int totalsArgument = narrows ? routine.workspaceArgument() : 2;
  if (narrows) routine.reserve(totals.bytes());

  ExprBuilder builder;
  const auto zero = std::make_shared<const Expr>(builder.finish({Scalar(0).to(totals.dtype)}).expr);
  Nest clear{Loop({&mapOp, {{"body", zero}}, {}, {totals}})};
  clear.outputs[0].argument = totalsArgument;
  addStep(routine, clear, target);

  // Without atomics, a thread owns some of a column's totals and goes through the whole index in order.
  // With them, it takes some of the index, and a warp reads values that lie side by side.
  const int64_t inner = x.shape.slice(axis + 1, x.shape.size()).count();
  const int64_t columns = x.shape.with(axis, 1).count();
  const int threads = std::min(mapThreads, target.threads);
  const int64_t fillers = divideUp(int64_t{target.processors} * threads * 8, columns);
  const int64_t sharers = deterministic ? std::min(fillers, y.shape[axis])
                                        : std::min(std::max(fillers, target.warp / inner), x.shape[axis]);
  const auto shares = static_cast<int64_t>(std::bit_floor<uint64_t>(sharers));
  routine.steps.push_back(
      {fmt::format("const u64 thread = (u64)BLOCK * THREADS + THREAD, column = thread % {inner};\n"
                   "const u64 share = thread / {inner} % {shares}, plane = thread / {inner} / {shares};\n"
                   "if (plane >= {planes}) return;\n"
                   "GLOBAL {x}* const x = (GLOBAL {x}*)ARGUMENT(0) + plane * {xPlane} + column;\n"
                   "GLOBAL {sum}* const y = (GLOBAL {sum}*)ARGUMENT({totals}) + plane * {yPlane} + column;\n"
                   "for (u64 i = {first}; i < {count}; i += {step}) {{\n"
                   "const u64 place = ((GLOBAL i64*)ARGUMENT(1))[i];\n"
                   "if (place >= {size}{foreign}) continue;\n"
                   "const {sum} term = {term};\n"
                   "GLOBAL {sum}* const total = y + place * {inner};\n"
                   "{add};\n}}\n",
                   fmt::arg("planes", columns / inner), fmt::arg("shares", shares), fmt::arg("inner", inner),
                   fmt::arg("x", toString(x.dtype)), fmt::arg("sum", toString(totals.dtype)),
                   fmt::arg("totals", totalsArgument), fmt::arg("xPlane", x.shape[axis] * inner),
                   fmt::arg("yPlane", y.shape[axis] * inner), fmt::arg("count", x.shape[axis]),
                   fmt::arg("size", y.shape[axis]), fmt::arg("first", deterministic ? "0" : "share"),
                   fmt::arg("step", deterministic ? 1 : shares),
                   fmt::arg("foreign", deterministic ? fmt::format(" || place % {} != share", shares) : ""),
                   fmt::arg("term", widened(fmt::format("x[i * {}]", inner), x.dtype)),
                   fmt::arg("add", deterministic ? "*total += term" : "ATOMIC_ADD(total, term)")),
       divideUp(columns * shares, threads), threads});

  if (narrows) {
    Nest narrow{Loop({&mapOp, copyAttrs(totals.dtype), {totals}, {y}})};
    narrow.inputs[0].argument = totalsArgument;
    narrow.outputs[0].argument = 2;
    addStep(routine, narrow, target);
  }
  return routine;
}

Routine generateAssign(const Call& call, const Target& target, bool /*deterministic*/) {
  const auto axis = static_cast<int>(call.attrs.integer("axis"));
  const Dims& shape = call.inputs[2].shape;
  const int threads = std::min(mapThreads, target.threads);
  Routine routine(call);
  routine.steps.push_back({fmt::format("const u64 i = (u64)BLOCK * THREADS + THREAD, row = i / {1};\n"
                                       "if (i >= {2}) return;\n"
                                       "const u64 place = ((GLOBAL i64*)ARGUMENT(1))[row % {3}];\n"
                                       "if (place >= {4}) return;\n"
                                       "((GLOBAL {0}*)ARGUMENT(3))[(row / {3} * {4} + place) * {1} + i % "
                                       "{1}] = ((GLOBAL {0}*)ARGUMENT(2))[i];\n",
                                       toString(call.outputs[0].dtype), denseStrides(shape)[axis],
                                       shape.count(), shape[axis], call.outputs[0].shape[axis]),
                           divideUp(shape.count(), threads), threads});
  return routine;
}

}  // namespace

std::vector<Generator> indexGenerators() {
  const auto any = [](Call&, const Target&) { return true; };
  return {{&gatherOp, any, generateGather, true},
          {&assignOp, any, generateAssign},
          {&scatterAddOp, claimScatter, generateScatter}};
}

}  // namespace trestle::codegen
