// A block for each query. A warp takes 32 keys at a time, with a lane for each while it scores them and for
// some columns while it adds up their values. At the end the warps' sums are brought to one scale and added.
#include "contexts/cuda/cached_attention.h"

#include <fmt/format.h>

#include <numeric>

#include "contexts/cuda/paged_attention.h"
#include "contexts/cuda/parts.h"

namespace trestle::cuda {
namespace {

constexpr int64_t widestHead = 512;

constexpr std::string_view body = R"(
constexpr u32 WARPS = THREADS / 32, COLUMNS = (E + 31) / 32;
struct __align__(sizeof(T) * PIECE) Piece { T e[PIECE]; };
__shared__ f32 query[D], sums[WARPS][E], largests[WARPS], totals[WARPS];
const u32 lane = THREAD % 32, warp = THREAD / 32;
const i64 row = BLOCK % QUERIES, head = BLOCK / QUERIES % HEADS, sample = BLOCK / QUERIES / HEADS;
const i64 group = head / (HEADS / GROUPS);
const f32 nothing = BITS_f32(0xff800000u);
for (u32 i = THREAD; i < D; i += THREADS) query[i] = WIDE(AT0(T, sample, head, row)[i]) * SCALE;
const i64 length = min(max(*AT6(i64, sample, 0, 0), 0ll), CAPACITY), end = length + row + 1;
__syncthreads();

f32 largest = nothing, total = 0, sum[COLUMNS] = {};
for (i64 first = max(end - WINDOW, 0ll) + warp * 32; first < end; first += THREADS) {
  // A lane with no key reads the query's own, and gives it no weight.
  const i64 place = min(first + lane, end - 1);
  const i64 page = place < length ? *AT5(i64, sample, place / PAGE_ROWS, 0) : -1;
  const bool cached = page >= 0 && page < PAGES, seen = first + lane < end && (cached || place >= length);
  const i64 fresh = place < length ? row : place - length;
  const T* const key = cached ? AT3(T, page, group, place % PAGE_ROWS) : AT1(T, sample, group, fresh);
  const T* const value = cached ? AT4(T, page, group, place % PAGE_ROWS) : AT2(T, sample, group, fresh);
  f32 score = 0;
#pragma unroll 16
  for (u32 i = 0; i < D; i += PIECE) {
    const Piece piece = *(const Piece*)(key + i);
#pragma unroll
    for (u32 k = 0; k < PIECE; ++k) score += WIDE(piece.e[k]) * query[i + k];
  }
  if (!seen) score = nothing;
  f32 most = fmaxf(largest, score);
  for (int distance = 1; distance < 32; distance *= 2) most = fmaxf(most, SHUFFLE_XOR(most, distance));
  const f32 weight = seen ? expf(score - most) : 0, shrink = largest == most ? 1 : expf(largest - most);
  largest = most;
  total = total * shrink + weight;
#pragma unroll
  for (u32 c = 0; c < COLUMNS; ++c) sum[c] *= shrink;
#pragma unroll
  for (int other = 0; other < 32; ++other) {
    const T* const theirs = (const T*)__shfl_sync(~0u, (u64)value, other);
    const f32 share = __shfl_sync(~0u, weight, other);
#pragma unroll
    for (u32 c = 0; c < COLUMNS; ++c) sum[c] += share * WIDE(__ldg(theirs + min(c * 32 + lane, (u32)E - 1)));
  }
}

for (int distance = 1; distance < 32; distance *= 2) total += SHUFFLE_XOR(total, distance);
if (lane == 0) largests[warp] = largest, totals[warp] = total;
#pragma unroll
for (u32 c = 0; c < COLUMNS; ++c) if (c * 32 + lane < E) sums[warp][c * 32 + lane] = sum[c];
__syncthreads();
for (u32 i = THREAD; i < E; i += THREADS) {
  f32 above = 0, below = 0;
  for (u32 w = 0; w < WARPS; ++w) largest = fmaxf(largest, largests[w]);
  for (u32 w = 0; w < WARPS; ++w) {
    const f32 share = expf(largests[w] - largest);
    above += share * sums[w][i];
    below += share * totals[w];
  }
  const f32 result = above / below;
  AT7(T, sample, head, row)[i] = NARROW_RESULT;
}
)";

int64_t capacityOf(const Call& call) { return call.inputs[5].shape[1] * call.inputs[3].shape[2]; }

/// The most keys that a query sees.
int64_t reachOf(const Call& call) {
  const int64_t window = call.attrs.integer("window");
  return std::min(window > 0 ? window : INT64_MAX, capacityOf(call) + call.outputs[0].shape[2]);
}

}  // namespace

bool claimCachedAttention(Call& call) {
  const Dims& shape = call.outputs[0].shape;
  if (call.outputs[0].dtype == DType::f64 || std::max(call.inputs[0].shape[3], shape[3]) > widestHead ||
      shape.slice(0, 3).count() > INT32_MAX)
    return false;
  for (Operand& input : call.inputs) {
    if (input.shape.size() == 4 && input.strides[3] != 1 && input.shape[3] > 1) input.require(allAxes(4));
  }
  call.outputs[0].require({0, 2, 1, 3});
  return true;
}

std::string cachedAttentionTerms(const Call& call, const std::vector<std::string>& addresses) {
  const Operand& y = call.outputs[0];
  const Dims& cache = call.inputs[3].shape;
  std::string text = fmt::format(
      "typedef {} T;\n#define SCALE {}\n#define WIDE(x) {}\n#define NARROW_RESULT {}\n"
      "constexpr i64 HEADS = {}, QUERIES = {}, E = {}, PAGES = {}, GROUPS = {}, PAGE_ROWS = {}, D = {}, "
      "CAPACITY = {}, WINDOW = {};\n",
      toString(y.dtype), codegen::constantText({call.attrs.real("scale")}, DType::f32),
      codegen::widened("x", y.dtype), codegen::narrowed("result", DType::f32, y.dtype), y.shape[1],
      y.shape[2], y.shape[3], cache[0], cache[1], cache[2], cache[3], capacityOf(call), reachOf(call));
  for (size_t i = 0; i <= call.inputs.size(); ++i) {
    const Dims& strides = (i < call.inputs.size() ? call.inputs[i] : y).strides;
    const auto stride = [&](int axis) { return axis < strides.size() ? strides[axis] : 0; };
    text += fmt::format("#define AT{}(type, a, b, c) ((type*){} + (a) * {}ll + (b) * {}ll + (c) * {}ll)\n", i,
                        addresses[i], stride(0), stride(1), stride(2));
  }
  return text;
}

codegen::Routine generateCachedAttention(const Call& call, const codegen::Target& target) {
  if (auto paged = generatePagedAttention(call, target)) return *std::move(paged);
  const Operand& y = call.outputs[0];
  const int64_t size = byteSize(y.dtype, 1);
  int64_t piece = std::gcd(16 / size, call.inputs[3].shape[3]);
  for (const Operand* keys : {&call.inputs[1], &call.inputs[3]}) {
    piece = std::gcd(piece, keys->alignment / size);
    for (const int axis : {0, 1, 2})
      piece = keys->shape[axis] > 1 ? std::gcd(piece, keys->strides[axis]) : piece;
  }
  // Few queries need many warps each to keep the device busy.
  const int64_t blocks = y.shape.slice(0, 3).count();
  const int64_t warps = std::min<int64_t>(divideUp(reachOf(call), 32), blocks < 256 ? 16 : 4);
  codegen::Routine routine(call);
  routine.steps.push_back({.body = fmt::format("constexpr i64 PIECE = {};{}", piece, body),
                           .blocks = blocks,
                           .threads = static_cast<int>(warps * 32),
                           .functions = cachedAttentionTerms(call, addressesOf(partsOf(call)[0], routine))});
  return routine;
}

}  // namespace trestle::cuda
