// Each warp has a stretch of the flags. One launch counts those that are set; in the next, a warp adds up the
// counts before its own, and writes its positions from there.
#include "contexts/cuda/nonzero.h"

#include <fmt/core.h>

namespace trestle::cuda {
namespace {

constexpr std::string_view body = R"(
const u32 lane = THREAD % 32, warp = (BLOCK * THREADS + THREAD) / 32;
u64* const counts = (u64*)ARGUMENT(2);
u64 found = 0;
if (WRITES) {
#pragma unroll 8
  for (u32 other = lane; other < warp; other += 32) found += counts[other];
  for (int distance = 1; distance < 32; distance *= 2) found += SHUFFLE_XOR(found, distance);
}
for (u64 at = warp * STRETCH + lane; at - lane < (warp + 1) * STRETCH && at - lane < LENGTH; at += 512) {
  u8 flags[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) flags[j] = at + j * 32 < LENGTH ? ((const u8*)ARGUMENT(0))[at + j * 32] : 0;
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const u32 set = __ballot_sync(~0u, flags[j]);
    const u64 to = found + __popc(set & ((1u << lane) - 1));
    if (WRITES && flags[j] && to < COUNT) ((i64*)ARGUMENT(1))[to] = at + j * 32;
    found += __popc(set);
  }
}
if (!WRITES) counts[warp] = found;
)";

}  // namespace

bool claimNonzero(Call& call) {
  if (!call.inputs[0].isDense()) call.inputs[0].require({0});
  return true;
}

codegen::Routine generateNonzero(const Call& call, const codegen::Target& target) {
  constexpr int64_t warpsInBlock = 4;
  constexpr int64_t round = 512;
  const int64_t length = call.inputs[0].shape[0];
  const int64_t stretch = divideUp(length, target.processors * round * 32) * round;
  const int64_t blocks = divideUp(length, stretch * warpsInBlock);
  codegen::Routine routine(call);
  routine.reserve(byteSize(DType::i64, blocks * warpsInBlock));
  for (const int writes : {0, 1}) {
    routine.steps.push_back(
        {fmt::format("constexpr u64 LENGTH = {}, COUNT = {}, STRETCH = {}, WRITES = {};{}", length,
                     call.outputs[0].shape[0], stretch, writes, body),
         blocks, warpsInBlock * 32});
  }
  return routine;
}

}  // namespace trestle::cuda
