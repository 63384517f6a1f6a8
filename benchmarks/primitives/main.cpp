// Times the primitives on f32 beside a rival, from 10^3 elements up. Usage: primitives [ENGINE [PATTERN]]
#include <chrono>
#include <cmath>
#include <functional>
#include <numeric>
#include <regex>

#include "graph/ops/scan.h"
#include "primitives/primitives.h"
#include "tensor/create.h"
#ifdef __CUDACC__
#include "benchmarks/primitives/vendor.cuh"
#endif

namespace trestle::primitives {
namespace {

/// The rivals on the host: plain loops on one thread, and memcpy.
struct Loops {
  static void sum(const View<float>& x, float* y) {
    float total = 0;
    for (int64_t i = 0; i < x.shape[0]; ++i) total += x.data[i * x.strides[0]];
    *y = total;
  }
  static void scan(const View<float>& x, float* y) {
    float total = 0;
    for (int64_t i = 0; i < x.shape[0]; ++i) y[i] = total += x.data[i * x.strides[0]];
  }
  static void copy(const float* x, float* y, int64_t count) { std::memcpy(y, x, count * sizeof(float)); }
  static void product(const View<float>& a, const float* x, float* y, bool vectorFirst) {
    if (vectorFirst) std::fill_n(y, a.shape[1], 0);
    for (int64_t i = 0; i < a.shape[0]; ++i) {
      const float* row = a.data + (i * a.strides[0]);
      if (vectorFirst) {
        for (int64_t j = 0; j < a.shape[1]; ++j) y[j] += x[i] * row[j];
      } else {
        y[i] = std::inner_product(row, row + a.shape[1], x, 0.F);
      }
    }
  }
};

/// From -1 to 1.
struct Noise {
  constexpr float operator()(int64_t i) const {
    return static_cast<float>(
               static_cast<int32_t>(static_cast<uint64_t>(i) * i * 0x9e3779b97f4a7c15U >> 32U)) *
           0x1p-31F;
  }
};

struct Exceeds {
  constexpr bool operator()(float x) const { return x > 2; }
};

using Action = std::function<void()>;

template <class Rival>
class Benchmark {
 public:
  Benchmark(Context& engine, const Rival& rival, std::string filter)
      : engine_(engine),
        rival_(rival),
        filter_(std::move(filter)),
        x_(mapReduceOver({}, Noise(), std::plus(), 0.F, positions(engine, {2 * most_}))),
        y_(engine, {most_}) {}

  void run() const {
    fmt::print("| Case | us | GB/s | Rival | us | GB/s | Speed |\n|---|--:|--:|---|--:|--:|--:|\n");
    for (const int64_t stride : {1, 2}) {
      for (int64_t count = 1000; count <= most_; count *= 10) line(x_.slice(0, 0, count * stride, stride));
    }
    for (int64_t count = 1000; count <= most_; count *= 10) {
      const auto side = static_cast<int64_t>(std::sqrt(count));
      for (const int64_t width : {int64_t{10}, int64_t{100}, side, count / 100, count / 10})
        products(dense({count / width, width}));
    }
    products(dense({4096, 4096}));
    products(dense({8192, 8192}));
    products(dense({8192, 16384}).slice(1, 0, 8192));
    axes(most_ / 1000);
    for (const int64_t count : {most_, 4 * most_}) {
      const View<uint8_t> bytes{reinterpret_cast<uint8_t*>(x_.data), {count}, {1}, &engine_};
      besideCopy(
          "reduce u8 " + toString(bytes.shape), count / 4, [&] { reduce(std::plus(), 0.F, bytes); },
          count / 4);
    }
    copies(dense({most_ / 10000, 10000}));
    scans();
  }

 private:
  View<float> dense(const Dims& shape) const { return {x_.data, shape, denseStrides(shape), &engine_}; }

  static std::string describe(const View<float>& x) {
    return toString(x.shape) + (x.strides == denseStrides(x.shape) ? "" : " by " + toString(x.strides));
  }

  void line(const View<float>& x) const {
    const int64_t count = x.shape[0];
    row(
        "reduce " + describe(x), count, [&] { reduce(std::plus(), 0.F, x); }, "sum", count,
        [&] { rival_.sum(x, y_.data); });
    row(
        "scan " + describe(x), 2 * count, [&] { scan(0, std::plus(), 0.F, x); }, "scan", 2 * count,
        [&] { rival_.scan(x, y_.data); });
    const View<float> to = y_.slice(0, 0, count);
    besideCopy("copy " + describe(x), 2 * count, [&] { copy(to, x); }, count);
    if (count < most_) return;
    besideCopy("argmax " + describe(x), count, [&] { argmax(x); }, count);
    besideCopy("find nothing " + describe(x), count, [&] { findFirst(Exceeds(), x); }, count);
  }

  void products(const View<float>& a) const {
    const int64_t count = a.shape.count() + a.shape[0] + a.shape[1];
    const View<float> right = x_.slice(0, most_, most_ + a.shape[1]);
    const View<float> left = x_.slice(0, most_, most_ + a.shape[0]);
    row(
        "matvec " + describe(a), count, [&] { matvec(std::multiplies(), std::plus(), 0.F, a, right); },
        "gemv", count, [&] { rival_.product(a, right.data, y_.data, false); });
    row(
        "vecmat " + describe(a), count, [&] { vecmat(std::multiplies(), std::plus(), 0.F, left, a); }, "gemv",
        count, [&] { rival_.product(a, left.data, y_.data, true); });
  }

  /// Shapes of 1000 * `n` elements.
  void axes(int64_t n) const {
    const auto over = [&](const View<float>& x, const std::vector<Dims>& choices) {
      for (const Dims& axes : choices) {
        Dims kept = x.shape;
        for (const int64_t axis : axes) kept[axis] = 1;
        besideCopy(
            fmt::format("reduce {} over {}", describe(x), toString(axes)), x.shape.count() + kept.count(),
            [&] { reduceOver(axes, std::plus(), 0.F, x); }, x.shape.count());
      }
    };
    over(dense({n / 1000, 1000, 1000}), {{0}, {1}, {2}, {0, 1}, {0, 2}, {1, 2}});
    over(dense({n / 1000, 999, 1001}), {{1}, {2}, {0, 2}});
    over(dense({n / 100, 100, 40, 25}), {{0, 2}, {1, 3}, {0, 2, 3}});
    for (const int64_t narrow : {3, 16, 64}) {
      over(dense({1000 * n / narrow, narrow}), {{0}, {1}});
      over(dense({narrow, 1000 * n / narrow}), {{0}, {1}});
    }
    over(dense({n / 1000, 1000, 1000}).transpose(0, 2), {{0}, {2}});
    over(dense({n, 2000}).slice(1, 0, 1000), {{0}, {1}});
    over(dense({n, 1000}).flip(1), {{0}, {1}});
  }

  void copies(const View<float>& x) const {
    const int64_t count = x.shape.count();
    const View<float> to{y_.data, x.shape, x.strides, &engine_};
    besideCopy("copy<4> " + describe(x), 2 * count, [&] { copy<4>(to, x); }, count);
    besideCopy("copy<8> " + describe(x), 2 * count, [&] { copy<8>(to, x); }, count);
    besideCopy("copy<16> " + describe(x), 2 * count, [&] { copy<16>(to, x); }, count);
    const View<float> turned = dense({x.shape[1], x.shape[0]}).transpose();
    besideCopy("copy " + describe(turned), 2 * count, [&] { copy(to, turned); }, count);
  }

  void scans() const {
    const EngineScope scope(engine_.name);
    for (const int64_t count : {10000, 1000000, 100000000}) {
      for (int64_t width = 1; width < count; width *= 10) {
        const Tensor x = wrap(x_.data, {count / width, width});
        for (int axis = 0; axis < (width == 1 ? 1 : 2); ++axis)
          besideCopy(
              fmt::format("cumsum {} along {}", toString(x.shape()), axis), 2 * count,
              [&] { cumsum(x, axis); }, count);
      }
    }
  }

  void besideCopy(const std::string& name, int64_t moved, const Action& ours, int64_t copied) const {
    row(name, moved, ours, "memcpy", 2 * copied, [&] { rival_.copy(x_.data, y_.data, copied); });
  }

  /// Each side must read and write this many elements. The two take turns, and the best window of each
  /// counts.
  void row(const std::string& name, int64_t moved, const Action& ours, const char* rivalName,
           int64_t rivalMoved, const Action& theirs) const {
    if (!std::regex_search(name, std::regex(filter_))) return;
    constexpr double window = 2e-3;
    const std::array actions{&ours, &theirs};
    std::array best{HUGE_VAL, HUGE_VAL};
    for (int round = 0; round < 7; ++round) {
      for (const int side : {0, 1})
        best[side] = std::min(best[side], seconds(*actions[side], 1 + static_cast<int>(window / best[side])));
    }
    const double rate = static_cast<double>(moved) * sizeof(float) / best[0] / 1e9;
    const double rivalRate = static_cast<double>(rivalMoved) * sizeof(float) / best[1] / 1e9;
    fmt::print("| {} | {:.2f} | {:.1f} | {} | {:.2f} | {:.1f} | {:.2f} |\n", name, best[0] * 1e6, rate,
               rivalName, best[1] * 1e6, rivalRate, rate / rivalRate);
  }

  double seconds(const Action& action, int repeats) const {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) action();
    Queue::of(engine_)->synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
  }

  Context& engine_;
  const Rival& rival_;
  std::string filter_;
  int64_t most_ = engine_.isHost() ? 100000000 : 1000000000;
  Buffer<float> x_;
  Buffer<float> y_;
};

}  // namespace
}  // namespace trestle::primitives

int main(int count, char** arguments) try {
  using namespace trestle::primitives;
  trestle::Context& engine = engineNamed(count > 1 ? arguments[1] : "auto");
  const std::string filter = count > 2 ? arguments[2] : "";
#ifdef __CUDACC__
  if (!engine.isHost()) {
    const Vendor vendor(engine);
    const Benchmark benchmark(engine, vendor, filter);
    benchmark.run();
    return 0;
  }
#endif
  Benchmark(engine, Loops(), filter).run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
