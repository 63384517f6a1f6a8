// Attention on Hopper's matrix units, for heads of 64 or 128. A block of four warps owns 64 rows and goes
// through those of the other kind, as in attention.cpp. The gradient works out the scores twice, once for the
// queries and once for the keys. That is 7 products for cuDNN's 5, but nothing is added up in memory: it
// needs no passes to clear and narrow the sums, and gives the same bits on every run.
#include <fmt/core.h>

#include "contexts/cuda/attention.h"
#include "graph/ops/attention.h"

namespace trestle::cuda {
namespace {

// In shared memory a tile is one or two panels of 64 x 64, each row's 16-byte units reordered as wgmma wants.
// In registers, element i of a thread is in row EIGHT(i) * 8 + lane / 4 of its warp's 16, and in COLUMN(i).
constexpr std::string_view functionsText = R"(
#undef KERNEL
#define KERNEL KERNEL_FOR(RESIDENT)
constexpr u32 PANEL = 8192, TILE = PANELS * PANEL;
constexpr f32 LOG2E = 1.44269504f;
#define EIGHT(i) ((i) / 2 % 2)
#define COLUMN(i) ((i) / 4 * 8 + (i) % 2 + THREAD % 4 * 2)
#define EACH(i, n) UNROLL for (int i = 0; i < n; ++i)
typedef f32 Sums[32];
#define SUMS4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS(d) SUMS4(d, 0), SUMS4(d, 4), SUMS4(d, 8), SUMS4(d, 12), SUMS4(d, 16), SUMS4(d, 20), SUMS4(d, 24), SUMS4(d, 28)
#define WGMMA(adds) "{ .reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE \
  " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
INLINE u64 described(u32 address) { return (u64)0x40000040 << 32 | (address / 16 + (64 << 16)); }
INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await(Sums& d) { asm volatile("wgmma.wait_group.sync.aligned %32;" : SUMS(d) : "n"(pending) : "memory"); }
INLINE u32 packed(f32 a, f32 b) { u32 y; asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(y) : "f"(b), "f"(a)); return y; }

// Starts d = a x the transpose of b.
INLINE void multiply(Sums& d, u32 a, u32 b) {
  begin();
  EACH(k, 4 * PANELS) {
    const u32 along = k / 4 * PANEL + k % 4 * 32;
    asm volatile(WGMMA("%34") "%32, %33, p, 1, 1, 0, 0; }" : SUMS(d) : "l"(described(a + along)), "l"(described(b + along)), "r"(k));
  }
  commit();
}
// Starts d += weights x m.
INLINE void mix(Sums (&d)[PANELS], const Sums& weights, u32 m) {
  u32 a[16];
  EACH(i, 16) a[i] = packed(weights[2 * i], weights[2 * i + 1]);
  EACH(i, 16) asm volatile("" : "+r"(a[i]));
  EACH(p, PANELS) asm volatile("" : SUMS(d[p]));
  begin();
  EACH(k, 4) EACH(p, PANELS) {
    asm volatile(WGMMA("1") "{%32,%33,%34,%35}, %36, p, 1, 1, 1; }" : SUMS(d[p])
                 : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]), "l"(described(m + p * PANEL + k * 2048)));
  }
  commit();
}

INLINE u32 placeOf(u32 row, u32 unit) { return unit / 8 * PANEL + row * 128 + (unit ^ row) % 8 * 16; }
INLINE void copy(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
// Rows past the end are zeros.
INLINE void fetch(u32 to, Rows from, int first) {
  constexpr u32 units = 8 * PANELS, step = THREADS / units;
  const u32 row = THREAD / units, unit = THREAD % units;
  const Stored* const start = from.first + (first + row) * from.stride + unit * 8;
  EACH(n, 64 / step) {
    const bool exists = WHOLE || first + row + n * step < from.count;
    copy(to + placeOf(row, unit) + n * step * 128, exists ? start + n * step * from.stride : from.first, exists);
  }
}
// A warp's 16 rows go through shared memory, to leave it in whole lines.
INLINE void store(Rows to, int first, char* tile, const Sums (&d)[PANELS], f32 upper, f32 lower) {
  const u32 top = THREAD / 32 * 16, lane = THREAD % 32;
  EACH(p, PANELS) UNROLL for (int i = 0; i < 32; i += 2) {
    const f32 factor = EIGHT(i) ? lower : upper;
    *(u32*)(tile + placeOf(top + EIGHT(i) * 8 + lane / 4, p * 8 + i / 4) + lane % 4 * 4) = packed(d[p][i] * factor, d[p][i + 1] * factor);
  }
  __syncwarp();
  EACH(n, 4 * PANELS) {
    const u32 row = top + (n * 32 + lane) / (8 * PANELS), unit = lane % (8 * PANELS);
    if (first + row < to.count) *(int4*)(to.first + (first + row) * to.stride + unit * 8) = *(int4*)(tile + placeOf(row, unit));
  }
}
)";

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
  struct ALIGNED(16) Unit { Stored e[8]; };
  EACH(n, 2 * PANELS) {
    const Unit a = ((Unit*)(dy.first + at * dy.stride))[n * 4 + THREAD % 4], b = ((Unit*)(y.first + at * y.stride))[n * 4 + THREAD % 4];
    EACH(e, 8) total[h] += WIDEN(a.e[e]) * WIDEN(b.e[e]);
  }
  EACH(d, 2) total[h] += SHUFFLE_XOR(total[h], 1 << d);
  shift[h] = logTotals[at] * LOG2E;
  if (THREAD % 4 < 2) notesFor(owner, own)[THREAD % 4 * 64 + row + h * 8 - own] = THREAD % 4 ? total[h] : shift[h];
}

Sums sums[PANELS] = {}, valueSums[PANELS] = {};
#pragma unroll 1
for (int step = 0; step < steps; ++step) {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
  BARRIER();
  const int other = otherAt(step);
  const u32 theirs = stages + (u32)step % 2 * 2 * TILE;
  const f32* const noted = (f32*)(space + (notes - mine) + (u32)step % 2 * 512);
  Sums weights, pulls;
  multiply(weights, mine, theirs);
  if (MODE != FORWARD) multiply(pulls, mine + TILE, theirs + TILE);
  fetchStep(step + 1);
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
      less[h] = most[h] == minusInfinity ? 0 : most[h] * (SCALE * LOG2E);
      total[h] *= kept[h] = twoTo(shift[h] * (SCALE * LOG2E) - less[h]);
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

/// The launch that writes one of the call's outputs; the key's also writes the value's.
codegen::Source stepFor(const Call& call, size_t output, const codegen::Target& target) {
  const bool forward = call.op == &attentionOp;
  const Operand& result = call.outputs[output];
  const int64_t panels = result.shape[3] / tile;
  const int64_t tiles = codegen::ceilDivide(result.shape[2], tile);
  const int64_t shared = (byteSize(result.dtype, tile * result.shape[3]) * (forward ? 5 : 6)) + 1024;
  // While one block works on its scores, the others keep the matrix units busy.
  const int64_t registers = (forward ? 64 : 96) + (32 * panels) + (output == 1 ? (32 * panels) + 8 : 0);
  const int64_t resident = std::min((target.largestShared + 1024) / (shared + 1024), 512 / registers);
  const size_t query = queryOf(call);
  const bool whole = call.inputs.size() == query + 3 && call.inputs[query].shape[2] % tile == 0 &&
                     call.inputs[query + 1].shape[2] % tile == 0;
  return {.body = std::string(bodyText),
          .blocks = result.shape[0] * result.shape[1] * tiles,
          .threads = 128,
          .sharedBytes = shared,
          .functions =
              fmt::format("{}#define TYPE \"{}\"\nconstexpr int PANELS = {}, TILES = {}, RESIDENT = {};\n"
                          "constexpr bool WHOLE = {};{}",
                          attentionText(call, output), toString(result.dtype), panels, tiles, resident, whole,
                          functionsText)};
}

}  // namespace

std::vector<codegen::Routine> generateWarpgroupAttention(const Call& call, const codegen::Target& target) {
  const Operand& query = call.inputs[queryOf(call)];
  const Dims& shape = query.shape;
  if (!target.warpgroups || byteSize(query.dtype, 1) != 2 || (shape[3] != tile && shape[3] != 2 * tile) ||
      call.inputs[queryOf(call) + 2].shape[3] != shape[3] || Attending::of(call.attrs).scale <= 0) {
    return {};
  }
  codegen::Routine routine(call);
  routine.name += "_warpgroups";
  routine.steps.push_back(stepFor(call, 0, target));
  if (call.op == &attentionGradOp) {
    routine.steps.push_back(stepFor(call, 1, target));
    routine.reserve(
        byteSize(DType::f32, shape[0] * shape[1] * codegen::ceilDivide(shape[2], tile) * 2 * tile));
  }
  return {routine};
}

}  // namespace trestle::cuda
