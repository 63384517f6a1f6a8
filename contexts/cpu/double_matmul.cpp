// The f64 matrix product: panels of b are packed, and a is read where it lies.
#include "contexts/common/gemm.h"
#include "contexts/cpu/product/product.h"
#include "contexts/cpu/rules.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/double_matmul.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<double> doubles;
constexpr int64_t doubleLanes = hn::MaxLanes(doubles);
/// A tile's sums, a row of b and an element of a must fit in the registers: 32 of them, or 16.
constexpr int height = 6;
constexpr int vectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr int64_t width = vectors * doubleLanes;

/// Adds rows of a times a panel to c. Rows past the last repeat it, and are not stored.
void multiplyTile(const Gemm& gemm, const double* a, const double* panel, double* c, int64_t rows,
                  int64_t columns, int64_t depth) {
  hn::Vec<hn::ScalableTag<double>> sums[height][vectors];
  const double* starts[height];
  TRESTLE_UNROLL
  for (int i = 0; i < height; ++i) {
    starts[i] = a + (std::min<int64_t>(i, rows - 1) * gemm.a.rowStride());
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) sums[i][v] = hn::Zero(doubles);
  }
  const int64_t step = gemm.a.columnStride();
  for (int64_t at = 0; at < depth * step; at += step, panel += width) {
    TRESTLE_UNROLL
    for (int i = 0; i < height; ++i) {
      const auto factor = hn::Set(doubles, starts[i][at]);
      TRESTLE_UNROLL
      for (int v = 0; v < vectors; ++v)
        sums[i][v] = hn::MulAdd(factor, hn::Load(doubles, panel + (v * doubleLanes)), sums[i][v]);
    }
  }
  double tile[height][width];
  TRESTLE_UNROLL
  for (int i = 0; i < height; ++i) {
    TRESTLE_UNROLL
    for (int v = 0; v < vectors; ++v) hn::StoreU(sums[i][v], doubles, &tile[i][v * doubleLanes]);
  }
  for (int64_t i = 0; i < rows; ++i, c += gemm.n) {
    for (int64_t j = 0; j < columns; ++j) c[j] += tile[i][j];
  }
}

/// Adds a[rows, depth] x b[depth, columns] to c. `panels` has room for b, with its width rounded up to 32.
void multiplyBox(const Gemm& gemm, const double* a, const double* b, double* c, int64_t rows, int64_t columns,
                 int64_t depth, double* panels) {
  const int64_t step = gemm.b.columnStride();
  for (int64_t column = 0; column < columns; column += width) {
    const int64_t given = std::min(width, columns - column);
    for (int64_t k = 0; k < depth; ++k) {
      const double* const from = b + (k * gemm.b.rowStride()) + (column * step);
      double* const to = panels + (column * depth) + (k * width);
      if (step == 1 && given == width) {
        std::memcpy(to, from, width * sizeof(double));
      } else {
        for (int64_t j = 0; j < width; ++j) to[j] = j < given ? from[j * step] : 0;
      }
    }
  }
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width) {
      multiplyTile(gemm, a + (row * gemm.a.rowStride()), panels + (column * depth),
                   c + (row * gemm.n) + column, std::min<int64_t>(height, rows - row),
                   std::min(width, columns - column), depth);
    }
  }
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {
namespace {

HWY_EXPORT(multiplyBox);

/// A square of b with this side stays in the second-level cache.
constexpr int64_t side = 256;

class DoubleMatmulKernel final : public Kernel {
 public:
  DoubleMatmulKernel(const Call& call, int threads)
      : gemm_(call),
        workers_(workersFor(
            threads, static_cast<double>(call.outputs[0].shape.count()) * static_cast<double>(gemm_.k) / 8)),
        panels_(workspaceBytes, std::min(gemm_.k, side) * roundUp(std::min(gemm_.n, side), 32), workers_) {}

  void run(const Launch& launch) override {
    parallel(workers_, [&](int worker) {
      const Range rows = Range{0, gemm_.batch.count() * gemm_.m}.share(worker, workers_);
      for (int64_t row = rows.first, count = 0; row < rows.last; row += count) {
        count = std::min(rows.last - row, gemm_.m - (row % gemm_.m));
        const auto start = [&](int input, const Gemm::Matrix& matrix) {
          return static_cast<const double*>(launch.inputs[input]) +
                 Walk{gemm_.batch, matrix.batchStrides}.offsetOf(row / gemm_.m);
        };
        multiply(start(0, gemm_.a) + (row % gemm_.m * gemm_.a.rowStride()), start(1, gemm_.b),
                 static_cast<double*>(launch.outputs[0]) + (row * gemm_.n), count,
                 panels_.in(launch.workspace, worker));
      }
    });
  }

 private:
  void multiply(const double* a, const double* b, double* c, int64_t rows, double* panels) const {
    std::fill_n(c, rows * gemm_.n, 0.0);
    for (int64_t k = 0; k < gemm_.k; k += side) {
      for (int64_t column = 0; column < gemm_.n; column += side) {
        multiplyBox_(gemm_, a + (k * gemm_.a.columnStride()),
                     b + (k * gemm_.b.rowStride()) + (column * gemm_.b.columnStride()), c + column, rows,
                     std::min(side, gemm_.n - column), std::min(side, gemm_.k - k), panels);
      }
    }
  }

  decltype(&HWY_STATIC_DISPATCH(multiplyBox)) multiplyBox_ = HWY_DYNAMIC_DISPATCH(multiplyBox);
  Gemm gemm_;
  int workers_;
  Scratch<double> panels_;
};

}  // namespace

std::unique_ptr<Kernel> createDoubleMatmul(const Call& call, int threads) {
  return std::make_unique<DoubleMatmulKernel>(call, threads);
}

}  // namespace trestle::cpu
#endif
