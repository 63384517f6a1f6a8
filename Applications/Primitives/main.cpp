// A tour of the parallel primitives. Usage: primitives_tour [ENGINE]
#include <functional>
#include <iostream>
#include <limits>

#include "tensor/primitives.h"
#include "tensor/tensor.h"

using namespace trestle;
using namespace trestle::primitives;

namespace {

/// A number in (-1, 1), in one byte: the middle of one of 256 equal steps.
struct Unit {
  int8_t step = 0;

  static constexpr Unit nearest(float value) {
    return {static_cast<int8_t>(static_cast<int>(std::clamp((value + 1) * 128, 0.F, 255.F)) - 128)};
  }
  constexpr explicit operator float() const { return (static_cast<float>(step) + 0.5F) / 128; }
};

/// Products of these do not commute.
struct Matrix {
  int64_t a = 1, b = 0, c = 0, d = 1;  // NOLINT(readability-isolate-declaration)

  constexpr Matrix operator*(const Matrix& m) const {
    return {a * m.a + b * m.c, a * m.b + b * m.d, c * m.a + d * m.c, c * m.b + d * m.d};
  }
};

template <class T>
void show(const char* label, const std::vector<T>& values) {
  std::cout << label << ':';
  for (const T& value : values) std::cout << ' ' << value;
  std::cout << '\n';
}

void reduceBytes(Context& engine) {
  std::vector<Unit> ramp(1000000);
  for (size_t i = 0; i < ramp.size(); ++i) ramp[i] = Unit::nearest(static_cast<float>(i) * 1e-6F);
  const Buffer<Unit> x(engine, {4, 250000}, ramp);

  // Each byte is widened as it is read, so there is no copy in f32.
  resetPeakMemory(engine.name);
  show("sums of the rows", reduceOver({1}, std::plus(), 0.F, x).toVector());
  const auto product = [] TRESTLE_ANYWHERE(Unit a, Unit b) { return float(a) * float(b); };
  show("first row . last row, reversed",
       mapReduce(product, std::plus(), 0.F, x.slice(0, 0, 1), x.slice(0, 3, 4).flip(1)).toVector());
  const MemoryStats memory = memoryStats(engine.name);
  std::cout << "that took " << memory.peak - memory.inUse << " more bytes\n";

  const auto aboveHalf = [] TRESTLE_ANYWHERE(Unit a) { return float(a) > 0.5F; };
  std::cout << "first above a half: " << findFirst(aboveHalf, x).value() << '\n';
}

void scanMatrices(Context& engine) {
  // The convergents of a continued fraction are the running products of these.
  std::vector<Matrix> terms;
  for (const int64_t term : {3, 7, 15, 1}) terms.push_back({term, 1, 1, 0});
  std::cout << "pi is near";
  for (const Matrix& m : scan(0, std::multiplies(), Matrix(), Buffer<Matrix>(engine, {4}, terms)).toVector())
    std::cout << ' ' << m.a << '/' << m.c;
  std::cout << '\n';
}

void shortestPaths(Context& engine) {
  constexpr float none = std::numeric_limits<float>::infinity();
  const Buffer<float> roads(engine, {4, 4},
                            {0, 5, 1, none, none, 0, none, 1, none, 2, 0, 7, none, none, none, 0});
  Buffer<float> distances(engine, {4}, {0, none, none, none});
  const auto shorter = [] TRESTLE_ANYWHERE(float a, float b) { return b < a ? b : a; };
  for (int hop = 0; hop < 3; ++hop) distances = vecmat(std::plus(), shorter, none, distances, roads);
  show("distances from town 0", distances.toVector());
  show("the farthest", argmax(distances).toVector());
}

void withTensors(Context& engine) {
  const EngineScope scope(engine.name);
  const Tensor x = reshape(arange(6), {2, 3});
  const Tensor turned = empty({3, 2}, DType::i64);
  copy<8>(viewOf<int64_t>(turned), viewOf<const int64_t>(x).transpose());
  show("transposed", turned.toVector<int64_t>());
}

}  // namespace

int main(int count, char** arguments) try {
  Context& engine = engineNamed(count > 1 ? arguments[1] : "cpu");
  reduceBytes(engine);
  scanMatrices(engine);
  shortestPaths(engine);
  withTensors(engine);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
