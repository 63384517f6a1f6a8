#include "contexts/cuda/bundle.h"

#include <fmt/format.h>

#include "contexts/codegen/generator.h"
#include "contexts/cuda/paged_attention.h"
#include "contexts/cuda/parts.h"
#include "contexts/cuda/thin_product.h"
#include "graph/ops/cached_attention.h"

namespace trestle::cuda {
namespace {

/// Each has some of the blocks, and its own kernel's text, which sees those and its own addresses.
std::optional<codegen::Routine> generateAssignments(const Call& call, const codegen::Target& target) {
  codegen::Routine routine(call);
  if (std::cmp_greater(routine.arguments(), target.arguments)) return std::nullopt;
  const std::vector generators = codegen::indexGenerators();
  const codegen::Generator& generator = *std::ranges::find(generators, &assignOp, &codegen::Generator::op);
  codegen::Source whole{.blocks = 0};
  whole.body =
      "#undef BLOCK\n#define BLOCK (blockIdx.x - first)\n#undef ARGUMENT\n#define ARGUMENT(i) "
      "arguments.at[link##i]\n";
  for (const Part& part : partsOf(call)) {
    const codegen::Source own = generator.generate(part.call, target, true).steps.at(0);
    whole.body += fmt::format(
        "if (blockIdx.x < {}) {{\nconstexpr u32 first = {}, link1 = {}, link2 = {}, link3 = "
        "{};\n{}return;\n}}\n",
        whole.blocks + own.blocks, whole.blocks, part.links[1], part.links[2], part.links[3], own.body);
    whole.blocks += own.blocks;
    whole.threads = own.threads;
  }
  routine.name = "assignments";
  routine.steps = {whole};
  return routine;
}

}  // namespace

std::optional<codegen::Routine> generateBundle(const Call& call, const codegen::Target& target) {
  const Op* last = call.parts.back().op;
  if (last == &assignOp) return generateAssignments(call, target);
  return last == &cachedAttentionOp ? generatePagedAttention(call, target)
                                    : generateThinProduct(call, target);
}

}  // namespace trestle::cuda
