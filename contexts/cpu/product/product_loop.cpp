// A shallow product, a few rows at a time, each piece going straight into the loop that reads it. While a
// piece is multiplied, the loop's other operands are fetched, so an optimizer's update does not wait for
// memory.
#include "contexts/common/gemm.h"
#include "contexts/cpu/product/product.h"
#include "contexts/cpu/rules.h"
#include "graph/lists.h"

namespace trestle::cpu {
namespace {

constexpr int64_t pieceRows = rowGrain / 2;
/// A packed slab of b stays in the second-level cache, beside the pieces.
constexpr int64_t slabFloats = 1 << 17;
constexpr int64_t widestSlab = 1024;
/// Deeper slabs would be narrow, and next to such a product the loop hardly counts.
constexpr int64_t mostDepth = 256;
/// A smaller result stays in the cache anyway.
constexpr int64_t smallestResult = 1 << 16;

class ProductLoopKernel final : public Kernel {
 public:
  ProductLoopKernel(const Call& call, Stream& stream)
      : gemm_(call.parts[0]),
        product_(call.attrs.integer("product")),
        width_(evenLength(gemm_.n, std::min(slabFloats / gemm_.k, widestSlab), kernel_.panelWidth)),
        piecesPerSlab_(divideUp(gemm_.m, pieceRows)),
        serial_({.threads = 1}),
        workers_(workersFor(threadsOf(stream), static_cast<double>(gemm_.m * gemm_.n * (gemm_.k + 32)) / 32)),
        panels_(workspaceBytes, gemm_.k * width_, std::ssize(workers_)),
        strip_(workspaceBytes, gemm_.k * pieceRows, std::ssize(workers_)),
        piece_(workspaceBytes, pieceRows * width_, std::ssize(workers_)) {
    const Call& loop = call.parts[1];
    for (const Operand& operand : joined(loop.inputs, loop.outputs))
      elementBytes_.push_back(operand.shape.count() > 1 ? byteSize(operand.dtype, 1) : 0);
    int64_t bytes = 0;
    for (Worker& worker : workers_) {
      worker.launch = {nullptr, std::vector<void*>(loop.inputs.size()),
                       std::vector<void*>(loop.outputs.size())};
      for (size_t edges = 0; edges < worker.loops.size(); ++edges) {
        const Dims shape{edges % 2 == 1 ? gemm_.m % pieceRows : pieceRows,
                         edges / 2 == 1 ? gemm_.n % width_ : width_};
        if (shape.count() == 0 || shape[1] > gemm_.n) continue;
        worker.loops[edges] = loopRule().create(overPiece(loop, shape), serial_);
        bytes = std::max(bytes, worker.loops[edges]->workspaceBytes);
      }
    }
    memory_ = {workspaceBytes, bytes, std::ssize(workers_)};
    for (int64_t i = 0; i < pieceRows; ++i) {
      stripRows_.push_back(i);
      pieceRows_.push_back(i * width_);
    }
    for (int64_t k = 0; k < gemm_.k; ++k) {
      aDepth_.push_back(k * gemm_.a.columnStride());
      stripDepth_.push_back(k * pieceRows);
    }
  }

  void run(const Launch& launch) override {
    const auto workers = static_cast<int>(workers_.size());
    parallel(workers, [&](int worker) {
      const Range pieces = Range{0, divideUp(gemm_.n, width_) * piecesPerSlab_}.share(worker, workers);
      for (int64_t piece = pieces.first; piece < pieces.last; ++piece) {
        const Range rows = Range{0, gemm_.m}.piece(piece % piecesPerSlab_ * pieceRows, pieceRows);
        const Range columns = Range{0, gemm_.n}.piece(piece / piecesPerSlab_ * width_, width_);
        if (piece == pieces.first || rows.first == 0) {
          kernel_.pack(panels_.in(launch.workspace, worker),
                       static_cast<const float*>(launch.inputs[1]) + (columns.first * gemm_.b.columnStride()),
                       gemm_.b.rowStride(), gemm_.b.columnStride(), gemm_.k, columns.size());
        }
        runPiece(launch, worker, rows, columns);
      }
    });
  }

 private:
  struct alignas(cacheLine) Worker {
    /// For a whole piece, one with fewer rows, one with fewer columns, and one with both.
    std::array<std::unique_ptr<Kernel>, 4> loops;
    Launch launch;
  };

  Call overPiece(Call loop, const Dims& shape) const {
    for (auto* operands : {&loop.inputs, &loop.outputs}) {
      for (Operand& operand : *operands) {
        const int64_t pitch = &operand == &loop.inputs[product_] ? width_ : gemm_.n;
        operand = {operand.dtype,
                   operand.shape.count() > 1 ? shape : Dims{1, 1},
                   {pitch, 1},
                   byteSize(operand.dtype, 1)};
      }
    }
    if (loop.op == &loopOp) loop.attrs = loop.attrs.with("domain", shape);
    return loop;
  }

  void runPiece(const Launch& launch, int worker, Range rows, Range columns) {
    float* const strip = strip_.in(launch.workspace, worker);
    float* const piece = piece_.in(launch.workspace, worker);
    Launch& own = workers_[worker].launch;
    Lookahead ahead;
    const auto part = [&](void* whole, size_t operand) {
      return static_cast<std::byte*>(whole) +
             (((rows.first * gemm_.n) + columns.first) * elementBytes_[operand]);
    };
    for (size_t i = 0; i < own.inputs.size(); ++i) {
      own.inputs[i] =
          i == product_ ? static_cast<void*>(piece) : part(launch.inputs[i < product_ ? i + 2 : i + 1], i);
      if (i != product_ && elementBytes_[i] == sizeof(float))
        ahead.add({static_cast<const float*>(own.inputs[i]), columns.size(), rows.size(), gemm_.n});
    }
    for (size_t i = 0; i < own.outputs.size(); ++i)
      own.outputs[i] = part(launch.outputs[i], own.inputs.size() + i);
    own.workspace = memory_.in(launch.workspace, worker);

    const float* const a = static_cast<const float*>(launch.inputs[0]) + rows.first;
    kernel_.copyRuns(strip, pieceRows, a, aDepth_.data(), gemm_.k, rows.size());
    for (int64_t j = 0; j < columns.size(); j += kernel_.panelWidth) {
      kernel_.multiply({strip,
                        stripRows_.data(),
                        stripDepth_.data(),
                        panels_.in(launch.workspace, worker) + (j * gemm_.k),
                        piece + j,
                        pieceRows_.data(),
                        rows.size(),
                        gemm_.k,
                        std::min(kernel_.panelWidth, columns.size() - j),
                        false,
                        {},
                        &ahead});
    }
    workers_[worker].loops[(rows.size() < pieceRows ? 1 : 0) + (columns.size() < width_ ? 2 : 0)]->run(own);
  }

  const Microkernel& kernel_ = microkernel();
  Gemm gemm_;
  size_t product_;
  /// Of a slab of columns, which is cut into pieces.
  int64_t width_;
  int64_t piecesPerSlab_;
  Stream serial_;
  std::vector<Worker> workers_;
  /// For the loop's inputs, then its outputs; 0 for a single value.
  std::vector<int64_t> elementBytes_;
  std::vector<int64_t> aDepth_;
  std::vector<int64_t> stripRows_;
  std::vector<int64_t> stripDepth_;
  std::vector<int64_t> pieceRows_;
  Scratch<float> panels_;
  Scratch<float> strip_;
  Scratch<float> piece_;
  Scratch<std::byte> memory_;
};

/// It takes sums of outer products, in which a is stored transposed. Each operand of the loop is laid out
/// like the product, or is one value that it reads.
bool claim(Call& call) {
  const Call& loop = call.parts[1];
  const auto follows = [&](const Operand& x) {
    return x.shape == loop.attrs.dims("domain") && x.isDense({0, 1});
  };
  if (call.inputs[0].dtype != DType::f32 || !loop.attrs.expr("body").positions.empty() ||
      !std::ranges::all_of(loop.outputs, follows) || !std::ranges::all_of(loop.inputs, [&](const Operand& x) {
        return follows(x) || x.shape.count() == 1;
      })) {
    return false;
  }
  const Gemm gemm(call.parts[0]);
  return gemm.batch.count() == 1 && gemm.a.rowStride() == 1 && gemm.k > 0 && gemm.k <= mostDepth &&
         gemm.m >= pieceRows && gemm.n >= microkernel().panelWidth && gemm.m * gemm.n >= smallestResult;
}

}  // namespace

KernelRule productLoopRule() {
  return {claim,
          [](const Call& call, Stream& stream) { return std::make_unique<ProductLoopKernel>(call, stream); }};
}

}  // namespace trestle::cpu
