// Products with stored matrices, and their dequantisation, a panel at a time.
#include <cstring>

#include "contexts/cpu/product/product.h"
#include "contexts/cpu/rules.h"
#include "contexts/cpu/stored/panel.h"
#include "graph/per_thread.h"

namespace trestle::cpu {
namespace {

/// A stored matrix, cut into panels.
class Panels {
 public:
  Panels(const Operand& rows, int64_t quantization)
      : kernel(&panelKernel(static_cast<Quantization>(quantization), rows.dtype)),
        rows_(rows.shape[0]),
        rowBytes_(byteSize(rows.dtype, rows.shape[1])),
        blocks_(divideUp(rowBytes_, kernel->blockBytes)) {}

  int64_t rows() const { return rows_; }
  int64_t blocks() const { return blocks_; }
  int64_t count() const { return divideUp(rows_, kernel->width); }
  int64_t spareBytes() const { return cacheLine + (kernel->width * blocks_ * kernel->blockBytes); }
  const std::byte* start(const void* matrix, int64_t number) const {
    return static_cast<const std::byte*>(matrix) + (number * kernel->width * rowBytes_);
  }

  /// One that would be read beyond its edges is copied into `spare`, and filled up with zeros.
  Panel at(const void* matrix, int64_t number, std::byte* spare) const {
    const Panel panel{start(matrix, number), blocks_ * kernel->blockBytes, blocks_,
                      std::min(kernel->width, rows_ - (number * kernel->width))};
    const bool isWhole = panel.rows == kernel->width && panel.pitch == rowBytes_;
    if (isWhole && number * kernel->width * rowBytes_ >= kernel->margin) return panel;
    std::byte* const copy = spare + cacheLine;
    if (isWhole) {
      std::memcpy(copy, panel.first, panel.rows * rowBytes_);
    } else {
      std::memset(copy, 0, kernel->width * panel.pitch);
      for (int64_t row = 0; row < panel.rows; ++row)
        std::memcpy(copy + (row * panel.pitch), panel.first + (row * rowBytes_), rowBytes_);
    }
    return {copy, panel.pitch, panel.blocks, panel.rows};
  }

  const PanelKernel* kernel;

 private:
  int64_t rows_;
  int64_t rowBytes_;
  int64_t blocks_;
};

/// Where each worker starts to read in the product that ran after this one, last time. A model's products
/// come in the same order for every token, so each ends by fetching the start of the next.
using Sequel = std::vector<const std::byte*>;

class StoredProductKernel final : public Kernel {
 public:
  StoredProductKernel(const Call& call, int threads)
      : epilogue_(finishingOf(call, -1).value()),
        depth_(call.inputs[0].shape[-1]),
        rows_(call.inputs[0].shape.count() / depth_),
        columns_(call.outputs[0].shape[-1]) {
    int64_t column = 0;
    double cycles = 0;
    for (const int64_t quantization : call.attrs.dims("quantizations")) {
      const Operand& operand = call.inputs[1 + matrices_.size()];
      const Matrix& matrix = matrices_.emplace_back(Matrix{Panels(operand, quantization), column, panels_});
      column += matrix.panels.rows();
      panels_ += matrix.panels.count();
      cycles += static_cast<double>(operand.bytes()) * static_cast<double>(rows_ + 8) / 32;
    }
    workers_ = workersFor(threads, cycles);
    // Rows are best left to the worker that made them, while it has enough to be worth decoding for.
    rowParts_ = static_cast<int>(std::clamp<int64_t>(rows_ / 48, 1, workers_));
    while (workers_ % rowParts_ != 0) --rowParts_;
    bandRows_ = evenLength(divideUp(rows_, rowParts_), PanelProduct::mostRows, PanelProduct::rowGrain);
    int64_t xBytes = 0;
    int64_t spareBytes = 0;
    for (const Matrix& matrix : matrices_) {
      xBytes = std::max(xBytes, bandRows_ * matrix.panels.blocks() * matrix.panels.kernel->preparedBytes);
      spareBytes = std::max(spareBytes, matrix.panels.spareBytes());
    }
    x_ = {workspaceBytes, xBytes, workers_};
    spare_ = {workspaceBytes, spareBytes, workers_};
    sequel_ = std::make_shared<Sequel>(threads);
  }

  void run(const Launch& launch) override {
    if (const auto earlier = std::exchange(perThread<std::shared_ptr<Sequel>>(), sequel_)) {
      for (int worker = 0; worker < std::min<int64_t>(workers_, std::ssize(*earlier)); ++worker) {
        const std::byte* const start = startOf(launch, panelsOf(worker).first);
        // A write would take the line out of the other workers' caches.
        if ((*earlier)[worker] != start) (*earlier)[worker] = start;
      }
    }
    parallel(workers_, [this, &launch](int worker) {
      const Range rows = Range{0, rows_}.share(worker % rowParts_, rowParts_, PanelProduct::rowGrain);
      for (int64_t first = rows.first; first < rows.last; first += bandRows_)
        multiply(launch, rows.piece(first, bandRows_), worker);
    });
  }

 private:
  struct Matrix {
    Panels panels;
    /// Among those of all the matrices.
    int64_t firstColumn;
    int64_t firstPanel;
  };

  Range panelsOf(int worker) const {
    return Range{0, panels_}.share(worker / rowParts_, workers_ / rowParts_);
  }
  size_t matrixOf(int64_t panel) const {
    return std::ranges::upper_bound(matrices_, panel, {}, &Matrix::firstPanel) - matrices_.begin() - 1;
  }
  const std::byte* startOf(const Launch& launch, int64_t panel) const {
    const size_t i = matrixOf(panel);
    return matrices_[i].panels.start(launch.inputs[1 + i], panel - matrices_[i].firstPanel);
  }

  void multiply(const Launch& launch, Range band, int worker) const {
    const Finish finish = finishOf(epilogue_, launch);
    const Range share = panelsOf(worker);
    std::byte* const x = x_.in(launch.workspace, worker);
    const PanelKernel* kernel = nullptr;
    for (int64_t panel = share.first; panel < share.last; ++panel) {
      const size_t i = matrixOf(panel);
      const auto& [panels, firstColumn, firstPanel] = matrices_[i];
      if (std::exchange(kernel, panels.kernel) != panels.kernel)
        kernel->prepare(x, static_cast<const float*>(launch.inputs[0]) + (band.first * depth_), depth_,
                        band.size());
      const int64_t column = firstColumn + ((panel - firstPanel) * kernel->width);
      const int64_t corner = (band.first * columns_) + column;
      const std::byte* const next = panel + 1 < share.last ? startOf(launch, panel + 1) : (*sequel_)[worker];
      kernel->multiply(
          {panels.at(launch.inputs[1 + i], panel - firstPanel, spare_.in(launch.workspace, worker)), x,
           band.size(), static_cast<float*>(launch.outputs[0]) + corner, columns_, finish.at(column, corner),
           next != nullptr ? next : startOf(launch, panel)});
    }
  }

  Epilogue epilogue_;
  int64_t depth_;
  int64_t rows_;
  int64_t columns_;
  std::vector<Matrix> matrices_;
  int64_t panels_ = 0;
  int workers_;
  /// Into how many parts the workers divide the rows of x. The rest of their number divides the panels.
  int rowParts_;
  int64_t bandRows_;
  /// Each worker prepares its own, which takes less time than waiting for the others.
  Scratch<std::byte> x_;
  Scratch<std::byte> spare_;
  std::shared_ptr<Sequel> sequel_;
};

class DequantizeKernel final : public Kernel {
 public:
  DequantizeKernel(const Call& call, int threads)
      : panels_(call.inputs[0], call.attrs.integer("quantization")),
        depth_(call.outputs[0].shape[1]),
        workers_(workersFor(threads, static_cast<double>(call.outputs[0].shape.count()))),
        spare_(workspaceBytes, panels_.spareBytes(), workers_) {}

  void run(const Launch& launch) override {
    parallel(workers_, [&](int worker) {
      const Range share = Range{0, panels_.count()}.share(worker, workers_);
      for (int64_t number = share.first; number < share.last; ++number) {
        panels_.kernel->dequantize(
            panels_.at(launch.inputs[0], number, spare_.in(launch.workspace, worker)),
            static_cast<float*>(launch.outputs[0]) + (number * panels_.kernel->width * depth_));
      }
    });
  }

 private:
  Panels panels_;
  int64_t depth_;
  int workers_;
  Scratch<std::byte> spare_;
};

/// Row-major, at any alignment.
void requireRows(Operand& operand) {
  const Dims order = allAxes(operand.shape.size());
  if (!operand.isDense(order)) operand.require(order);
}

bool isUsual(const Operand& operand) {
  return operand.dtype == DType::f32 || operand.dtype == DType::f16 || operand.dtype == DType::bf16;
}

bool isMatrix(const Call& call, size_t input) {
  return input >= 1 && std::cmp_less_equal(input, call.attrs.dims("quantizations").size());
}

bool claimProduct(Call& call) {
  const std::optional<Epilogue> epilogue = finishingOf(call, -1);
  if (!epilogue || !isUsual(call.inputs[0])) return false;
  requireRows(call.inputs[0]);
  for (size_t i = 1; isMatrix(call, i); ++i) {
    if (call.inputs[i].dtype != DType::u8 && !isUsual(call.inputs[i])) return false;
    requireRows(call.inputs[i]);
  }
  requireRows(call.outputs[0]);
  epilogue->require(call);
  return true;
}

/// Of floats it is a plain cast.
bool claimDequantize(Call& call) {
  requireRows(call.inputs[0]);
  requireRows(call.outputs[0]);
  return call.inputs[0].dtype == DType::u8 && isUsual(call.outputs[0]);
}

template <class Made>
std::unique_ptr<Kernel> create(const Call& call, Stream& stream) {
  return std::make_unique<Made>(call, threadsOf(stream));
}

}  // namespace

KernelRule storedProductRule() {
  return widening({claimProduct, create<StoredProductKernel>, true}, isMatrix);
}
KernelRule dequantizeRule() { return widening({claimDequantize, create<DequantizeKernel>}); }

}  // namespace trestle::cpu
