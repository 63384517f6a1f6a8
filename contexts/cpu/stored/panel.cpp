// A run of the panel is decoded into registers, and then meets every row of x. So nothing is repacked, and
// one row of x goes the same way as a hundred.
#include "contexts/cpu/stored/panel.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/stored/panel.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/product/finish-inl.h"
#include "contexts/cpu/stored/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

/// Each takes eight registers for its run, of 32 or of 16.
constexpr int mostVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 2 : 1;
constexpr int tileRows = PanelProduct::rowGrain;
/// More than a first-level cache holds.
constexpr int64_t farBytes = 64 << 10;

/// Sums of products of bytes: in each lane, those of four codes with the same four of x.
template <int bits>
class ByteSums {
 public:
  /// VNNI takes unsigned codes, so this is added to signed ones.
  static constexpr int lift = HWY_TARGET == HWY_AVX3 && bits == 8 ? 128 : 0;

  HWY_INLINE void start(int32_t value) { sums_ = hn::Set(words, value); }
  HWY_INLINE Words total() const { return sums_; }

  /// Step `step` of `steps`.
  HWY_INLINE void add(Words codes, Words x, [[maybe_unused]] int step, [[maybe_unused]] int steps) {
#if HWY_TARGET == HWY_AVX3
    // The target is compiled without VNNI; panelKernel checks for it.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums_.raw) : "v"(codes.raw), "v"(x.raw));
#elif HWY_TARGET == HWY_AVX2
    // Sums stay in 16 bits for as long as they are sure to fit.
    constexpr int fitting = bits == 8 ? 1 : 128 >> bits;
    const __m256i pairs =
        bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes.raw), _mm256_sign_epi8(x.raw, codes.raw))
                  : _mm256_maddubs_epi16(codes.raw, x.raw);
    narrow_ = step % fitting == 0 ? pairs : _mm256_add_epi16(narrow_, pairs);
    if ((step + 1) % fitting == 0 || step + 1 == steps)
      sums_ = hn::Add(sums_, Words{_mm256_madd_epi16(narrow_, _mm256_set1_epi16(1))});
    // Or else the compiler puts off the additions, and runs out of registers.
    asm("" : "+x"(narrow_));
#elif HWY_ARCH_ARM_A64
    const int8x16_t a = vreinterpretq_s8_s32(codes.raw);
    const int8x16_t b = vreinterpretq_s8_s32(x.raw);
#ifdef __ARM_FEATURE_DOTPROD
    sums_.raw = vdotq_s32(sums_.raw, a, b);
#else
    sums_.raw =
        vpadalq_s16(sums_.raw, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
#else
    for (int i = 0; i < 4; ++i) sums_ = hn::Add(sums_, hn::Mul(signedByte(codes, i), signedByte(x, i)));
#endif
  }

 private:
  Words sums_;
#if HWY_TARGET == HWY_AVX2
  __m256i narrow_;
#endif
};

/// A run's worth of a row of x, as that kind of run wants it. For codes it is rounded to 8 bits.
template <class Run>
struct Prepared {
  int32_t codes[8];
  float scale;
  /// Of the rounded numbers.
  float sum;
  /// For each part: what takes the zero code out of its sum of products.
  int32_t starts[2];

  HWY_INLINE void set(const float* x, int64_t /*count*/) {
    // As integers, so that a NaN is the largest. The least keeps the reciprocal finite.
    Words largest = hn::BitCast(words, splat(0x1p-100F));
    TRESTLE_UNROLL
    for (int64_t k = 0; k < Run::length; k += lanes)
      largest = hn::Max(largest, hn::BitCast(words, hn::Abs(load(x + k))));
    const auto most = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(words, largest)));
    scale = most / 127;
    const Vector factor = splat(127 / most);
    constexpr hn::Rebind<int8_t, hn::ScalableTag<int32_t>> bytes;
    constexpr int64_t part = Run::length / Run::parts;
    TRESTLE_UNROLL
    for (int i = 0; i < Run::parts; ++i) {
      Words sums = hn::Zero(words);
      TRESTLE_UNROLL
      for (int64_t k = i * part; k < (i + 1) * part; k += lanes) {
        const Words rounded = hn::NearestInt(hn::Mul(load(x + k), factor));
        hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, reinterpret_cast<int8_t*>(codes) + k);
        sums = hn::Add(sums, rounded);
      }
      const int32_t total = hn::GetLane(hn::SumOfLanes(words, sums));
      starts[i] = -(Run::zero + ByteSums<Run::bits>::lift) * total;
      if constexpr (Run::hasOffset) sum = scale * static_cast<float>(total);
    }
  }
};

template <>
struct Prepared<FloatRun> {
  float values[FloatRun::length];

  HWY_INLINE void set(const float* x, int64_t count) {
    if (count >= FloatRun::length) {
      std::memcpy(values, x, sizeof values);
    } else {
      for (int64_t k = 0; k < FloatRun::length; ++k) values[k] = k < count ? x[k] : 0;
    }
  }
};

/// The result is [runs, rows].
template <class Format>
void prepare(std::byte* to, const float* x, int64_t depth, int64_t rows) {
  using Run = Format::Run;
  for (int64_t first = 0; first < rows; first += tileRows) {
    for (int64_t k = 0; k < roundUp(depth, Format::elements); k += Run::length) {
      for (int64_t row = first; row < std::min(first + tileRows, rows); ++row)
        reinterpret_cast<Prepared<Run>*>(to)[(k / Run::length * rows) + row].set(x + (row * depth) + k,
                                                                                 depth - k);
    }
  }
}

/// A run is summed by itself first, which loses less than one long sum would.
template <int rows, int vectors>
HWY_INLINE void addRun(const FloatRun (&runs)[vectors], const Prepared<FloatRun>* x,
                       Vector (*totals)[vectors]) {
  Vector sums[rows * vectors];
  TRESTLE_UNROLL
  for (int k = 0; k < FloatRun::length; ++k) {
    TRESTLE_UNROLL
    for (int i = 0; i < rows * vectors; ++i) {
      const Vector factor = splat(x[i / vectors].values[k]);
      const Vector weight = runs[i % vectors].values[k];
      sums[i] = k == 0 ? hn::Mul(weight, factor) : hn::MulAdd(weight, factor, sums[i]);
    }
  }
  TRESTLE_UNROLL
  for (int i = 0; i < rows * vectors; ++i)
    totals[i / vectors][i % vectors] = hn::Add(totals[i / vectors][i % vectors], sums[i]);
}

template <int rows, int vectors, class Run>
HWY_INLINE void addRun(const Run (&runs)[vectors], const Prepared<Run>* x, Vector (*totals)[vectors]) {
  constexpr int steps = 8 / Run::parts;
  TRESTLE_UNROLL
  for (int part = 0; part < Run::parts; ++part) {
    ByteSums<Run::bits> sums[rows * vectors];
    TRESTLE_UNROLL
    for (int i = 0; i < rows * vectors; ++i) sums[i].start(x[i / vectors].starts[part]);
    TRESTLE_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int k = (part * steps) + step;
      TRESTLE_UNROLL
      for (int i = 0; i < rows * vectors; ++i)
        sums[i].add(runs[i % vectors].codes[k], hn::Set(words, x[i / vectors].codes[k]), step, steps);
    }
    TRESTLE_UNROLL
    for (int i = 0; i < rows * vectors; ++i) {
      const Run& run = runs[i % vectors];
      const Prepared<Run>& row = x[i / vectors];
      Vector& total = totals[i / vectors][i % vectors];
      const Vector scale = hn::Mul(run.scales[part], splat(row.scale));
      total = hn::MulAdd(hn::ConvertTo(floats, sums[i].total()), scale, total);
      if constexpr (Run::hasOffset) total = hn::MulAdd(run.offset, splat(row.sum), total);
    }
  }
}

/// A processor cannot foresee reads across many rows, and drops fetches when it is busy. So each line is
/// asked for twice, some way apart.
template <int64_t bytes>
HWY_INLINE void fetch(const std::byte*& next) {
  TRESTLE_UNROLL
  for (int64_t byte = 0; byte < bytes; byte += cacheLine) {
    __builtin_prefetch(next + byte + 2048);
    __builtin_prefetch(next + byte);
  }
  next += bytes;
}

template <class Format>
HWY_INLINE Format::Run liftedRun(const Format& block, int number) {
  typename Format::Run run = block.run(number);
  if constexpr (std::is_same_v<Format, Q80>) {
    TRESTLE_UNROLL
    for (Words& codes : run.codes) codes = hn::Xor(codes, eachByte(ByteSums<8>::lift));
  }
  return run;
}

/// Takes `vectors` vectors of the panel's rows, from `column` on. A single row of x has its sums in
/// registers.
template <class Format, int vectors, bool isSingle>
HWY_NOINLINE HWY_FLATTEN void multiplyBand(const PanelProduct& product, int64_t column) {
  using Run = Format::Run;
  constexpr int runCount = Format::elements / Run::length;
  const int64_t pitch = product.panel.pitch;
  const int64_t rows = isSingle ? 1 : product.rows;
  Vector totals[isSingle ? 1 : PanelProduct::mostRows][vectors];
  for (int64_t row = 0; row < rows; ++row) {
    TRESTLE_UNROLL
    for (Vector& total : totals[row]) total = hn::Zero(floats);
  }
  const auto* x = reinterpret_cast<const Prepared<Run>*>(product.x);
  const std::byte* first = product.panel.first + (column * pitch);
  // Fetches run a whole panel ahead, or if that is far, only as many rows as are taken here.
  const std::byte* next = product.next + (column * pitch);
  if (mostVectors * lanes * pitch > farBytes)
    next = column + (vectors * lanes) < product.panel.rows ? first + (vectors * lanes * pitch) : product.next;
  for (int64_t left = product.panel.blocks; left > 0; --left, first += Format::bytes) {
    Format blocks[vectors];
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) blocks[v].read(first + (v * lanes * pitch), pitch);
    const auto addRows = [&](int which) HWY_ATTR {
      fetch<Format::bytes * lanes * vectors / runCount>(next);
      Run runs[vectors];
      TRESTLE_UNROLL
      for (int v = 0; v < vectors; ++v) runs[v] = liftedRun(blocks[v], which);
      int64_t row = 0;
      for (; row + tileRows <= rows; row += tileRows) addRun<tileRows>(runs, x + row, totals + row);
      for (; row < rows; ++row) addRun<1>(runs, x + row, totals + row);
      x += rows;
    };
    // Unrolled, a long block's fetches would all come at its start.
    if constexpr (runCount == 2) {
      addRows(0);
      addRows(1);
    } else {
      for (int which = 0; which < runCount; ++which) addRows(which);
    }
  }
  const Finish finish = product.finish;
  for (int64_t row = 0; row < rows; ++row) {
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const int64_t j = column + (v * lanes);
      const int64_t at = (row * product.yPitch) + j;
      const int64_t count = product.panel.rows - j;
      if (count > 0) store(finished(totals[row][v], finish, j, at, count), product.y + at, count);
    }
  }
}

template <class Format>
void multiply(const PanelProduct& product) {
  if (product.rows > 1) return multiplyBand<Format, mostVectors, false>(product, 0);
  for (int64_t column = 0; column < product.panel.rows; column += lanes)
    multiplyBand<Format, 1, true>(product, column);
}

/// Writes 32 vectors as that many numbers of each of the first `rows` rows.
HWY_NOINLINE void storeAcross(const Vector* values, float* to, int64_t pitch, int64_t rows) {
  for (int64_t k = 0; k < 32; k += lanes) {
    Vector square[lanes];
    std::copy_n(values + k, lanes, square);
    transpose(square);
    for (int64_t row = 0; row < std::min(rows, lanes); ++row) store(square[row], to + (row * pitch) + k);
  }
}

template <class Format>
void dequantize(const Panel& panel, float* to) {
  using Run = Format::Run;
  const int64_t depth = panel.blocks * Format::elements;
  for (int64_t row = 0; row < panel.rows; row += lanes) {
    for (int64_t number = 0; number < panel.blocks; ++number) {
      Format block;
      block.read(panel.first + (row * panel.pitch) + (number * Format::bytes), panel.pitch);
      for (int which = 0; which < Format::elements / Run::length; ++which) {
        const Run run = block.run(which);
        Vector values[Run::length];
        for (int k = 0; k < Run::length; ++k) {
          const Words code = hn::Sub(signedByte(run.codes[k / 4], k % 4), hn::Set(words, Run::zero));
          values[k] = hn::Mul(hn::ConvertTo(floats, code), run.scales[k * Run::parts / Run::length]);
          if constexpr (Run::hasOffset) values[k] = hn::Add(values[k], run.offset);
        }
        storeAcross(values, to + (row * depth) + (number * Format::elements) + (which * Run::length), depth,
                    panel.rows - row);
      }
    }
  }
}

template <class Format>
const PanelKernel* kernelOf() {
  using Run = Format::Run;
  static constexpr PanelKernel kernel = [] {
    PanelKernel made{.width = lanes * mostVectors,
                     .blockElements = Format::elements,
                     .blockBytes = Format::bytes,
                     .margin = std::max<int64_t>(32 - Format::bytes, 0),
                     .preparedBytes = Format::elements / Run::length * sizeof(Prepared<Run>),
                     .prepare = prepare<Format>,
                     .multiply = multiply<Format>};
    if constexpr (!std::is_same_v<Run, FloatRun>) made.dequantize = dequantize<Format>;
    return made;
  }();
  return &kernel;
}

const PanelKernel* findKernel(Quantization quantization, DType dtype) {
  switch (quantization) {
    case Quantization::q4_0: return kernelOf<Q40>();
    case Quantization::q4_1: return kernelOf<Q41>();
    case Quantization::q5_0: return kernelOf<Q50>();
    case Quantization::q8_0: return kernelOf<Q80>();
    case Quantization::q4_k: return kernelOf<Q4K>();
    case Quantization::q6_k: return kernelOf<Q6K>();
    case Quantization::none: break;
  }
  if (dtype == DType::f32) return kernelOf<Floats<float>>();
  return dtype == DType::f16 ? kernelOf<Floats<hwy::float16_t>>() : kernelOf<Floats<hwy::bfloat16_t>>();
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {

HWY_EXPORT(findKernel);

const PanelKernel& panelKernel(Quantization quantization, DType dtype) {
#if HWY_TARGETS & HWY_AVX2
  // The first processors with AVX-512 have no VNNI.
  if (quantization != Quantization::none && (hwy::SupportedTargets() & HWY_AVX2) != 0 &&
      !__builtin_cpu_supports("avx512vnni"))
    return *N_AVX2::findKernel(quantization, dtype);
#endif
  return *HWY_DYNAMIC_DISPATCH(findKernel)(quantization, dtype);
}

}  // namespace trestle::cpu
#endif
