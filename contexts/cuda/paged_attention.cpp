// A block takes up to 16 queries of the heads that share keys, so those are read once. Its warps take 16 keys
// at a time, straight into registers, and the first of them while the kernels before this one still run. On
// Hopper a cluster of blocks shares a long sequence; how many take part is decided from its length.
#include "contexts/cuda/paged_attention.h"

#include <fmt/format.h>

#include "contexts/cuda/cached_attention.h"
#include "contexts/cuda/parts.h"
#include "contexts/cuda/warp_product.h"
#include "engine/planner/bundles.h"
#include "graph/ops/cached_attention.h"

namespace trestle::cuda {
namespace {

constexpr int64_t tileRows = 16;
/// Twice as many are 15% faster at 4,000 keys, and 5% slower at a few hundred, when most only start and end.
constexpr int64_t mostSplits = 8;
/// Of shared memory: a tile each of queries, keys and values, 128 wide, and the cluster's flag.
constexpr int64_t mostFedBytes = (3 * tileRows * 128 * 2) + 16;

// A lane has 8 neighbouring columns of rows g and g + 8, of queries, keys and values alike. The matrix units
// take columns in another order, which is undone because both factors, or the factor and the result, have it.
constexpr std::string_view opening = R"(
constexpr u32 WARPS = THREADS / 32, SHARE = HEADS / GROUPS, ROWS = SHARE * QUERIES, TILES = (ROWS + 15) / 16;
constexpr u32 LIVE = ROWS < 16 ? ROWS : 16, HALVES = (LIVE + 7) / 8, WIDTH = E + 4;
constexpr i32 SWEEP = WARPS * AHEAD * 16;
const u32 warp = THREAD / 32, g = THREAD % 32 / 4, t = THREAD % 4, unit = BLOCK / SPLITS, split = BLOCK % SPLITS;
// Row i of a group is head i % SHARE of query i / SHARE.
const u32 firstRow = unit % TILES * 16, group = unit / TILES % GROUPS, sample = unit / TILES / GROUPS;
if (!EARLY) AWAIT();
const i32 length = min(max(*AT6(i64, sample, 0, 0), 0ll), CAPACITY);
const i32 begin = WINDOW >= CAPACITY + QUERIES ? 0 : max(length + (i32)(firstRow / SHARE) + 1 - (i32)WINDOW, 0) / 16 * 16;
const i32 end = length + min(firstRow + 15, ROWS - 1) / SHARE + 1;
const u32 active = min((end - begin + SWEEP - 1) / SWEEP, (i32)SPLITS);
if (active > 1) openCount();
if (split >= active) return;

i32 first = begin + split * SWEEP + warp * AHEAD * 16;
i64 pages[AHEAD * 2];
uint4 keys[AHEAD * 2][D / 32];
u32 values[AHEAD * 2][E / 8], exist[AHEAD * 2];
const auto findPages = [&](i32 from) {
#pragma unroll
  for (u32 i = 0; i < AHEAD * 2; ++i) pages[i] = *AT5(i64, sample, min(from + i * 8 + g, (u32)CAPACITY - 1) / (u32)PAGE_ROWS, 0);
};
const auto fetch = [&](bool withNew) {
#pragma unroll
  for (u32 i = 0; i < AHEAD * 2; ++i) {
    const i32 place = first + i * 8 + g;
    const bool cached = place < length && (u64)pages[i] < PAGES, isNew = withNew && place >= length && place < end;
    const uint4* const key = (const uint4*)(isNew ? AT1(T, sample, group, place - length) : AT3(T, pages[i], group, place % (u32)PAGE_ROWS));
    const uint4* const value = (const uint4*)(isNew ? AT2(T, sample, group, place - length) : AT4(T, pages[i], group, place % (u32)PAGE_ROWS));
#pragma unroll
    for (u32 c = 0; c < D / 32; ++c) keys[i][c] = cached || isNew ? key[c * 4 + t] : uint4{};
#pragma unroll
    for (u32 c = 0; c < E / 32; ++c) {
      const uint4 v = cached || isNew ? value[c * 4 + t] : uint4{};
      values[i][c * 4] = v.x, values[i][c * 4 + 1] = v.y, values[i][c * 4 + 2] = v.z, values[i][c * 4 + 3] = v.w;
    }
    exist[i] = __ballot_sync(~0u, cached || place >= length) >> t * 8;
  }
};
findPages(first);
fetch(false);
)";

constexpr std::string_view attending = R"(
uint4 query[2][D / 32];
i32 own[2];
#pragma unroll
for (u32 r = 0; r < 2; ++r) {
  const u32 row = min(firstRow + g + 8 * min(r, HALVES - 1), ROWS - 1);
  own[r] = length + row / SHARE - t * 2;
#pragma unroll
  for (u32 c = 0; c < D / 32; ++c) query[r][c] = ((const uint4*)AT0(T, sample, group * SHARE + row % SHARE, row / SHARE))[c * 4 + t];
}
// Scores are in bits. The largest is never infinite, so one that is hidden weighs nothing even if all are.
f32 largest[2] = {-3e38f, -3e38f}, total[2] = {}, sums[E / 8][4] = {};
for (bool fetched = first + (i32)AHEAD * 16 <= length; first < end; first += SPLITS * SWEEP, fetched = false) {
  if (!fetched) fetch(true);
  if (first + (i32)SPLITS * SWEEP < end) findPages(first + SPLITS * SWEEP);
  f32 scores[AHEAD * 2][4] = {};
#pragma unroll
  for (u32 n = 0; n < AHEAD * 2 * D / 32; ++n) {
    const u32 i = n % (AHEAD * 2), c = n / (AHEAD * 2);
    multiply(scores[i], query[0][c].x, query[1][c].x, query[0][c].y, query[1][c].y, keys[i][c].x, keys[i][c].y);
    multiply(scores[i], query[0][c].z, query[1][c].z, query[0][c].w, query[1][c].w, keys[i][c].z, keys[i][c].w);
  }
#pragma unroll
  for (u32 r = 0; r < HALVES; ++r) {
    f32 most = largest[r];
#pragma unroll
    for (u32 n = 0; n < AHEAD * 4; ++n) {
      f32& score = scores[n / 2][r * 2 + n % 2];
      const u32 behind = own[r] - first - (n / 2 * 8 + n % 2);
      score = behind < (u32)WINDOW && (exist[n / 2] >> n % 2 * 4 & 1) ? score * (SCALE * 1.442695041f) : BITS_f32(0xff800000u);
      most = fmaxf(most, score);
    }
    most = fmaxf(most, SHUFFLE_XOR(most, 1));
    most = fmaxf(most, SHUFFLE_XOR(most, 2));
    const f32 shrink = twoTo(largest[r] - most);
    largest[r] = most, total[r] *= shrink;
#pragma unroll
    for (u32 n = 0; n < E / 4; ++n) sums[n / 2][r * 2 + n % 2] *= shrink;
#pragma unroll
    for (u32 n = 0; n < AHEAD * 4; ++n) total[r] += scores[n / 2][r * 2 + n % 2] = twoTo(scores[n / 2][r * 2 + n % 2] - most);
  }
#pragma unroll
  for (u32 i = 0; i < AHEAD * 2; i += 2) {
    const f32 (&low)[4] = scores[i], (&high)[4] = scores[i + 1];
#pragma unroll
    for (u32 n = 0; n < E / 8; ++n) {
      multiply(sums[n], WORD_T(low[0], low[1]), HALVES > 1 ? WORD_T(low[2], low[3]) : 0, WORD_T(high[0], high[1]),
               HALVES > 1 ? WORD_T(high[2], high[3]) : 0, transposed(values[i][n]), transposed(values[i + 1][n]));
    }
  }
}

// A partial result is a row's E sums, its largest score, and its total weight: the warps', then the blocks'.
extern __shared__ __align__(16) f32 partials[];
#pragma unroll
for (u32 r = 0; r < HALVES; ++r) {
  total[r] += SHUFFLE_XOR(total[r], 1);
  total[r] += SHUFFLE_XOR(total[r], 2);
  if (g + 8 * r >= LIVE) continue;
  f32* const mine = partials + (warp * LIVE + g + 8 * r) * WIDTH;
#pragma unroll
  for (u32 n = 0; n < E / 8; ++n) *(float2*)(mine + n / 4 * 32 + t * 8 + n % 4 * 2) = {sums[n][r * 2], sums[n][r * 2 + 1]};
  if (t == 0) *(float2*)(mine + E) = {largest[r], total[r]};
}
__syncthreads();
const auto merge = [&](const f32* from, u32 capacity, u32 count, f32* to) {
  for (u32 i = THREAD; i < LIVE * E; i += THREADS) {
    const u32 row = i / E, column = i % E, whole = firstRow + row;
    const auto partial = [&](u32 k) { return from + (k * LIVE + row) * WIDTH; };
    f32 most = -3e38f, above = 0, below = 0;
#pragma unroll
    for (u32 k = 0; k < capacity; ++k) if (k < count) most = fmaxf(most, partial(k)[E]);
#pragma unroll
    for (u32 k = 0; k < capacity; ++k) {
      const f32 share = twoTo(partial(k)[E] - most);
      if (k < count) above += share * partial(k)[column], below += share * partial(k)[E + 1];
    }
    const f32 result = above * inverseOf(below);
    if (to != nullptr) {
      send(to + row * WIDTH + column, above);
      if (column < 2) send(to + row * WIDTH + E + column, column == 0 ? most : below);
    } else if (whole < ROWS) {
      AT7(T, sample, group * SHARE + whole % SHARE, whole / SHARE)[column] = NARROW_RESULT;
    }
  }
};
f32* const blocks = partials + WARPS * LIVE * WIDTH;
merge(partials, WARPS, WARPS, active == 1 ? nullptr : blocks + split * LIVE * WIDTH);
if (active == 1 || split > 0) return;
receive(active * LIVE * (E + 2) * 4);
merge(blocks, SPLITS, active, nullptr);
)";

constexpr std::string_view functions = R"(
// Of the warp's 8 x 8 matrix, in which a lane has two neighbours of row lane / 4.
INLINE u32 transposed(u32 x) { asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x)); return x; }
)";

constexpr std::string_view alone =
    "INLINE void openCount() {}\nINLINE void send(f32*, f32) {}\nINLINE void receive(u32) {}\n";

// Blocks send numbers to the first one's shared memory, which counts them as they land. That needs no fence.
constexpr std::string_view inCluster = R"(
__shared__ u64 landed;
INLINE u32 inFirstBlock(void* p) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(address) : "r"((u32)__cvta_generic_to_shared(p)));
  return address;
}
INLINE void openCount() {
  if (THREAD == 0 && BLOCK % SPLITS == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                 :: "r"((u32)__cvta_generic_to_shared(&landed)) : "memory");
  }
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
INLINE void send(f32* to, f32 x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
               :: "r"(inFirstBlock(to)), "f"(x), "r"(inFirstBlock(&landed)) : "memory");
}
// Bytes may land before they are expected: the count is signed.
INLINE void receive(u32 bytes) {
  if (THREAD == 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"((u32)__cvta_generic_to_shared(&landed)), "r"(bytes) : "memory");
  }
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra again;}"
               :: "r"((u32)__cvta_generic_to_shared(&landed)) : "memory");
}
)";

bool suits(const Call& call, const codegen::Target& target) {
  const auto isInLines = [](const Operand& x) {
    bool fits = x.alignment >= 16 && x.shape[3] % 32 == 0 && x.shape[3] <= 128;
    for (const int axis : {0, 1, 2}) fits = fits && (x.shape[axis] == 1 || x.strides[axis] % 8 == 0);
    return fits;
  };
  return call.op == &cachedAttentionOp && target.largestShared > 0 &&
         byteSize(call.outputs[0].dtype, 1) == 2 &&
         std::all_of(call.inputs.begin(), call.inputs.begin() + 5, isInLines) &&
         call.inputs[5].shape[1] * call.inputs[3].shape[2] < INT32_MAX / 2;
}

/// A map whose result is the attention's queries, keys or values. Each block works out those that it needs.
struct Feed {
  size_t input;
  size_t output;
  Elements elements;
  /// Of the input, in a group.
  int64_t heads;
};

std::optional<std::vector<Feed>> feedsOf(const std::vector<Part>& feeders, const Part& attention,
                                         const codegen::Routine& routine, codegen::Code& code) {
  std::vector<Feed> feeds;
  for (const Part& feeder : feeders) {
    if (!feeder.isLoop() || Loop(feeder.call).reduces()) return std::nullopt;
    for (const Part& other : feeders) {
      const auto isResult = [&](int64_t link) { return other.outputAt(link).has_value(); };
      if (std::any_of(feeder.links.begin(), feeder.links.begin() + std::ssize(feeder.call.inputs), isResult))
        return std::nullopt;
    }
    for (size_t input = 0; input < attention.call.inputs.size(); ++input) {
      const std::optional<size_t> output = feeder.outputAt(attention.links[input]);
      if (!output) continue;
      const Operand& x = attention.call.inputs[input];
      if (input > 2 || !x.isDense() || x.bytes() != feeder.call.outputs[*output].bytes() ||
          x.shape.count() > INT32_MAX)
        return std::nullopt;
      feeds.push_back({input, *output, Elements(feeder.call, addressesOf(feeder, routine), *output, code),
                       x.shape[1] / attention.call.inputs[1].shape[1]});
    }
  }
  return feeds;
}

/// They go into shared memory as [query, head, column], and from the first block to whoever else reads them.
/// Returns the macros that find them there.
std::string writeFeeds(std::vector<Feed>& feeds, const Call& attention, int64_t threads,
                       codegen::Code& code) {
  const auto forEach = [&](const auto& action) {
    for (Feed& feed : feeds) {
      const Operand& x = attention.inputs[feed.input];
      const int64_t count = feed.heads * x.shape[2] * x.shape[3];
      for (int64_t first = 0; first < count; first += threads) {
        const std::string i = code.define("u32", fmt::format("min(THREAD + {}, {}u)", first, count - 1));
        const std::string element = code.define(
            "u32",
            fmt::format(
                "sample * {0} + (group * {3} + {5} / {4} % {3}) * {1} + {5} / {4} / {3} * {2} + {5} % {4}",
                x.strides[0], x.strides[1], x.strides[2], feed.heads, x.shape[3], i));
        action(feed, i, element, fmt::format("THREAD + {} < {}", first, count));
      }
    }
  };
  std::string macros;
  for (const Feed& feed : feeds) {
    const Dims& shape = attention.inputs[feed.input].shape;
    macros += fmt::format(
        "__shared__ __align__(16) T fed{0}[{1}];\n#undef AT{0}\n"
        "#define AT{0}(type, a, b, c) (fed{0} + ((c) * {2} + (b) - group * {2}) * {3})\n",
        feed.input, feed.heads * shape[2] * shape[3], feed.heads, shape[3]);
  }
  code.line("AWAIT();");
  forEach([&](Feed& feed, const std::string&, const std::string& element, const std::string&) {
    for (size_t input = 0; input < feed.elements.loop.inputs.size(); ++input)
      feed.elements.load(input, element);
  });
  forEach([&](Feed& feed, const std::string& i, const std::string& element, const std::string& exists) {
    const std::string result = feed.elements.result(feed.output, element);
    code.line("if ({}) fed{}[{}] = {};", exists, feed.input, i, result);
    for (size_t output = 0; output < feed.elements.loop.outputs.size(); ++output)
      feed.elements.store(output, element, "split == 0 && " + exists);
  });
  if (!feeds.empty()) code.line("__syncthreads();");
  return macros;
}

}  // namespace

std::optional<codegen::Routine> generatePagedAttention(const Call& call, const codegen::Target& target) {
  std::vector<Part> feeders = partsOf(call);
  const Part attention = feeders.back();
  feeders.pop_back();
  if (!suits(attention.call, target)) return std::nullopt;
  const Dims& shape = attention.call.outputs[0].shape;
  const Dims& cache = attention.call.inputs[3].shape;
  const int64_t rows = shape[1] / cache[1] * shape[2];
  codegen::Routine routine(call);
  codegen::Code code;
  std::optional<std::vector<Feed>> feeds = feedsOf(feeders, attention, routine, code);
  if (!feeds || (!feeds->empty() && rows > tileRows)) return std::nullopt;

  const int64_t units = shape[0] * cache[1] * divideUp(rows, tileRows);
  const int64_t warps = units > target.processors ? 4 : 8;
  const int64_t ahead = cache[3] + shape[3] <= 128 ? 2 : 1;
  const int64_t reach = (attention.call.inputs[5].shape[1] * cache[2]) + shape[2];
  // Shared memory holds a partial result for each warp and for each block of the cluster.
  const int64_t partialBytes = byteSize(DType::f32, std::min(rows, tileRows) * (shape[3] + 4));
  const int64_t room = ((target.largestShared - mostFedBytes) / partialBytes) - warps;
  const auto most = std::min<int64_t>(
      {divideUp(reach, warps * ahead * 16), target.processors / units, target.cluster, mostSplits, room});
  const auto splits = static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
  bool isEarly = true;
  for (size_t input = 3; input < attention.call.inputs.size(); ++input)
    isEarly = isEarly && isReadyAtStart(attention.call, input);

  code.text = opening;
  const std::string macros = writeFeeds(*feeds, attention.call, warps * 32, code);
  routine.name = "paged_attention";
  routine.steps.push_back(
      {.body = code.text.append(attending),
       .blocks = units * splits,
       .threads = static_cast<int>(warps * 32),
       .cluster = splits > 1 ? splits : 0,
       .sharedBytes = (warps + splits) * partialBytes,
       .functions = fmt::format(
           "constexpr u32 SPLITS = {}, AHEAD = {}, EARLY = {};\n{}{}{}{}{}{}", splits, ahead, isEarly,
           cachedAttentionTerms(attention.call, addressesOf(attention, routine)), macros, earlyStart,
           warpProduct(attention.call.outputs[0].dtype), functions, splits > 1 ? inCluster : alone)});
  return routine;
}

}  // namespace trestle::cuda
