#include <fmt/core.h>

#include "contexts/codegen/generator.h"
#include "contexts/codegen/writer.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"

namespace trestle::codegen {
namespace {

bool claimAny(Call& /*call*/, const Target& /*target*/) { return true; }

bool claimLoop(Call& call, const Target& target) {
  const Nest nest{Loop(call)};
  const Tiling tiling = tileLoop(nest, target);
  return !isStarved(nest, tiling, target) && sharedBytes(nest, tiling, target) <= target.sharedBytes;
}

Routine generateLoop(const Call& call, const Target& target, bool /*deterministic*/) {
  const Loop loop(call);
  const Nest nest(loop);
  const Tiling tiling = tileLoop(nest, target);
  Routine routine(call);
  routine.name = !loop.reduces() ? "map" : fmt::format("{}_loop", tiling.rowsAdjacent ? "column" : "row");
  addStep(routine, nest, tiling, target);
  return routine;
}

/// A call to argExtremeOp as a loop of one pass, on the same addresses, where its definition's two would be
/// slower. It takes the maximum of an i64 that has the element's order above and its place below.
std::optional<Call> extremeInOnePass(const Call& call) {
  constexpr int64_t shortest = 512;
  Operand x = call.inputs[0];
  const int64_t axis = call.attrs.integer("axis");
  if (x.dtype != DType::f32 || x.shape[axis] < shortest || x.shape[axis] > int64_t{UINT32_MAX})
    return std::nullopt;
  x.dtype = DType::u32;

  ExprBuilder builder;
  const Scalar bits = builder.input(0, x.dtype);
  const Scalar size = bits & INT32_MAX;
  const Scalar isAway = call.attrs.integer("largest") != 0 ? size < bits : equal(size, bits);
  const Scalar order =
      select(size > std::bit_cast<uint32_t>(HUGE_VALF), INT32_MAX, select(isAway, -size, size));
  const Scalar place = position(Dims::filled(x.shape.size(), 0).with(axis, 1));
  const Scalar best = builder.reduce(Prim::maximum, (order.to(DType::i64) << 32) - place);
  return Call{&loopOp,
              {{"body", std::make_shared<const Expr>(builder.finish({-best & UINT32_MAX}).expr)},
               {"domain", x.shape},
               {"axes", Dims{axis}}},
              {x},
              call.outputs};
}

bool claimExtreme(Call& call, const Target& /*target*/) { return extremeInOnePass(call).has_value(); }

Routine generateExtreme(const Call& call, const Target& target, bool deterministic) {
  return generateLoop(extremeInOnePass(call).value(), target, deterministic);
}

bool claimTogether(Call& call, const Target& target) {
  return std::cmp_less_equal(Routine(call).arguments(), target.arguments);
}

Routine generateTogether(const Call& call, const Target& target, bool /*deterministic*/) {
  std::vector<Nest> maps;
  for (const Call& part : call.parts) maps.emplace_back(Loop(part));
  Routine routine(call);
  addMaps(routine, maps, target);
  return routine;
}

}  // namespace

std::optional<Routine> generateInBands(const Call& call, const Target& target, int64_t band) {
  const Loop loop(call);
  Nest nest(loop);
  const auto isTurned = [](const Access& x) { return x.strides[-1] > 1 && x.strides.contains(1); };
  if (loop.reduces() || nest.shape.size() == Dims::maxRank || nest.shape[-1] % band != 0 ||
      nest.shape[-1] == band ||
      (std::ranges::none_of(nest.inputs, isTurned) && std::ranges::none_of(nest.outputs, isTurned))) {
    return std::nullopt;
  }
  const auto prepend = [](Dims& dims, int64_t first) {
    Dims longer{first};
    for (const int64_t entry : dims) longer.push_back(entry);
    dims = longer;
  };
  for (auto* accesses : {&nest.inputs, &nest.outputs}) {
    for (Access& access : *accesses) prepend(access.strides, access.strides[-1] * band);
  }
  for (Dims& weights : nest.body.positions) prepend(weights, weights[-1] * band);
  prepend(nest.shape, nest.shape[-1] / band);
  nest.shape[-1] = band;
  prepend(nest.reduced, 1);
  Routine routine(call);
  routine.name = "map";
  addStep(routine, nest, target);
  return routine;
}

Routine generateCopy(const Operand& from, const Operand& to, const Target& target) {
  return generateLoop({&mapOp, copyAttrs(from.dtype), {from}, {to}}, target, true);
}

std::vector<Generator> generators() {
  std::vector<Generator> all{{&mapOp, claimAny, generateLoop},
                             {&reduceOp, claimAny, generateLoop},
                             {&loopOp, claimLoop, generateLoop},
                             {&argExtremeOp, claimExtreme, generateExtreme},
                             {&togetherOp, claimTogether, generateTogether}};
  for (const auto& more : {poolGenerators(), indexGenerators(), rmsNormGenerators()})
    all.insert(all.end(), more.begin(), more.end());
  return all;
}

}  // namespace trestle::codegen
