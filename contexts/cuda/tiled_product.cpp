// A block stays on its processor and works through tiles of 128 x 192. Its warps have three roles: one
// fetches the factors, eight multiply them, and six run the loop over the tile before, out of shared memory.
// So the loop's arithmetic and its traffic hide behind the matrix units. Two blocks, one above the other,
// form a cluster and fetch the right factor once between them.
#include "contexts/cuda/tiled_product.h"

#include "contexts/common/gemm.h"
#include "contexts/cuda/patch_loop.h"
#include "contexts/cuda/wgmma.h"
#include "graph/error.h"
#include "graph/ops/scaled_matmul.h"

namespace trestle::cuda {
namespace {

constexpr int64_t tileRows = 128;
/// The widest whose sums leave registers for sixteen warps.
constexpr int64_t tileColumns = 192;
/// Of the finished tile in shared memory. The gap spreads its rows over the banks.
constexpr int64_t pitch = tileColumns + 8;
constexpr int64_t stages = 4;
constexpr int64_t loopWarps = 6;
/// Factors arrive in boxes of 64 lines of this many bytes.
constexpr int64_t lineBytes = 128;
constexpr int64_t stageBytes = (tileRows + tileColumns) * lineBytes;
constexpr int64_t sharedBytes = (stages * stageBytes) + (tileRows * pitch * 2) + 1024;

constexpr std::string_view functionsText = R"(
INLINE void awaitPhase(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" :: "r"(barrier), "r"(parity) : "memory");
}
// For a whole warp.
INLINE void arrive(u32 barrier) {
  __syncwarp();
  if (THREAD % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}
INLINE void arriveInBoth(u32 barrier) {
  if (THREAD % 32 < 2) asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" :: "r"(barrier), "r"(THREAD % 32) : "memory");
}
template <bool alongDepth, bool forBoth> INLINE void fetch(u32 to, const TensorMap& map, u32 line, u32 depth, u32 barrier) {
  const u32 x = alongDepth ? depth : line, y = alongDepth ? line : depth;
  if (forBoth) asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" :: "r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"((unsigned short)3) : "memory");
  else asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" :: "r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier) : "memory");
}
// A quarter of a stage's depth: where it starts, the gaps between boxes and between runs of 8 lines, and that
// the lines' units are reordered.
template <bool alongDepth> INLINE u64 describe(u32 address, int quarter) {
  return (address + quarter * (alongDepth ? 32 : 2048)) / 16 % 16384 | 512ull << 16 | 64ull << 32 | 1ull << 62;
}
)";

constexpr std::string_view multiplyingText = R"(
extern __shared__ ALIGNED(1024) u8 memory[];
constexpr u32 BOX = 8192, STAGE = 5 * BOX;
T* const finished = (T*)(memory + STAGES * STAGE);
const u32 ring = (u32)__cvta_generic_to_shared(memory), filled = ring + STAGES * STAGE + 128 * PITCH * 2;
const u32 emptied = filled + 8 * STAGES, ready = emptied + 8 * STAGES, taken = ready + 8;
const u32 warp = __shfl_sync(~0u, THREAD / 32, 0), lane = THREAD % 32, rank = BLOCK % 2;
if (THREAD < 2 * STAGES + 2) {
  const u32 count = THREAD < STAGES ? 1 : THREAD < 2 * STAGES ? 16 : THREAD == 2 * STAGES ? 8 : 6;
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" :: "r"(filled + 8 * THREAD), "r"(count) : "memory");
}
asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
// Pairs of tiles go in bands, down each band first, so that those in progress share their factors in the cache.
const auto cornerOf = [&](u32 pair) {
  const u32 first = pair / (4 * ACROSS) * 4, rest = pair % (4 * ACROSS), height = min(4u, DOWN - first);
  return make_uint2(((first + rest % height) * 2 + rank) * 128, rest / height * 192);
};
#define EACH_TILE for (u32 pair = BLOCK / 2, phase = 0; pair < DOWN * ACROSS; pair += gridDim.x / 2, phase ^= 1)

if (warp == 14) {
  u32 turn = 0, isElected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(isElected));
  if (!isElected) return;
  EACH_TILE {
    const uint2 corner = cornerOf(pair);
#pragma unroll 1
    for (u32 step = 0; step < STEPS; ++step, ++turn) {
      const u32 to = ring + turn % STAGES * STAGE, barrier = filled + turn % STAGES * 8;
      awaitPhase(emptied + turn % STAGES * 8, turn / STAGES % 2 ^ 1);
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "n"(STAGE) : "memory");
      for (int box = 0; box < 2; ++box) fetch<A_ALONG, false>(to + box * BOX, maps.at[0], corner.x + box * 64, step * DEPTH, barrier);
      for (u32 box = 0; box < 3; ++box) if (box % 2 == rank) fetch<B_ALONG, true>(to + (2 + box) * BOX, maps.at[1], corner.y + box * 64, step * DEPTH, barrier);
    }
  }
  // The other block must not signal to one that has gone.
  for (int last = 0; last < STAGES; ++last, ++turn) awaitPhase(emptied + turn % STAGES * 8, turn / STAGES % 2 ^ 1);
} else if (warp < 8) {
  const f32 scale = SCALE;
  f32 d[96];
  u32 turn = 0;
  EACH_TILE {
#pragma unroll 1
    for (u32 step = 0; step < STEPS; ++step, ++turn) {
      const u32 stage = ring + turn % STAGES * STAGE;
      awaitPhase(filled + turn % STAGES * 8, turn / STAGES % 2);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int k = 0; k < 4; ++k) MULTIPLY(describe<A_ALONG>(stage + warp / 4 * BOX, k), describe<B_ALONG>(stage + 2 * BOX, k), step + k);
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (step > 0) arriveInBoth(emptied + (turn - 1) % STAGES * 8);
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory");
    arriveInBoth(emptied + (turn - 1) % STAGES * 8);
    awaitPhase(taken, phase ^ 1);
#pragma unroll
    for (int j = 0; j < 24; j += 2) {
      u32 pairs[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) pairs[k] = PAIR(d[j * 4 + k * 2] * scale, d[j * 4 + k * 2 + 1] * scale);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :: "r"(ring + STAGES * STAGE + ((warp * 16 + lane % 16) * PITCH + (j + lane / 16) * 8) * 2),
                      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
    arrive(ready);
  }
}
)";

codegen::TiledMatrix tiledFactor(int argument, DType dtype, bool alongDepth, int64_t lines, int64_t depth,
                                 int64_t leading) {
  return {argument, dtype, alongDepth ? Dims{lines, depth} : Dims{depth, lines}, leading,
          Dims{64, lineBytes / byteSize(dtype, 1)}};
}

std::string_view nameInPtx(DType dtype) { return isFp8(dtype) ? toString(dtype).substr(2) : toString(dtype); }

}  // namespace

bool claimTiledProduct(const Call& call, const codegen::Target& target) {
  const Call& product = call.parts[0];
  const int64_t bytes = byteSize(product.inputs[0].dtype, 1);
  const auto hasLines = [](const Operand& x) {
    return x.strides[-1] == 1 ? x.strides[-2] >= x.shape[-1]
                              : x.strides[-2] == 1 && x.strides[-1] >= x.shape[-2];
  };
  if (bytes > 2 || !hasLines(product.inputs[0]) || !hasLines(product.inputs[1])) return false;
  const Gemm gemm(product);
  const bool isAligned = (gemm.a.leading * bytes | gemm.b.leading * bytes | product.inputs[0].alignment |
                          product.inputs[1].alignment) %
                             16 ==
                         0;
  // It must keep the processors busy. Beside a deep product the loop hardly counts, and its sums of 8-bit
  // products would lose digits.
  const int64_t pairs = divideUp(gemm.m, 2 * tileRows) * divideUp(gemm.n, tileColumns);
  const int64_t room = divideUp(pairs, target.processors / 2) * target.processors * tileRows * tileColumns;
  constexpr int64_t deepest = 4096;
  return gemm.batch.count() == 1 && isAligned && gemm.m * gemm.n * 5 >= room * 4 && gemm.k <= deepest &&
         std::max(gemm.m, gemm.n) < INT32_MAX / 2 && pairs < INT32_MAX / 2 && PatchLoop::fits(call.parts[1]);
}

codegen::Routine generateTiledProduct(const Call& call, const codegen::Target& target) {
  const Call& product = call.parts[0];
  const Gemm gemm(product);
  const DType left = product.inputs[0].dtype;
  const DType right = product.inputs[1].dtype;
  const int64_t depth = lineBytes / byteSize(left, 1);
  const int64_t down = divideUp(gemm.m, 2 * tileRows);
  const int64_t across = divideUp(gemm.n, tileColumns);
  const int64_t blocks = 2 * std::min<int64_t>(target.processors / 2, down * across);

  codegen::Routine routine(call);
  codegen::Code code;
  const int64_t number = call.attrs.integer("product");
  std::vector<codegen::Access> inputs;
  for (int argument = static_cast<int>(product.inputs.size()); const Operand& input : call.parts[1].inputs) {
    const bool isProduct = std::ssize(inputs) == number;
    inputs.push_back(
        {input.dtype,
         isProduct ? Dims{pitch, 1} : broadcastStrides(input.shape, input.strides, {gemm.m, gemm.n}),
         input.alignment, isProduct ? -1 : argument++});
  }
  PatchLoop loop(call.parts[1], inputs, blocks * loopWarps, routine, code);

  code.line("typedef {0} T;\n#define PAIR word_{0}", toString(product.outputs[0].dtype));
  code.line(
      "constexpr u32 M = {}, N = {}, DOWN = {}, ACROSS = {}, STEPS = {}, DEPTH = {}, STAGES = {}, PITCH = "
      "{};",
      gemm.m, gemm.n, down, across, divideUp(gemm.k, depth), depth, stages, pitch);
  code.line("constexpr bool A_ALONG = {}, B_ALONG = {};", !gemm.a.transposed, gemm.b.transposed);
  code.line("#define SCALE {}", isFp8(left) ? "*(f32*)ARGUMENT(2) * *(f32*)ARGUMENT(3)" : "1");
  defineWgmma(code, tileColumns, fmt::format("k{}.f32.{}.{}", depth / 4, nameInPtx(left), nameInPtx(right)),
              isFp8(left) ? "" : fmt::format(", {:d}, {:d}", gemm.a.transposed, !gemm.b.transposed));
  code.text += multiplyingText;

  code.open("if (warp >= 8 && warp < 14)");
  const Dims patch = loop.patch();
  code.line(
      "const auto patchOf = [&](u32 pair) {{\n"
      "const uint2 corner = pair < DOWN * ACROSS ? cornerOf(pair) : make_uint2(M, 0);\n"
      "return make_uint2(corner.x + (warp - 8) / {0} * {1}, corner.y + (warp - 8) % {0} * {2}); }};",
      tileColumns / patch[1], patch[0], patch[1]);
  code.line("uint2 next = patchOf(BLOCK / 2);");
  loop.begin("next");
  code.open("EACH_TILE");
  code.line("const uint2 own = next;\nnext = patchOf(pair + gridDim.x / 2);");
  code.line("T* const in{} = finished - (sidx)((idx)(own.x / 128 * 128) * PITCH + own.y / 192 * 192);",
            number);
  code.line("awaitPhase(ready, phase);");
  loop.run("own", "next", "arrive(taken);");
  code.close();
  loop.end(fmt::format("BLOCK * {} + warp - 8", loopWarps));
  code.close();

  routine.steps.push_back(
      {.body = code.text,
       .blocks = blocks,
       .threads = 512,
       .cluster = 2,
       .sharedBytes = sharedBytes,
       .functions = std::string(functionsText) + PatchLoop::functions,
       .matrices = {tiledFactor(0, left, !gemm.a.transposed, gemm.m, gemm.k, gemm.a.leading),
                    tiledFactor(1, right, gemm.b.transposed, gemm.n, gemm.k, gemm.b.leading)}});
  loop.addTotals(target);
  return routine;
}

}  // namespace trestle::cuda
