#include "convert/gguf_blocks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

namespace trestle {
namespace {

template <size_t size>
using Run = std::span<const float, size>;

/// Returns what a reader will find there.
float putHalf(uint8_t* to, float value) {
  const Float16 half(value);
  std::memcpy(to, &half.bits, sizeof half.bits);
  return static_cast<float>(half);
}

/// 0 for a step so small that f16 rounds it to 0 too.
float inverse(float step) { return std::abs(step) < 1e-30F ? 0 : 1 / step; }

/// The first value of the largest size, with its sign.
float extreme(std::span<const float> x) {
  return *std::ranges::max_element(x, {}, [](float value) { return std::abs(value); });
}

/// The nearest whole number from 0 to `top`.
int nearest(float value, int top) {
  return static_cast<int>(std::min(std::max(value + 0.5F, 0.F), static_cast<float>(top)));
}

// The blocks of 32 take their step from their extremes, as GGUF's own tools do, and so have the same bytes.

std::array<int, 32> centredLevels(Run<32> x, int middle, uint8_t* stepTo) {
  const float step = extreme(x) / static_cast<float>(-middle);
  putHalf(stepTo, step);
  const float perStep = inverse(step);
  std::array<int, 32> levels{};
  for (size_t i = 0; i < 32; ++i)
    levels[i] =
        std::min(static_cast<int>((x[i] * perStep) + (static_cast<float>(middle) + 0.5F)), (2 * middle) - 1);
  return levels;
}

/// The low four bits of two runs, in the two halves of each byte.
void putNibbles(uint8_t* to, const int* low, const int* high, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = (low[i] & 15) | ((high[i] & 15) << 4);
}

void putQ40(const float* x, uint8_t* to) {
  const auto levels = centredLevels(Run<32>(x, 32), 8, to);
  putNibbles(to + 2, levels.data(), &levels[16], 16);
}

void putQ50(const float* x, uint8_t* to) {
  const auto levels = centredLevels(Run<32>(x, 32), 16, to);
  for (size_t i = 0; i < 32; ++i) to[2 + (i / 8)] |= (levels[i] >> 4) << (i % 8);
  putNibbles(to + 6, levels.data(), &levels[16], 16);
}

void putQ41(const float* x, uint8_t* to) {
  const auto [least, most] = std::ranges::minmax(Run<32>(x, 32));
  const float step = (most - least) / 15;
  putHalf(to, step);
  putHalf(to + 2, least);
  std::array<int, 32> levels{};
  for (size_t i = 0; i < 32; ++i) levels[i] = nearest((x[i] - least) * inverse(step), 15);
  putNibbles(to + 4, levels.data(), &levels[16], 16);
}

void putQ80(const float* x, uint8_t* to) {
  const float step = std::abs(extreme({x, 32})) / 127;
  putHalf(to, step);
  for (size_t i = 0; i < 32; ++i) to[2 + i] = static_cast<uint8_t>(std::lround(x[i] * inverse(step)));
}

// The blocks of 256 are runs whose steps are themselves whole multiples of one f16. Each run's grid is
// searched for, and then the multiples around it are tried.

/// Level n stands for first + n * step.
struct Grid {
  float first = 0;
  float step = 0;
};

/// The least-squares problem of one run, on levels from 0 to `top`.
template <size_t size, int top>
class Fit {
 public:
  explicit Fit(Run<size> x) : x_(x) {
    // A model suffers more from an error in a large weight.
    float squares = 0;
    for (const float value : x) squares += value * value;
    const float typical = std::sqrt(squares / size);
    for (size_t i = 0; i < size; ++i) {
      weights_[i] = typical == 0 ? 1 : 1 + (std::abs(x[i]) / typical);
      total_ += weights_[i];
      totalX_ += weights_[i] * x[i];
    }
  }

  std::array<int, size> levels(Grid grid) const {
    const float perStep = inverse(grid.step);
    std::array<int, size> found{};
    for (size_t i = 0; i < size; ++i) found[i] = nearest((x_[i] - grid.first) * perStep, top);
    return found;
  }

  float error(Grid grid) const {
    const std::array<int, size> n = levels(grid);
    return sum([&](size_t i) {
      const float miss = grid.first + (static_cast<float>(n[i]) * grid.step) - x_[i];
      return miss * miss;
    });
  }

  /// The best grid for the levels that this one gives, with 0 at the level `zero`.
  Grid refitAround(Grid grid, int zero) const {
    const std::array<int, size> n = levels(grid);
    const float step =
        sum([&](size_t i) { return static_cast<float>(n[i] - zero) * x_[i]; }) *
        inverse(sum([&](size_t i) { return static_cast<float>((n[i] - zero) * (n[i] - zero)); }));
    return {static_cast<float>(-zero) * step, step};
  }

  /// The same with any first value that is not above 0.
  Grid refit(Grid grid) const {
    const std::array<int, size> n = levels(grid);
    const float mean = sum([&](size_t i) { return static_cast<float>(n[i]); }) / total_;
    const auto centred = [&](size_t i) { return static_cast<float>(n[i]) - mean; };
    const float spread = sum([&](size_t i) { return centred(i) * centred(i); });
    if (spread < 0.1F) return grid;  // All are on one level.
    const float step = sum([&](size_t i) { return centred(i) * x_[i]; }) / spread;
    const float first = (totalX_ / total_) - (mean * step);
    return first > 0 ? refitAround(grid, 0) : Grid{first, step};
  }

  /// Which of the `count` candidates has the least error.
  template <class Candidate>
  int best(int count, const Candidate& candidate) const {
    std::pair<float, int> least{error(candidate(0)), 0};
    for (int i = 1; i < count; ++i) least = std::min(least, {error(candidate(i)), i});
    return least.second;
  }

 private:
  /// Weighted. It is written in lanes, since the compiler may not reorder a sum itself.
  template <class Term>
  float sum(const Term& term) const {
    std::array<float, size> terms{};
    for (size_t i = 0; i < size; ++i) terms[i] = weights_[i] * term(i);
    std::array<float, 4> lanes{};
    for (size_t i = 0; i < size; i += 4) {
      for (size_t lane = 0; lane < 4; ++lane) lanes[lane] += terms[i + lane];
    }
    return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
  }

  Run<size> x_;
  std::array<float, size> weights_{};
  float total_ = 0;
  float totalX_ = 0;
};

void putQ4K(const float* x, uint8_t* to) {
  using RunFit = Fit<32, 15>;
  std::array<float, 8> steps{};
  std::array<float, 8> offsets{};
  for (size_t run = 0; run < 8; ++run) {
    const Run<32> values(x + (32 * run), 32);
    const RunFit fit(values);
    const float least = std::min(std::ranges::min(values), 0.F);
    const float range = std::ranges::max(values) - least;
    // The range is spread over 14.4 to 16.2 steps, from its lower end or from its upper.
    const auto candidate = [&](int i) {
      const float step = range / (14.4F + (0.3F * static_cast<float>(i >> 1)));
      return fit.refit({i % 2 == 0 ? least : std::min(least + range - (15 * step), 0.F), step});
    };
    const Grid grid = fit.refit(candidate(fit.best(14, candidate)));
    steps[run] = grid.step;
    offsets[run] = -grid.first;
  }
  const float stepUnit = putHalf(to, std::ranges::max(steps) / 63);
  const float offsetUnit = putHalf(to + 2, std::ranges::max(offsets) / 63);
  std::array<std::array<int, 32>, 8> levels{};
  for (size_t run = 0; run < 8; ++run) {
    const RunFit fit(Run<32>(x + (32 * run), 32));
    const auto multiples = [&](int i) {
      return std::array{nearest((steps[run] * inverse(stepUnit)) + (i % 2 == 0 ? -0.5F : 0.5F), 63),
                        nearest((offsets[run] * inverse(offsetUnit)) + (i < 2 ? -0.5F : 0.5F), 63)};
    };
    const auto candidate = [&](int i) {
      return Grid{-offsetUnit * static_cast<float>(multiples(i)[1]),
                  stepUnit * static_cast<float>(multiples(i)[0])};
    };
    const int chosen = fit.best(4, candidate);
    levels[run] = fit.levels(candidate(chosen));
    for (size_t which = 0; which < 2; ++which) {
      // The last four runs keep their top two bits above the six of the first four.
      const int multiple = multiples(chosen)[which];
      to[4 + (4 * which) + (run % 4)] |= run < 4 ? multiple : (multiple >> 4) << 6;
      if (run >= 4) to[8 + run] |= (multiple & 15) << (4 * which);
    }
  }
  for (size_t run = 0; run < 8; run += 2)
    putNibbles(to + 16 + (16 * run), levels[run].data(), levels[run + 1].data(), 32);
}

void putQ6K(const float* x, uint8_t* to) {
  using RunFit = Fit<16, 63>;
  const auto centred = [](float step) { return Grid{-32 * step, step}; };
  std::array<float, 16> steps{};
  for (size_t run = 0; run < 16; ++run) {
    const Run<16> values(x + (16 * run), 16);
    const RunFit fit(values);
    const float far = extreme(values);
    const auto candidate = [&](int i) {
      return fit.refitAround(centred(far / (-32.25F + (0.25F * static_cast<float>(i)))), 32);
    };
    steps[run] = candidate(fit.best(12, candidate)).step;
  }
  const float unit = putHalf(to + 208, extreme(steps) / -128);
  std::array<int, 256> levels{};
  for (size_t run = 0; run < 16; ++run) {
    const RunFit fit(Run<16>(x + (16 * run), 16));
    const auto multiple = [&](int i) {
      return nearest((steps[run] * inverse(unit)) + 127.5F + static_cast<float>(i), 255) - 128;
    };
    const auto candidate = [&](int i) { return centred(unit * static_cast<float>(multiple(i))); };
    const int chosen = fit.best(2, candidate);
    to[192 + run] = static_cast<uint8_t>(multiple(chosen));
    std::ranges::copy(fit.levels(candidate(chosen)), &levels[16 * run]);
  }
  for (size_t half = 0; half < 2; ++half) {
    const int* own = &levels[128 * half];
    putNibbles(to + (64 * half), own, own + 64, 64);
    for (size_t i = 0; i < 128; ++i) to[128 + (32 * half) + (i % 32)] |= (own[i] >> 4) << (2 * (i / 32));
  }
}

}  // namespace

std::vector<std::byte> quantize(std::span<const float> values, const GgufType& type, int64_t threads) {
  // Steps and offsets are f16 too.
  const float limit = type.dtype == DType::bf16 ? 3e38F : 65504;
  const auto unfit = std::ranges::find_if(values, [&](float value) { return !(std::abs(value) <= limit); });
  if (type.dtype != DType::f32 && unfit != values.end())
    throw InputError("it has the value {}, which {} cannot hold", *unfit, type.name);

  const int64_t count = std::ssize(values);
  std::vector<std::byte> bytes(type.bytes(count));
  if (type.quantization == Quantization::none) {
    copyStrided({count}, type.dtype, bytes.data(), {1}, DType::f32, values.data(), {1});
    return bytes;
  }
  // By Quantization, after `none`. Each starts from zeros.
  constexpr std::array writers{putQ40, putQ41, putQ50, putQ80, putQ4K, putQ6K};
  const auto put = writers.at(static_cast<size_t>(type.quantization) - 1);
  const BlockInfo& block = info(type.quantization);
  const int64_t blocks = count / block.elements;
  const int64_t shares = std::clamp<int64_t>(count >> 16, 1, std::max<int64_t>(threads, 1));
  std::vector<std::jthread> team;
  for (int64_t share = 0; share < shares; ++share) {
    team.emplace_back([&, share] {
      for (int64_t i = blocks * share / shares; i < blocks * (share + 1) / shares; ++i)
        put(&values[i * block.elements], reinterpret_cast<uint8_t*>(&bytes[i * block.bytes]));
    });
  }
  team.clear();
  return bytes;
}

}  // namespace trestle
