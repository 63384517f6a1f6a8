#include "contexts/cuda/rules.h"

#include "contexts/codegen/generator.h"
#include "contexts/common/ordering.h"
#include "contexts/cuda/attention.h"
#include "contexts/cuda/background.h"
#include "contexts/cuda/bundle.h"
#include "contexts/cuda/cached_attention.h"
#include "contexts/cuda/cumsum.h"
#include "contexts/cuda/generated.h"
#include "contexts/cuda/nonzero.h"
#include "contexts/cuda/products.h"
#include "contexts/cuda/quantized.h"
#include "contexts/cuda/recurrence.h"
#include "contexts/cuda/rows.h"
#include "contexts/cuda/sort.h"
#include "contexts/cuda/stretch.h"
#include "contexts/cuda/thin_product.h"
#include "contexts/cuda/tiled_convolution.h"
#include "contexts/cuda/tiled_product.h"
#include "contexts/cuda/unfolded.h"
#include "contexts/cuda/winograd.h"
#include "engine/loop.h"
#include "engine/planner/bundles.h"
#include "engine/planner/product_loops.h"
#include "engine/planner/stretches.h"
#include "engine/steps.h"
#include "graph/lists.h"
#include "graph/ops/attention.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/norm.h"
#include "graph/ops/recurrence.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scaled_matmul.h"
#include "graph/ops/scan.h"
#include "graph/ops/sort.h"

namespace trestle::cuda {
namespace {

using codegen::Target;

constexpr std::array productOps{&matmulOp,
                                &conv2dOp,
                                &conv2dGradInputOp,
                                &conv2dGradFilterOp,
                                &groupedConv2dOp,
                                &groupedConv2dGradInputOp,
                                &groupedConv2dGradFilterOp};

/// An op with one generated kernel for each call.
struct Single {
  const Op* op;
  bool (*claim)(Call& call, const Target& target);
  std::optional<codegen::Routine> (*generate)(const Call& call, const Target& target);
};

constexpr std::array<Single, 6> singles{{
    {&nonzeroOp, [](Call& call, const Target&) { return claimNonzero(call); },
     [](const Call& call, const Target& target) { return std::optional(generateNonzero(call, target)); }},
    {&sortOp, [](Call& call, const Target&) { return Sorting::claim(call); },
     [](const Call& call, const Target& target) { return std::optional(generateSort(call, target)); }},
    {&cachedAttentionOp, [](Call& call, const Target&) { return claimCachedAttention(call); },
     [](const Call& call, const Target& target) {
       return std::optional(generateCachedAttention(call, target));
     }},
    {&dequantizeOp, [](Call& call, const Target&) { return claimDequantize(call); },
     [](const Call& call, const Target&) { return std::optional(generateDequantize(call)); }},
    {&storedProductOp, claimThinProduct, generateThinProduct},
    {&bundleOp, [](Call& call, const Target& target) { return generateBundle(call, target).has_value(); },
     generateBundle},
}};

/// The definition of a norm is one loop too, and takes in the sums and casts around it. With few rows, a
/// product can then take in that loop.
bool isBetterFused(const Call& call, const codegen::Target& target) {
  const Dims& shape = call.outputs[0].shape;
  if (call.op != &rmsNormOp && call.op != &rmsNormGradOp) return false;
  constexpr int64_t few = 64;
  const int64_t rows = shape.count() / shape[-1];
  return areManyRows(rows, shape[-1], target) || (call.op == &rmsNormOp && rows <= few && shape[-1] <= 8192);
}

/// A loop that is bound by memory gets several tilings to be timed, as if for larger and smaller devices.
std::vector<codegen::Routine> tilingsOf(const codegen::Generator& generator, const Call& call,
                                        const codegen::Target& target, bool deterministic) {
  constexpr int64_t large = int64_t{12} << 20;
  if (call.attrs.has("background")) return {generateInBackground(call, target)};
  std::vector routines = call.op == &loopOp ? generateRows(call, target) : std::vector<codegen::Routine>{};
  if (!routines.empty()) return routines;
  routines.push_back(generator.generate(call, target, deterministic));
  const bool isLoop =
      call.op == &mapOp || call.op == &reduceOp || call.op == &loopOp || call.op == &argExtremeOp;
  if (call.op == &mapOp || call.op == &loopOp) {
    for (const int64_t band : {32, 64, 128}) {
      const auto banded =
          bytesMoved(call) >= large / 4 ? codegen::generateInBands(call, target, band) : std::nullopt;
      if (banded) routines.push_back(*banded);
    }
  }
  if (!isLoop || bytesMoved(call) < large) return routines;
  for (const int quarters : {2, 8, 16}) {
    codegen::Target other = target;
    other.processors = std::max(target.processors * quarters / 4, 1);
    routines.push_back(generator.generate(call, other, deterministic));
  }
  return routines;
}

}  // namespace

void addRules(Context& context, const codegen::Target& target) {
  KernelFactory& factory = context.factory;
  KernelRule recurrence = steppedRecurrenceRule(context);
  recurrence.create = [target, stepped = recurrence.create](const Call& call, Stream& stream) {
    const std::optional<codegen::Routine> whole = generateRecurrence(call, target);
    return whole ? createGenerated(*whole, static_cast<CudaStream&>(stream)) : stepped(call, stream);
  };
  for (const Op* op : {&recurrenceOp, &stagedRecurrenceOp}) factory.add(*op, recurrence);
  factory.add(cumsumOp, cumsumRule());
  for (const Op* op : {&attentionOp, &attentionGradOp}) factory.add(*op, attentionRule(target));
  factory.add(
      talliedLoopOp,
      {.claim =
           [=](Call& call) { return !suitsStretch(call.attrs.dims("domain")) && claimRows(call, target); },
       .create =
           [=](const Call& call, Stream& any) {
             auto& stream = static_cast<CudaStream&>(any);
             return choose(call, generatedCandidates(generateRows(call, target), stream), stream);
           }});
  factory.add(stretchOp,
              {.claim =
                   [=](Call& call) {
                     return generateStretch(call, target, false) && generateStretch(call, target, true);
                   },
               .create =
                   [=](const Call& call, Stream& stream) {
                     return createGenerated(generateStretch(call, target, stream.options.tf32).value(),
                                            static_cast<CudaStream&>(stream));
                   }});
  for (const Single& single : singles) {
    factory.add(*single.op, {.claim = [=](Call& call) { return single.claim(call, target); },
                             .create =
                                 [=](const Call& call, Stream& stream) {
                                   return createGenerated(single.generate(call, target).value(),
                                                          static_cast<CudaStream&>(stream));
                                 },
                             .epilogues = single.op == &storedProductOp});
  }
  for (const codegen::Generator& generator : codegen::generators()) {
    factory.add(*generator.op,
                {.claim =
                     [=](Call& call) {
                       if (call.op == &loopOp && claimRows(call, target)) return true;
                       return !isBetterFused(call, target) && generator.claim(call, target);
                     },
                 .create =
                     [=](const Call& call, Stream& any) {
                       auto& stream = static_cast<CudaStream&>(any);
                       const auto routines = tilingsOf(generator, call, target, stream.options.deterministic);
                       return routines.size() == 1
                                  ? createGenerated(routines[0], stream)
                                  : choose(call, generatedCandidates(routines, stream), stream);
                     },
                 .epilogues = generator.epilogues,
                 .anyOutputLayout = generator.anyLayout});
  }
  for (const Op* op : productOps) {
    factory.add(
        *op, {.claim = claimProduct,
              .create = [](const Call& call,
                           Stream& stream) { return createProduct(call, static_cast<CudaStream&>(stream)); },
              .epilogues = true});
  }
  if (target.fp8) {
    factory.add(scaledMatmulOp, {.claim = claimScaledProduct,
                                 .create =
                                     [](const Call& call, Stream& stream) {
                                       return createScaledProduct(call, static_cast<CudaStream&>(stream));
                                     },
                                 .epilogues = true});
  }
  if (target.warpgroups) {
    factory.add(productLoopOp, {[=](Call& call) { return claimTiledProduct(call, target); },
                                [=](const Call& call, Stream& stream) {
                                  return createGenerated(generateTiledProduct(call, target),
                                                         static_cast<CudaStream&>(stream));
                                }});
  }
}

std::vector<codegen::Routine> routinesFor(const Call& call, const codegen::Target& target,
                                          bool deterministic) {
  for (const codegen::Generator& generator : codegen::generators()) {
    if (generator.op == call.op) return tilingsOf(generator, call, target, deterministic);
  }
  std::vector<codegen::Routine> routines;
  for (const Single& single : singles) {
    if (single.op == call.op) return {single.generate(call, target).value()};
  }
  if (call.op == &attentionOp || call.op == &attentionGradOp) {
    for (const bool tf32 : {false, true})
      routines = joined(routines, generateMatrixAttention(call, target, tf32));
    return joined(routines, {generateAttention(call, target)});
  }
  if (call.op == &talliedLoopOp) return generateRows(call, target);
  if (call.op == &productLoopOp) return {generateTiledProduct(call, target)};
  if (call.op == &stretchOp)
    return {generateStretch(call, target, false).value(), generateStretch(call, target, true).value()};
  if (isRecurrence(call.op)) {
    if (auto whole = generateRecurrence(call, target)) routines.push_back(*std::move(whole));
  }
  if (std::ranges::count(productOps, call.op) == 0 || call.outputs[0].shape.size() == Dims::maxRank)
    return routines;

  for (const int boldness : codegen::boldnesses)
    routines.push_back(codegen::generateProduct(call, target, boldness));
  if (isDirect(call)) return routines;
  if (call.epilogue() != nullptr) routines.push_back(codegen::generateEpilogue(call, target));
  if (call.op == &matmulOp) return routines;
  if (const auto winograd = Winograd::of(call)) routines = joined(routines, winograd->transforms);
  for (const auto& unfolded : {Unfolded::wholly(call, target), Unfolded::byRows(call, target)}) {
    if (unfolded) routines.push_back(unfolded->copies[0].routine);
  }
  return joined(routines, generateTiledConvolutions(call, target));
}

}  // namespace trestle::cuda
