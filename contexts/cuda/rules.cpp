#include "contexts/cuda/rules.h"

#include "contexts/codegen/generator.h"
#include "contexts/cuda/generated.h"
#include "contexts/cuda/products.h"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"

namespace trestle::cuda {

void addRules(KernelFactory& factory, const codegen::Target& target) {
  for (const codegen::Generator& generator : codegen::generators()) {
    factory.add(*generator.op, {.claim = [=](Call& call) { return generator.claim(call, target); },
                                .create =
                                    [=](const Call& call, Stream& stream) {
                                      return createGenerated(
                                          generator.generate(call, target, stream.options.deterministic),
                                          static_cast<CudaStream&>(stream));
                                    },
                                .epilogues = generator.epilogues,
                                .anyOutputLayout = generator.anyLayout});
  }
  for (const Op* op : {&matmulOp, &conv2dOp, &conv2dGradInputOp, &conv2dGradFilterOp}) {
    factory.add(
        *op, {.claim = claimProduct,
              .create = [](const Call& call,
                           Stream& stream) { return createProduct(call, static_cast<CudaStream&>(stream)); },
              .epilogues = true});
  }
}

std::vector<codegen::Routine> routinesFor(const Call& call, const codegen::Target& target,
                                          bool deterministic) {
  for (const codegen::Generator& generator : codegen::generators()) {
    if (generator.op == call.op) return {generator.generate(call, target, deterministic)};
  }
  std::vector<codegen::Routine> routines;
  if (call.outputs[0].shape.size() == Dims::maxRank) return routines;

  for (const int boldness : codegen::boldnesses)
    routines.push_back(codegen::generateProduct(call, target, boldness));
  if (call.epilogue() != nullptr && !isDirect(call))
    routines.push_back(codegen::generateEpilogue(call, target));
  return routines;
}

}  // namespace trestle::cuda
