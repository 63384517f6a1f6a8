#include "contexts/cpu/integer/microkernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/integer/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<int32_t> words;
constexpr hn::ScalableTag<uint32_t> unsignedWords;
constexpr hn::Rebind<uint8_t, hn::ScalableTag<int32_t>> narrow;
using Words = hn::Vec<hn::ScalableTag<int32_t>>;

constexpr int mostVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int mostRows = HWY_TARGET == HWY_AVX3 ? 6 : 4;
constexpr int64_t panelWidth = mostVectors * lanes;

/// In each lane, adds the products of four unsigned codes with four signed weights.
HWY_INLINE Words addProducts(Words sums, Words codes, Words weights) {
#if HWY_TARGET == HWY_AVX3
  // The target is compiled without VNNI; codeKernel checks for it.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(weights.raw));
#elif HWY_TARGET == HWY_AVX2
  // In 16 bits, even and odd bytes apart: the instruction for bytes would saturate.
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(codes.raw, _mm256_set1_epi16(255)),
                                         _mm256_srai_epi16(_mm256_slli_epi16(weights.raw, 8), 8));
  const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(codes.raw, 8), _mm256_srai_epi16(weights.raw, 8));
  sums = hn::Add(sums, hn::Add(Words{even}, Words{odd}));
#elif HWY_ARCH_ARM_A64
  // Likewise. Each product fits in 16 bits, and neighbours are added as they are widened.
  const uint16x8_t a = vreinterpretq_u16_s32(codes.raw);
  const int16x8_t b = vreinterpretq_s16_s32(weights.raw);
  const int16x8_t even =
      vmulq_s16(vreinterpretq_s16_u16(vandq_u16(a, vdupq_n_u16(255))), vshrq_n_s16(vshlq_n_s16(b, 8), 8));
  const int16x8_t odd = vmulq_s16(vreinterpretq_s16_u16(vshrq_n_u16(a, 8)), vshrq_n_s16(b, 8));
  sums.raw = vpadalq_s16(vpadalq_s16(sums.raw, even), odd);
#else
  TRESTLE_UNROLL
  for (int bit = 0; bit < 32; bit += 8) {
    const Words code = hn::And(hn::ShiftRightSame(codes, bit), hn::Set(words, 255));
    sums = hn::Add(sums, hn::Mul(code, hn::ShiftRight<24>(hn::ShiftLeftSame(weights, 24 - bit))));
  }
#endif
  return sums;
}

/// The values must be from 0 to 255. Adding 2^23 rounds one, and leaves it in the lowest byte.
HWY_INLINE void storeCodes(Vector values, uint8_t* to, int64_t count) {
  uint8_t part[lanes];
  hn::StoreU(hn::TruncateTo(narrow, hn::BitCast(unsignedWords, hn::Add(values, splat(0x1p23F)))), narrow,
             count >= lanes ? to : part);
  if (count < lanes) std::copy_n(part, count, to);
}

HWY_INLINE Vector clamped(Vector x, Vector low, Vector high) { return hn::Min(hn::Max(x, low), high); }

/// The sums of a few rows, on their way from the registers to the result.
struct Tile {
  Words sums[mostRows][mostVectors];
  int64_t first;
  int64_t rows;
};

/// Which parts of the formula there are.
struct Form {
  static Form of(const CodeBlock& block) {
    const CodeFinish& f = block.finish;
    return {f.codes != nullptr, f.addendCodes != nullptr, f.rounds, f.addendFloats != nullptr,
            block.rowSums != nullptr};
  }
  bool operator==(const Form&) const = default;

  bool givesCodes = false;
  bool addsCodes = false;
  bool rounds = false;
  bool addsFloats = false;
  bool hasZeros = false;
};

HWY_INLINE void finishTile(const CodeBlock& block, const Tile& tile, Form form, int64_t columns) {
  // Stores of bytes may alias anything, so all that the loops need is read before them.
  const CodeFinish f = block.finish;
  const auto [xZero, innerLow, innerHigh, innerScale, innerShift, addendScale, low, high] = f.numbers;
  const int64_t first = tile.first;
  const int64_t rows = tile.rows;
  for (int64_t column = 0; column < columns; column += lanes) {
    const int64_t count = columns % lanes == 0 ? lanes : columns - column;
    const Vector scale = load(f.scale + column, count);
    const Vector shift = load(f.shift + column, count);
    const Words start =
        hn::Mul(hn::LoadU(words, f.weightSums + column), hn::Set(words, static_cast<int32_t>(xZero)));
    int64_t at = (first * f.pitch) + column;
    TRESTLE_UNROLL
    for (int i = 0; i < mostRows; ++i, at += f.pitch) {
      if (i >= rows) break;
      Words sum = hn::Sub(tile.sums[i][static_cast<size_t>(column) / lanes], start);
      if (form.hasZeros)
        sum = hn::Sub(
            sum, hn::Mul(hn::LoadU(words, f.weightZeros + column), hn::Set(words, block.rowSums[first + i])));
      Vector y = hn::MulAdd(hn::ConvertTo(floats, sum), scale, shift);
      if (form.rounds)
        y = hn::MulAdd(hn::Round(clamped(y, splat(innerLow), splat(innerHigh))), splat(innerScale),
                       splat(innerShift));
      if (form.addsCodes)
        y = hn::MulAdd(hn::ConvertTo(floats, loadBytes(f.addendCodes + at, count)), splat(addendScale), y);
      if (form.addsFloats) y = hn::MulAdd(load(f.addendFloats + at, count), splat(addendScale), y);
      const Vector limited = clamped(y, splat(low), splat(high));
      if (form.givesCodes) {
        storeCodes(limited, f.codes + at, count);
      } else {
        store(hn::IfThenElse(hn::IsNaN(y), y, limited), f.floats + at, count);
      }
    }
  }
}

using Finisher = void (*)(const CodeBlock& block, const Tile& tile);

template <Form form>
void finishAs(const CodeBlock& block, const Tile& tile) {
  finishTile(block, tile, form, block.columns & -lanes);
}

void finishAny(const CodeBlock& block, const Tile& tile) {
  finishTile(block, tile, Form::of(block), block.columns);
}

/// With a small depth finishing takes longer than the sums, so the usual forms have code with no branches.
Finisher finisherFor(const CodeBlock& block) {
  constexpr Form values;
  constexpr Form codes{.givesCodes = true};
  constexpr Form residual{.givesCodes = true, .addsCodes = true, .rounds = true};
  const Form form = Form::of(block);
  if (block.columns % lanes != 0) return finishAny;
  if (form == values) return finishAs<values>;
  if (form == codes) return finishAs<codes>;
  return form == residual ? finishAs<residual> : finishAny;
}

/// Each step also fetches from `next`, which moves on by `pace`.
template <int height, int vectors>
HWY_NOINLINE void sumTile(const CodeBlock& block, Tile& tile, const int8_t* next, int64_t pace) {
  if constexpr (height > 1) {
    if (tile.rows < height) return sumTile<height - 1, vectors>(block, tile, next, pace);
  }
  Words sums[height][vectors];
  const uint8_t* a[height];
  TRESTLE_UNROLL
  for (int i = 0; i < height; ++i) {
    a[i] = block.a + block.aRows[tile.first + i];
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) sums[i][v] = hn::Zero(words);
  }
  const auto* b = reinterpret_cast<const int32_t*>(block.b);
  const int64_t* step = block.aSteps;
  const int64_t* const end = step + block.steps;
  do {
    __builtin_prefetch(next, 0, 2);
    next += pace;
    Words weights[vectors];
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) weights[v] = hn::Load(words, b + (v * lanes));
    TRESTLE_UNROLL
    for (int i = 0; i < height; ++i) {
      int32_t four = 0;
      std::memcpy(&four, a[i] + *step, sizeof four);
      const Words codes = hn::Set(words, four);
      TRESTLE_UNROLL
      for (int v = 0; v < vectors; ++v) sums[i][v] = addProducts(sums[i][v], codes, weights[v]);
    }
    b += vectors * lanes;
  } while (++step != end);
  TRESTLE_UNROLL
  for (int i = 0; i < height; ++i) {
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) tile.sums[i][v] = sums[i][v];
  }
}

/// The last tiles are a row lower, where otherwise one very low tile would wait for its weights.
HWY_INLINE int64_t heightFor(int64_t left) {
  return left > int64_t{mostRows} * (mostRows - 1) ? mostRows : divideUp(left, divideUp(left, mostRows));
}

template <int vectors = mostVectors>
void multiply(const CodeBlock& block) {
  if constexpr (vectors > 1) {
    if (block.columns <= (vectors - 1) * lanes) return multiply<vectors - 1>(block);
  }
  const int64_t pace =
      std::min(cacheLine, divideUp(vectors * lanes * stepCodes, divideUp(block.rows, mostRows)));
  const int8_t* next = block.next;
  const Finisher finish = finisherFor(block);
  Tile tile;  // NOLINT(*-member-init)
  for (tile.first = 0; tile.first < block.rows; tile.first += tile.rows, next += pace * block.steps) {
    tile.rows = heightFor(block.rows - tile.first);
    sumTile<mostRows, vectors>(block, tile, next, pace);
    finish(block, tile);
  }
}

void sumRows(const CodeBlock& block, int32_t* sums) {
  Tile tile;  // NOLINT(*-member-init)
  for (tile.first = 0; tile.first < block.rows; tile.first += tile.rows) {
    tile.rows = heightFor(block.rows - tile.first);
    sumTile<mostRows, 1>(block, tile, block.b, 0);
    for (int64_t i = 0; i < tile.rows; ++i) sums[tile.first + i] = hn::GetLane(tile.sums[i][0]);
  }
}

void depthwise(const CodeBlock& block) {
  const int64_t width = roundUp(block.columns, lanes);
  const Finisher finish = finisherFor(block);
  Tile tile;  // NOLINT(*-member-init)
  for (tile.first = 0; tile.first < block.rows; tile.first += tile.rows) {
    tile.rows = std::min<int64_t>(mostRows, block.rows - tile.first);
    const uint8_t* a[mostRows];
    TRESTLE_UNROLL
    for (int i = 0; i < mostRows; ++i)
      a[i] = block.a + block.aRows[tile.first + std::min<int64_t>(i, tile.rows - 1)];
    for (int64_t column = 0; column < width; column += lanes) {
      Words sums[mostRows];
      TRESTLE_UNROLL
      for (Words& sum : sums) sum = hn::Zero(words);
      for (int64_t k = 0; k < block.steps; ++k) {
        const Words weights =
            hn::Load(words, reinterpret_cast<const int32_t*>(block.b) + (k * width) + column);
        TRESTLE_UNROLL
        for (int i = 0; i < mostRows; ++i)
          sums[i] = hn::Add(sums[i], hn::Mul(loadBytes(a[i] + block.aSteps[k] + column), weights));
      }
      TRESTLE_UNROLL
      for (int i = 0; i < mostRows; ++i) tile.sums[i][column / lanes] = sums[i];
    }
    finish(block, tile);
  }
}

/// Each length of vector takes what the wider ones have left.
template <int64_t width = lanes * sizeof(float)>
void largest(uint8_t* to, const uint8_t* from, const int64_t* taps, int64_t tapCount, int64_t length) {
  constexpr hn::CappedTag<uint8_t, width> bytes;
  constexpr int64_t count = hn::MaxLanes(bytes);
  int64_t j = 0;
  for (; j + count <= length; j += count) {
    auto best = hn::Zero(bytes);
    for (int64_t k = 0; k < tapCount; ++k) best = hn::Max(best, hn::LoadU(bytes, from + taps[k] + j));
    hn::StoreU(best, bytes, to + j);
  }
  if constexpr (count > 1) {
    if (j < length) largest<count / 2>(to + j, from + j, taps, tapCount, length - j);
  }
}

void quantize(uint8_t* to, const float* from, int64_t count, float scale, float zero) {
  for (int64_t i = 0; i < count; i += lanes) {
    const Vector steps = hn::Round(hn::Div(load(from + i, count - i), splat(scale)));
    storeCodes(clamped(hn::Add(steps, splat(zero)), splat(0), splat(255)), to + i, count - i);
  }
}

const CodeKernel* table() {
  static constexpr CodeKernel all{lanes, panelWidth, multiply<>, sumRows, depthwise, largest<>, quantize};
  return &all;
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(table);

const CodeKernel& codeKernel() {
#if HWY_TARGETS & HWY_AVX2
  // The first processors with AVX-512 have no VNNI.
  if ((hwy::SupportedTargets() & HWY_AVX2) != 0 && !__builtin_cpu_supports("avx512vnni"))
    return *N_AVX2::table();
#endif
  return *HWY_DYNAMIC_DISPATCH(table)();
}

}  // namespace trestle::cpu
#endif
