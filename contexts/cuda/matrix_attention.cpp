// Attention on the matrix units, for heads of up to 128. A block of four warps owns 64 rows and goes
// through those of the other kind, as in attention.cpp. The gradient works out the scores twice, once for the
// queries and once for the keys. That is 7 products for cuDNN's 5, but nothing is added up in memory: it
// needs no passes to clear and narrow the sums, and gives the same bits on every run.
#include <fmt/core.h>

#include "contexts/cuda/attention.h"
#include "contexts/cuda/attention_tiles.h"
#include "contexts/cuda/tile_product.h"
#include "graph/ops/attention.h"

namespace trestle::cuda {
namespace {

// The queries' launch leaves the keys' 64 logarithms and 64 sums of dy * y for each of its tiles.
constexpr std::string_view bodyText = R"(
constexpr bool ownsKeys = MODE == KEY;
constexpr int SHARERS = ownsKeys ? HEADS / GROUPS : 1, OWNERS = HEADS / SHARERS;
constexpr int OWNED = MODE == FORWARD ? 1 : 2, QUERY_TILES = (QUERIES + 63) / 64;
extern SHARED ALIGNED(1024) char space[];
// Its own tiles, then two stages of two tiles each, and their notes.
const u32 mine = (u32)__cvta_generic_to_shared(space), stages = mine + OWNED * TILE, notes = stages + 4 * TILE;
// A head's blocks run together, the longest first. The queries' launch goes backwards, so that
// it and the next each start with the heads that are still in the cache.
const int own = (ownsKeys ? BLOCK % TILES : TILES - 1 - BLOCK % TILES) * 64;
const u32 pair = MODE == QUERY ? SAMPLES * OWNERS - 1 - BLOCK / TILES : BLOCK / TILES;
const i64 owner = pair % OWNERS, sample = pair / OWNERS;
const int length = LENGTH;
const int first = max(0, ownsKeys ? own - LATEST : own + EARLIEST) / 64 * 64;
const int end = ownsKeys ? min(QUERIES, own + 64 - EARLIEST) : min(length, own + 64 + LATEST);
const int tiles = max(0, (end - first + 63) / 64), steps = SHARERS * tiles;
const auto otherAt = [&](int step) { return first + (SHARERS == 1 ? step : step % tiles) * 64; };
const auto notesFor = [&](i64 head, int row) { return (f32*)WORKSPACE + ((sample * HEADS + head) * QUERY_TILES + row / 64) * 128; };
Rows key = KEY_ROWS(owner / (OWNERS / GROUPS)), value = VALUE_ROWS(owner / (OWNERS / GROUPS));
key.count = value.count = length;

const auto fetchStep = [&](int step) {
  if (step < steps) {
    const i64 head = owner * SHARERS + (SHARERS == 1 ? 0 : step / tiles);
    const u32 stage = (u32)step % 2;
    fetch(stages + stage * 2 * TILE, ownsKeys ? QUERY_ROWS(head) : key, otherAt(step));
    fetch(stages + stage * 2 * TILE + TILE, ownsKeys ? DY_ROWS(head) : value, otherAt(step));
    if (ownsKeys && THREAD < 32) copy(notes + stage * 512 + THREAD * 16, notesFor(head, otherAt(step)) + THREAD * 4, true);
  }
};
fetch(mine, ownsKeys ? key : QUERY_ROWS(owner), own);
if (MODE != FORWARD) fetch(mine + TILE, ownsKeys ? value : DY_ROWS(owner), own);
fetchStep(0);

// For each of the thread's two rows. Going forward, they are the largest score and the sum of the weights.
const int row = own + THREAD / 32 * 16 + THREAD % 32 / 4;
f32* const logTotals = LOG_TOTALS + (sample * HEADS + owner) * QUERIES;
const f32 minusInfinity = BITS_f32(0xff800000);
f32 shift[2] = {minusInfinity, minusInfinity}, total[2] = {};
if (MODE == QUERY) EACH(h, 2) {
  const Rows dy = DY_ROWS(owner), y = Y_ROWS(owner);
  const int at = min(row + h * 8, QUERIES - 1);
  struct ALIGNED(16) Unit { Stored e[PER_UNIT]; };
  EACH(n, (UNITS + 3) / 4) if ((n * 4 + THREAD % 4) * PER_UNIT < y.width) {
    const Unit a = ((Unit*)(dy.first + at * dy.stride))[n * 4 + THREAD % 4], b = ((Unit*)(y.first + at * y.stride))[n * 4 + THREAD % 4];
    EACH(e, PER_UNIT) total[h] += WIDEN(a.e[e]) * WIDEN(b.e[e]);
  }
  EACH(d, 2) total[h] += SHUFFLE_XOR(total[h], 1 << d);
  shift[h] = logTotals[at] * LOG2E;
  if (THREAD % 4 < 2) notesFor(owner, own)[THREAD % 4 * 64 + row + h * 8 - own] = THREAD % 4 ? total[h] : shift[h];
}

Sums sums[PANELS] = {}, valueSums[PANELS] = {};
#pragma unroll 1
for (int step = 0; step < steps; ++step) {
  arrive();
  BARRIER();
  if (!BACKGROUND) fetchStep(step + 1);
  const int other = otherAt(step);
  const u32 theirs = stages + (u32)step % 2 * 2 * TILE;
  const f32* const noted = (f32*)(space + (notes - mine) + (u32)step % 2 * 512);
  Sums weights, pulls;
  multiply(weights, mine, theirs);
  if (MODE != FORWARD) multiply(pulls, mine + TILE, theirs + TILE);
  if (BACKGROUND) fetchStep(step + 1);
  await<MODE == FORWARD ? 0 : 1>(weights);

  const auto hide = [&](f32 hidden) {
    const int firstKey = ownsKeys ? own : other, firstQuery = ownsKeys ? other : own;
    if (firstKey - firstQuery - 63 >= EARLIEST && firstKey - firstQuery + 63 <= LATEST &&
        (WHOLE || (firstKey + 64 <= length && firstQuery + 64 <= QUERIES))) return;
    EACH(i, 32) {
      const int q = ownsKeys ? other + COLUMN(i) : row + EIGHT(i) * 8, k = ownsKeys ? row + EIGHT(i) * 8 : other + COLUMN(i);
      if ((u32)(k - q - EARLIEST) > LATEST - EARLIEST || (!WHOLE && (k >= length || q >= QUERIES))) weights[i] = hidden;
    }
  };
  if (MODE == FORWARD) {
    hide(minusInfinity);
    f32 most[2] = {shift[0], shift[1]}, less[2], kept[2];
    EACH(i, 32) most[EIGHT(i)] = fmaxf(most[EIGHT(i)], weights[i]);
    EACH(h, 2) {
      EACH(d, 2) most[h] = fmaxf(most[h], SHUFFLE_XOR(most[h], 1 << d));
      // Both are rounded alike, and not fused, so that the same largest score keeps exactly all.
      less[h] = most[h] == minusInfinity ? 0 : __fmul_rn(most[h], SCALE * LOG2E);
      total[h] *= kept[h] = twoTo(__fmul_rn(shift[h], SCALE * LOG2E) - less[h]);
      shift[h] = most[h];
    }
    EACH(i, 32) {
      total[EIGHT(i)] += weights[i] = twoTo(weights[i] * (SCALE * LOG2E) - less[EIGHT(i)]);
      EACH(p, PANELS) sums[p][i] *= kept[EIGHT(i)];
    }
    mix(sums, weights, theirs + TILE);
  } else {
    EACH(i, 32) weights[i] = twoTo(weights[i] * (SCALE * LOG2E) - (ownsKeys ? noted[COLUMN(i)] : shift[EIGHT(i)]));
    hide(0);
    if (ownsKeys) mix(valueSums, weights, theirs + TILE);
    await<ownsKeys ? 1 : 0>(pulls);
    EACH(i, 32) weights[i] *= pulls[i] - (ownsKeys ? noted[64 + COLUMN(i)] : total[EIGHT(i)]);
    mix(sums, weights, theirs);
  }
  EACH(p, PANELS) { await<0>(sums[p]); if (ownsKeys) await<0>(valueSums[p]); }
}

asm volatile("cp.async.wait_all;" ::: "memory");
BARRIER();
f32 factor[2] = {SCALE, SCALE};
if (MODE == FORWARD) EACH(h, 2) {
  EACH(d, 2) total[h] += SHUFFLE_XOR(total[h], 1 << d);
  factor[h] = total[h] == 0 ? 0 : __fdividef(1, total[h]);
  if (THREAD % 4 == 0 && row + h * 8 < QUERIES) logTotals[row + h * 8] = total[h] == 0 ? 0 : shift[h] * SCALE + __logf(total[h]);
}
store(RESULT_ROWS(owner), own, space, sums, factor[0], factor[1]);
if (ownsKeys) store(LAST_RESULT_ROWS(owner), own, space + TILE, valueSums, 1, 1);
)";

constexpr int64_t tile = 64;

/// How the tiles of a call lie in shared memory.
struct Tiles {
  bool warpgroups;
  /// Of the queries and of the values, whichever is more, padded.
  int64_t width;
  int64_t bytes;

  int64_t sharedBytes(const Call& call) const { return (bytes * (call.op == &attentionOp ? 5 : 6)) + 1024; }
};

std::optional<Tiles> tilesOf(const Call& call, const codegen::Target& target) {
  const Operand& query = call.inputs[queryOf(call)];
  const auto [narrower, wider] = std::minmax({query.shape[3], call.inputs[queryOf(call) + 2].shape[3]});
  const int64_t size = byteSize(query.dtype, 1);
  if (size > 4 || wider > 2 * tile || narrower * size % 16 != 0 || wider * size % 16 != 0 ||
      Attending::of(call.attrs).scale <= 0) {
    return std::nullopt;
  }
  const bool warpgroups = target.warpgroups && size == 2 && narrower == wider && wider % tile == 0;
  const int64_t width = roundUp(wider, 16);
  const Tiles tiles{warpgroups, width, tile * ((width * size) + (warpgroups ? 0 : 16))};
  return tiles.sharedBytes(call) <= target.largestShared ? std::optional(tiles) : std::nullopt;
}

/// The launch that writes one of the call's outputs; the key's also writes the value's.
codegen::Source stepFor(const Call& call, size_t output, const Tiles& tiles, const codegen::Target& target,
                        bool tf32) {
  const Operand& result = call.outputs[output];
  const int64_t count = divideUp(result.shape[2], tile);
  const int64_t shared = tiles.sharedBytes(call);
  // While one block works on its scores, the others keep the matrix units busy.
  const int64_t registers = (call.op == &attentionOp ? 64 : 96) + (tiles.warpgroups ? 0 : 32) +
                            (output == 1 ? tiles.width + 8 : tiles.width / 2);
  const int64_t resident =
      std::min((target.largestShared + 1024) / (shared + 1024), std::max<int64_t>(512 / registers, 2));
  const size_t query = queryOf(call);
  const bool whole = call.inputs.size() == query + 3 && call.inputs[query].shape[2] % tile == 0 &&
                     call.inputs[query + 1].shape[2] % tile == 0;
  return {
      .body = std::string(bodyText),
      .blocks = result.shape[0] * result.shape[1] * count,
      .threads = 128,
      .sharedBytes = shared,
      .functions = fmt::format(
          "{}#define TYPE \"{}\"\nconstexpr int WIDTH = {}, TILE = {}, TILES = {}, RESIDENT = {};\n"
          "constexpr bool WHOLE = {}, TF32 = {};{}{}{}",
          attentionText(call, output), result.dtype == DType::f16 ? "f16" : "bf16", tiles.width, tiles.bytes,
          count, resident, whole, tf32 && result.dtype == DType::f32, commonTilesText,
          tiles.warpgroups ? "" : tileProductText, tiles.warpgroups ? warpgroupTilesText : warpTilesText)};
}

}  // namespace

std::vector<codegen::Routine> generateMatrixAttention(const Call& call, const codegen::Target& target,
                                                      bool tf32) {
  const std::optional<Tiles> tiles = tilesOf(call, target);
  if (!tiles) return {};
  codegen::Routine routine(call);
  routine.name += tiles->warpgroups ? "_warpgroups" : "_warps";
  routine.steps.push_back(stepFor(call, 0, *tiles, target, tf32));
  if (call.op == &attentionGradOp) {
    routine.steps.push_back(stepFor(call, 1, *tiles, target, tf32));
    const Dims& shape = call.outputs[0].shape;
    routine.reserve(byteSize(DType::f32, shape[0] * shape[1] * 2 * roundUp(shape[2], tile)));
  }
  return {routine};
}

}  // namespace trestle::cuda
