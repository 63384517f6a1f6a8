// Decoding the blocks of stored matrices. Each lane of a vector belongs to another row of the matrix.
#if defined(TRESTLE_CPU_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TRESTLE_CPU_FORMATS_INL_H
#undef TRESTLE_CPU_FORMATS_INL_H
#else
#define TRESTLE_CPU_FORMATS_INL_H
#endif

#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<int32_t> words;
/// Four bytes of each row.
using Words = hn::Vec<hn::ScalableTag<int32_t>>;

/// Reads 32 bytes from each of `lanes` rows into eight vectors. Those that go unused cost little.
HWY_INLINE void readWords(const std::byte* first, int64_t pitch, Words* to) {
#if HWY_TARGET == HWY_SCALAR
  (void)pitch;
  for (int64_t i = 0; i < 8; ++i) std::memcpy(&to[i].raw, first + (4 * i), 4);
#else
  // Each 128 bits of quads[half][i] are that half of a row: i, i + 4, and so on.
  Words quads[2][4];
  TRESTLE_UNROLL
  for (int64_t i = 0; i < 4; ++i, first += pitch) {
    // Or else the compiler keeps an address for each row, and runs out of registers.
    asm("" : "+r"(first));
    const auto read = [&](auto tag, int64_t row, int64_t byte) HWY_ATTR {
      const auto* const from = reinterpret_cast<const uint8_t*>(first + (row * pitch) + byte);
      return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint8_t, decltype(tag)>(), from));
    };
    [[maybe_unused]] constexpr hn::Half<hn::ScalableTag<int32_t>> halves;
#if HWY_TARGET == HWY_AVX3
    const Words early = hn::Combine(words, read(halves, 4, 0), read(halves, 0, 0));
    const Words late = hn::Combine(words, read(halves, 12, 0), read(halves, 8, 0));
    quads[0][i].raw = _mm512_shuffle_i32x4(early.raw, late.raw, _MM_SHUFFLE(2, 0, 2, 0));
    quads[1][i].raw = _mm512_shuffle_i32x4(early.raw, late.raw, _MM_SHUFFLE(3, 1, 3, 1));
#elif HWY_TARGET == HWY_AVX2
    quads[0][i] = hn::Combine(words, read(halves, 4, 0), read(halves, 0, 0));
    quads[1][i] = hn::Combine(words, read(halves, 4, 16), read(halves, 0, 16));
#else
    quads[0][i] = read(words, 0, 0);
    quads[1][i] = read(words, 0, 16);
#endif
  }
  TRESTLE_UNROLL
  for (const auto& rows : quads) {
    const Words early[] = {hn::InterleaveLower(words, rows[0], rows[2]),
                           hn::InterleaveLower(words, rows[1], rows[3])};
    const Words late[] = {hn::InterleaveUpper(words, rows[0], rows[2]),
                          hn::InterleaveUpper(words, rows[1], rows[3])};
    *to++ = hn::InterleaveLower(words, early[0], early[1]);
    *to++ = hn::InterleaveUpper(words, early[0], early[1]);
    *to++ = hn::InterleaveLower(words, late[0], late[1]);
    *to++ = hn::InterleaveUpper(words, late[0], late[1]);
  }
#endif
}

HWY_INLINE Words eachByte(uint8_t byte) { return hn::Set(words, static_cast<int32_t>(byte * 0x01010101U)); }
/// The bits of `mask` in each byte, once it is shifted down.
HWY_INLINE Words bitsOf(Words x, int shift, uint8_t mask) {
  return hn::And(shift == 0 ? x : hn::ShiftRightSame(x, shift), eachByte(mask));
}
HWY_INLINE Words signedByte(Words x, int byte) {
  return hn::ShiftRight<24>(hn::ShiftLeftSame(x, 24 - (8 * byte)));
}
HWY_INLINE Words unsignedByte(Words x, int byte) {
  return hn::And(hn::ShiftRightSame(x, 8 * byte), hn::Set(words, 255));
}

/// The f16 in each word's first or second half.
HWY_INLINE Vector halfOf(Words x, int half) {
  constexpr hn::Rebind<uint16_t, hn::ScalableTag<int32_t>> shorts;
  constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<int32_t>> halves;
  const auto bits = hn::BitCast(hn::ScalableTag<uint32_t>(), half == 0 ? x : hn::ShiftRight<16>(x));
  return hn::PromoteTo(floats, hn::BitCast(halves, hn::TruncateTo(shorts, bits)));
}

// A format has the sizes of a block. It is constructed from the same block of `lanes` rows, and gives out
// their numbers a run at a time.

struct FloatRun {
  static constexpr int64_t length = 8;

  Vector values[length];
};

template <class T>
struct Floats {
  using Run = FloatRun;
  static constexpr int64_t bytes = 32;
  static constexpr int64_t elements = bytes / sizeof(T);

  HWY_INLINE void read(const std::byte* first, int64_t pitch) { readWords(first, pitch, all); }
  HWY_INLINE Run run(int number) const {
    Run run;
    TRESTLE_UNROLL
    for (int k = 0; k < Run::length; ++k) {
      const Words word = all[sizeof(T) == 4 ? k : (4 * number) + (k / 2)];
      if constexpr (std::is_same_v<T, hwy::float16_t>) {
        run.values[k] = halfOf(word, k % 2);
      } else if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
        run.values[k] =
            hn::BitCast(floats, k % 2 == 0 ? hn::ShiftLeft<16>(word) : hn::And(word, hn::Set(words, -65536)));
      } else {
        run.values[k] = hn::BitCast(floats, word);
      }
    }
    return run;
  }

  Words all[8];
};

/// 32 numbers, each scale * (code - zero) + offset. The codes are bytes, signed only if they have eight bits.
template <int codeBits, int zeroCode, bool withOffset = false, int scaleCount = 1>
struct CodeRun {
  static constexpr int64_t length = 32;
  static constexpr int bits = codeBits;
  static constexpr int zero = zeroCode;
  static constexpr bool hasOffset = withOffset;
  static constexpr int parts = scaleCount;

  Words codes[8];
  /// For equal parts of the run.
  Vector scales[parts];
  Vector offset;
};

/// Q4_0, Q4_1 and Q5_0, which end in 16 bytes of two codes each.
template <int64_t blockBytes, class BlockRun>
struct Nibbles {
  using Run = BlockRun;
  static constexpr int64_t bytes = blockBytes;
  static constexpr int64_t elements = 32;

  HWY_INLINE void read(const std::byte* first, int64_t pitch) { readWords(first + bytes - 32, pitch, all); }
  HWY_INLINE Run run(int /*number*/) const {
    Run run{};
    run.scales[0] = halfOf(all[(32 - bytes) / 4], bytes % 4 / 2);
    if constexpr (Run::hasOffset) run.offset = halfOf(all[3], 1);
    TRESTLE_UNROLL
    for (int k = 0; k < 8; ++k) {
      run.codes[k] = bitsOf(all[4 + (k % 4)], k / 4 * 4, 15);
      if constexpr (Run::bits == 5) {
        // The product has copies of four bits, seven apart, so another of them is the fifth of each byte.
        const Words tops = hn::And(hn::ShiftRightSame(all[3], 4 * k), hn::Set(words, 15));
        run.codes[k] = hn::OrAnd(run.codes[k], hn::Mul(tops, hn::Set(words, 0x02040810)), eachByte(16));
      }
    }
    return run;
  }

  Words all[8];
};

using Q40 = Nibbles<18, CodeRun<4, 8>>;
using Q41 = Nibbles<20, CodeRun<4, 0, true>>;
using Q50 = Nibbles<22, CodeRun<5, 16>>;

struct Q80 {
  using Run = CodeRun<8, 0>;
  static constexpr int64_t bytes = 34;
  static constexpr int64_t elements = 32;

  HWY_INLINE void read(const std::byte* first, int64_t pitch) {
    readWords(first, pitch, only.codes);
    only.scales[0] = halfOf(only.codes[0], 0);
    readWords(first + 2, pitch, only.codes);
  }
  HWY_INLINE Run run(int /*number*/) const { return only; }

  Run only{};
};

struct Q4K {
  using Run = CodeRun<4, 0, true>;
  static constexpr int64_t bytes = 144;
  static constexpr int64_t elements = 256;

  HWY_INLINE void read(const std::byte* first, int64_t pitch) {
    Words head[8];
    readWords(first, pitch, head);
    TRESTLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      units[i] = halfOf(head[0], i);
      factors[i][0] = bitsOf(head[1 + i], 0, 63);
      factors[i][1] = hn::Or(bitsOf(head[3], 4 * i, 15), bitsOf(head[1 + i], 2, 48));
    }
    units[1] = hn::Neg(units[1]);
    for (int64_t i = 0; i < 4; ++i) readWords(first + 16 + (32 * i), pitch, pairs[i]);
  }
  HWY_INLINE Run run(int number) const {
    const auto scaled = [&](int i) HWY_ATTR {
      return hn::Mul(units[i], hn::ConvertTo(floats, unsignedByte(factors[i][number / 4], number % 4)));
    };
    Run run{.scales = {scaled(0)}, .offset = scaled(1)};
    TRESTLE_UNROLL
    for (int k = 0; k < 8; ++k) run.codes[k] = bitsOf(pairs[number / 2][k], number % 2 * 4, 15);
    return run;
  }

  /// Of the scales, and of the offsets. A factor is a byte for each run.
  Vector units[2];
  Words factors[2][2];
  Words pairs[4][8];
};

struct Q6K {
  using Run = CodeRun<6, 32, false, 2>;
  static constexpr int64_t bytes = 210;
  static constexpr int64_t elements = 256;

  HWY_INLINE void read(const std::byte* first, int64_t pitch) {
    for (int64_t i = 0; i < 6; ++i) readWords(first + (32 * i), pitch, pieces[i]);
    Words tail[8];
    readWords(first + 176, pitch, tail);
    std::copy_n(tail + 4, 4, factors);
    readWords(first + 178, pitch, tail);
    unit = halfOf(tail[7], 1);
  }
  HWY_INLINE Run run(int number) const {
    Run run{};
    TRESTLE_UNROLL
    for (int i = 0; i < 2; ++i)
      run.scales[i] =
          hn::Mul(unit, hn::ConvertTo(floats, signedByte(factors[number / 2], (number % 2 * 2) + i)));
    TRESTLE_UNROLL
    for (int k = 0; k < 8; ++k) {
      const Words low = bitsOf(pieces[(number / 4 * 2) + (number % 2)][k], number % 4 / 2 * 4, 15);
      const Words high = hn::ShiftRightSame(pieces[4 + (number / 4)][k], number % 4 * 2);
      run.codes[k] = hn::OrAnd(low, hn::ShiftLeft<4>(high), eachByte(48));
    }
    return run;
  }

  /// Four of the codes' low four bits, and two of their high two.
  Words pieces[6][8];
  Words factors[4];
  Vector unit;
};

}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
