#include <fmt/core.h>

#include "contexts/codegen/generator.h"
#include "contexts/codegen/writer.h"
#include "contexts/common/ordering.h"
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
