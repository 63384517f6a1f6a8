// Rows that fit in shared memory go through a bitonic network there. The first few of a longer row are
// selected in one read of it, with the same network. A whole long row takes a radix sort, a launch to a byte.
#include "contexts/cuda/sort.h"

#include <fmt/core.h>

#include "contexts/common/ordering.h"

namespace trestle::cuda {
namespace {

#define TRESTLE_QUOTE(text) #text
#define TRESTLE_TEXT_OF(macro) TRESTLE_QUOTE(macro)

// An entry is a key and a place, so no two are equal and the network is stable.
constexpr std::string_view entries =
    "INLINE Key keyOf(Key raw) { return " TRESTLE_TEXT_OF(TRESTLE_SORT_KEY) "; }\n"
    "INLINE Raw valueOf(Key key, const Raw* source) { return " TRESTLE_TEXT_OF(TRESTLE_SORT_VALUE) "; }" R"(
struct ALIGNED(2 * sizeof(Key)) Entry { Key place, key; };
#define NOTHING Entry{~(Key)0, ~(Key)0}
INLINE bool precedes(Entry a, Entry b) {
  if (sizeof(Key) == 4) return ((u64)a.key << 32 | a.place) < ((u64)b.key << 32 | b.place);
  return a.key < b.key || (a.key == b.key && a.place < b.place);
}
)";

constexpr std::string_view operands = R"(
const Raw* const x = (const Raw*)ARGUMENT(0);
char* const workspace = ARGUMENT(3);
const auto emit = [&](u64 row, u32 at, Entry entry) {
  ((Raw*)ARGUMENT(1))[row * COUNT + at] = valueOf(entry.key, x + row * LENGTH + entry.place);
  ((i64*)ARGUMENT(2))[row * COUNT + at] = entry.place;
};
)";

// Sorts each run of 2^LEVELS entries of a tile. A thread takes the eight entries that differ in three bits of
// their position through three steps at once. `spot` keeps a warp's accesses in different banks.
constexpr std::string_view network = R"(
constexpr int TILE = 8 * THREADS;
INLINE int spot(int i) { return i ^ (i >> 3 & 15); }
template <int level = (LEVELS < 3 ? LEVELS : 3), int top = level>
INLINE void sortRuns(Entry* tile) {
  constexpr int low = top > 3 ? top - 3 : 0;
  const int base = THREAD >> low << (low + 3) | (THREAD & ((1 << low) - 1));
  Entry e[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) e[j] = tile[spot(base) ^ spot(j << low)];
#pragma unroll
  for (int merged = level > 3 ? level : 1; merged <= level; ++merged) {
#pragma unroll
    for (int bit = 2; bit >= 0; --bit) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (low + bit >= top || low + bit >= merged || (j >> bit & 1)) continue;
        const Entry a = e[j], b = e[j | 1 << bit];
        const bool swaps = precedes(b, a) != (merged < LEVELS && ((base | j << low) >> merged & 1));
        e[j] = swaps ? b : a;
        e[j | 1 << bit] = swaps ? a : b;
      }
    }
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) tile[spot(base) ^ spot(j << low)] = e[j];
  // Below bit 8, a warp meets only its own entries.
  if (top > 8 || (low == 0 && (level >= 8 || level == LEVELS))) BARRIER(); else __syncwarp();
  if constexpr (low > 0) sortRuns<level, low>(tile);
  else if constexpr (level < LEVELS) sortRuns<level + 1>(tile);
}
)";

constexpr std::string_view shortRows = R"(
SHARED Entry tile[TILE];
#pragma unroll
for (int j = 0; j < 8; ++j) {
  const u32 i = THREAD + j * THREADS, at = i % (1 << LEVELS);
  const u64 row = ((u64)BLOCK * TILE + i) >> LEVELS;
  tile[spot(i)] = row < ROWS && at < LENGTH ? Entry{at, keyOf(x[row * LENGTH + at])} : NOTHING;
}
BARRIER();
sortRuns(tile);
#pragma unroll
for (int j = 0; j < 8; ++j) {
  const u32 i = THREAD + j * THREADS, at = i % (1 << LEVELS);
  const u64 row = ((u64)BLOCK * TILE + i) >> LEVELS;
  if (row < ROWS && at < COUNT) emit(row, at, tile[spot(i)]);
}
)";

// A block takes a CHUNK of the GIVEN candidates of a row: its elements at first, and then what the launch
// before kept. It admits only those that beat the last of its best so far, and sorts when the tile is half
// full.
constexpr std::string_view selection = R"(
SHARED Entry tile[TILE];
SHARED u32 filled;
const u64 row = BLOCK / SPLITS, first = BLOCK % SPLITS * CHUNK, end = first + CHUNK < GIVEN ? first + CHUNK : GIVEN;
if (THREAD == 0) filled = 0;
BARRIER();
Entry bar = NOTHING;
for (u64 start = first; start < end; start += TILE / 2) {
  Entry e[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const u64 at = start + THREAD + j * THREADS, read = row * GIVEN + (at < end ? at : first);
    e[j] = GIVEN == LENGTH ? Entry{(Key)at, keyOf(x[read])} : ((const Entry*)(workspace + FROM))[read];
    if (at >= end) e[j] = NOTHING;
  }
  bool sorts = start + TILE / 2 >= end;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (!precedes(e[j], bar)) continue;
    const u32 i = atomicAdd(&filled, 1u);
    tile[spot(i)] = e[j];
    sorts |= i >= TILE / 2;
  }
  if (!__syncthreads_or(sorts)) continue;
  for (u32 i = filled + THREAD; i < TILE; i += THREADS) tile[spot(i)] = NOTHING;
  BARRIER();
  if (THREAD == 0) filled = COUNT;
  sortRuns(tile);
  bar = tile[spot(COUNT - 1)];
}
for (u32 i = THREAD; i < COUNT; i += THREADS) {
  if (SPLITS == 1) emit(row, i, tile[spot(i)]);
  else ((Entry*)(workspace + TO))[BLOCK * COUNT + i] = tile[spot(i)];
}
)";

// The radix sort's blocks have a thread for each value of a byte. Its workspace starts with a ticket counter
// for each pass, and then how often each row has each value in each byte: [ROWS, PASSES, 256].
constexpr std::string_view radixLayout = R"(
constexpr u32 PASSES = sizeof(Raw), TILE = ITEMS * 256;
u32* const tickets = (u32*)workspace;
u32* const totals = tickets + 256;
const auto statusOf = [&](u32 pass, u64 tile) { return (volatile Status*)(workspace + STATUS) + (pass * ROWS * TILES + tile) * 256 + THREAD; };
)";

constexpr std::string_view radixClear = "tickets[(u64)BLOCK * 256 + THREAD] = 0;\n";

constexpr std::string_view radixCount = R"(
SHARED u32 counts[PASSES][256];
for (u32 pass = 0; pass < PASSES; ++pass) counts[pass][THREAD] = 0;
BARRIER();
const u64 row = BLOCK / SPLITS;
for (u64 tile = BLOCK % SPLITS; tile < TILES; tile += SPLITS) {
  Raw raw[ITEMS];
  const u64 first = tile * TILE + THREAD;
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) raw[j] = first + j * 256 < LENGTH ? x[row * LENGTH + first + j * 256] : 0;
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    if (first + j * 256 >= LENGTH) continue;
#pragma unroll
    for (u32 pass = 0; pass < PASSES; ++pass) atomicAdd(&counts[pass][keyOf(raw[j]) >> 8 * pass & 255], 1u);
  }
  for (u32 pass = 0; pass < PASSES; ++pass) *statusOf(pass, row * TILES + tile) = 0;
}
BARRIER();
for (u32 pass = 0; pass < PASSES; ++pass) atomicAdd(totals + (row * PASSES + pass) * 256 + THREAD, counts[pass][THREAD]);
)";

// A block orders its tile by one byte in shared memory, and moves each value's run to its place in the row.
// For that it needs the counts of the tiles before it. Each publishes its own count as a status, and later
// the sum up to itself, so a block looks back only as far as such a sum. Tiles are taken by ticket: those
// that a block waits for have started.
constexpr std::string_view radixPass = R"(
constexpr Status OWN = (Status)1 << (8 * sizeof(Status) - 2), SUM = 2 * OWN;
SHARED Key keys[TILE];
SHARED u32 places[TILE], counts[8][256], bases[256], ticket;
SHARED u64 warpSums[8];
const u32 lane = THREAD % 32, warp = THREAD / 32, mine = warp * 32 * ITEMS + lane;
const auto digitOf = [](Key key) { return (u32)(key >> 8 * PASS) & 255; };
if (THREAD == 0) ticket = atomicAdd(tickets + PASS, 1u);
for (int w = 0; w < 8; ++w) counts[w][THREAD] = 0;
BARRIER();
const u64 row = ticket / (u32)TILES;
const u32 tile = ticket % (u32)TILES, first = tile * TILE, held = LENGTH - first < TILE ? LENGTH - first : TILE;
const u64 from = row * LENGTH + first + mine;

// What lies past the end of the row sorts last, and no later tile reads its count.
Key key[ITEMS];
u32 rank[ITEMS];
#pragma unroll
for (int j = 0; j < ITEMS; ++j) {
  const u64 at = mine + j * 32 < held ? from + j * 32 : 0;
  key[j] = PASS == 0 ? keyOf(x[at]) : ((const Key*)(workspace + KEYS_FROM))[at];
  if (mine + j * 32 >= held) key[j] = ones;
}
#pragma unroll
for (int j = 0; j < ITEMS; ++j) {
  const u32 digit = digitOf(key[j]);
  u32 peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < 8; ++bit) peers &= sharersOf(digit & 1 << bit);
  const u32 below = __popc(peers & ((1u << lane) - 1));
  rank[j] = counts[warp][digit] + below;
  __syncwarp();
  if (below == 0) counts[warp][digit] = rank[j] + __popc(peers);
  __syncwarp();
}
BARRIER();

u32 count = 0;
for (int w = 0; w < 8; ++w) count += counts[w][THREAD];
*statusOf(PASS, ticket) = count | (tile == 0 ? SUM : OWN);
// One scan gives where this value starts in the row, above, and in the tile, below.
const u64 sizes = (u64)totals[(row * PASSES + PASS) * 256 + THREAD] << 32 | count;
u64 starts = sizes;
for (int distance = 1; distance < 32; distance *= 2) {
  const u64 other = __shfl_up_sync(~0u, starts, distance);
  if (lane >= distance) starts += other;
}
if (lane == 31) warpSums[warp] = starts;
BARRIER();
starts -= sizes;
for (int w = 0; w < 7; ++w) starts += w < warp ? warpSums[w] : 0;
for (u32 w = 0, start = starts; w < 8; ++w) {
  const u32 size = counts[w][THREAD];
  counts[w][THREAD] = start;
  start += size;
}
BARRIER();

u32 place[ITEMS];
#pragma unroll
for (int j = 0; j < ITEMS; ++j) {
  rank[j] += counts[warp][digitOf(key[j])];
  keys[rank[j]] = key[j];
  place[j] = PASS == 0 ? first + mine + j * 32 : ((const u32*)(workspace + PLACES_FROM))[mine + j * 32 < held ? from + j * 32 : 0];
}
u32 earlier = 0;
for (u32 left = tile; left > 0;) {
  Status seen[4];
#pragma unroll
  for (u32 k = 0; k < 4; ++k) seen[k] = k < left ? *statusOf(PASS, row * TILES + left - 1 - k) : 0;
#pragma unroll
  for (u32 k = 0; k < 4; ++k) {
    if (seen[k] == 0 || left == 0) break;
    earlier += seen[k] & (OWN - 1);
    left = seen[k] & SUM ? 0 : left - 1;
  }
}
*statusOf(PASS, ticket) = (earlier + count) | SUM;
bases[THREAD] = (u32)(starts >> 32) + earlier - (u32)starts;
#pragma unroll
for (int j = 0; j < ITEMS; ++j) places[rank[j]] = place[j];
BARRIER();

#pragma unroll
for (int j = 0; j < ITEMS; ++j) {
  const u32 i = THREAD + j * 256, to = bases[digitOf(keys[i])] + i;
  if (i >= held) continue;
  if (PASS + 1 < PASSES) {
    ((Key*)(workspace + KEYS_TO))[row * LENGTH + to] = keys[i];
    ((u32*)(workspace + PLACES_TO))[row * LENGTH + to] = places[i];
  } else if (to < COUNT) {
    emit(row, to, Entry{places[i], keys[i]});
  }
}
)";

/// The lanes of the warp whose `bit` is as zero or nonzero as this one's.
constexpr std::string_view sharers = R"(
INLINE u32 sharersOf(u32 bit) {
  u32 lanes;
  asm volatile("{ .reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, -1; @!set not.b32 %0, %0; }" : "=r"(lanes) : "r"(bit));
  return lanes;
}
)";

int64_t powerAbove(int64_t n) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(n)); }

class SortWriter {
 public:
  SortWriter(const Call& call, const codegen::Target& target)
      : routine_(call),
        sorting_(call),
        keyBytes_(std::max<int64_t>(sorting_.bytes, 4)),
        blocks_(target.processors * 8L) {}

  codegen::Routine write() {
    constexpr int64_t smallestTile = 1024;
    const int64_t largestTile = 16384 / keyBytes_;
    const int64_t selectionTile = std::max(smallestTile, powerAbove(4 * sorting_.count));
    if (selectionTile <= largestTile && selectionTile < sorting_.length) {
      addSelection(selectionTile);
    } else if (sorting_.length <= largestTile) {
      const int64_t run = powerAbove(sorting_.length);
      const int64_t tile = std::max(run, smallestTile);
      routine_.name = "sort_network";
      add(divideUp(sorting_.rows * run, tile), tile / 8, {{"LEVELS", std::countr_zero<uint64_t>(run)}},
          network, shortRows);
    } else {
      addRadixSort();
    }
    return std::move(routine_);
  }

 private:
  using Constants = std::vector<std::pair<std::string_view, int64_t>>;

  void add(int64_t blocks, int64_t threads, Constants constants, std::string_view functions,
           std::string_view body) {
    const std::array rawTypes{"u8", "unsigned short", "u32", "u64"};
    std::string text = fmt::format(
        "typedef {} Raw; typedef u{} Key; typedef u{} Status;\n"
        "constexpr Key ones = {:#x}, sign = {:#x}, infinity = {:#x}, flip = {:#x};\n",
        rawTypes[std::countr_zero<uint64_t>(sorting_.bytes)], 8 * keyBytes_, 8 * statusBytes(), sorting_.ones,
        sorting_.sign, sorting_.infinity, sorting_.flip);
    constants.insert(constants.end(),
                     {{"ROWS", sorting_.rows}, {"LENGTH", sorting_.length}, {"COUNT", sorting_.count}});
    for (const auto& [name, value] : constants) text += fmt::format("constexpr i64 {} = {};\n", name, value);
    routine_.steps.push_back({.body = fmt::format("{}{}", operands, body),
                              .blocks = blocks,
                              .threads = static_cast<int>(threads),
                              .functions = fmt::format("{}{}{}", text, entries, functions)});
  }

  /// A status is a count and two flags, and the last tile's count includes its padding.
  int64_t statusBytes() const { return sorting_.length < (1 << 30) - (1 << 13) ? 4 : 8; }

  void addSelection(int64_t tile) {
    routine_.name = "sort_selection";
    for (int64_t given = sorting_.length, from = 0, splits = 0; splits != 1;
         given = splits * sorting_.count) {
      const int64_t chunk = std::max(divideUp(given, divideUp(blocks_, sorting_.rows)), 4 * tile);
      splits = divideUp(given, chunk);
      const int64_t to =
          routine_.reserve(splits > 1 ? sorting_.rows * splits * sorting_.count * 2 * keyBytes_ : 0);
      add(sorting_.rows * splits, tile / 8,
          {{"LEVELS", std::countr_zero<uint64_t>(tile)},
           {"GIVEN", given},
           {"CHUNK", chunk},
           {"SPLITS", splits},
           {"FROM", std::exchange(from, to)},
           {"TO", to}},
          network, selection);
    }
  }

  void addRadixSort() {
    routine_.name = "sort_radix";
    const int64_t elements = sorting_.rows * sorting_.length;
    const int64_t items = elements < blocks_ * 1024 ? 8 : 20 - keyBytes_;
    const int64_t tiles = divideUp(sorting_.length, items * 256);
    const int64_t passes = sorting_.bytes;
    const int64_t tables = 1 + (sorting_.rows * passes);
    routine_.reserve(tables * 256 * 4);
    const int64_t status = routine_.reserve(passes * sorting_.rows * tiles * 256 * statusBytes());
    const auto addStep = [&](int64_t blocks, Constants constants, std::string_view body) {
      constants.insert(constants.end(), {{"ITEMS", items}, {"TILES", tiles}, {"STATUS", status}});
      add(blocks, 256, constants, sharers, fmt::format("{}{}", radixLayout, body));
    };
    addStep(tables, {}, radixClear);
    const int64_t splits = std::min(tiles, divideUp(blocks_, sorting_.rows));
    addStep(sorting_.rows * splits, {{"SPLITS", splits}}, radixCount);

    std::array<int64_t, 2> keys{};
    std::array<int64_t, 2> places{};
    for (int64_t pass = 0; pass < passes; ++pass) {
      if (pass < std::min<int64_t>(2, passes - 1)) {
        keys[pass] = routine_.reserve(elements * keyBytes_);
        places[pass] = routine_.reserve(elements * 4);
      }
      addStep(sorting_.rows * tiles,
              {{"PASS", pass},
               {"KEYS_FROM", keys[(pass + 1) % 2]},
               {"PLACES_FROM", places[(pass + 1) % 2]},
               {"KEYS_TO", keys[pass % 2]},
               {"PLACES_TO", places[pass % 2]}},
              radixPass);
    }
  }

  codegen::Routine routine_;
  Sorting sorting_;
  int64_t keyBytes_;
  /// Enough to fill the device.
  int64_t blocks_;
};

}  // namespace

codegen::Routine generateSort(const Call& call, const codegen::Target& target) {
  return SortWriter(call, target).write();
}

}  // namespace trestle::cuda
