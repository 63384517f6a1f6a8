// Products with stored matrices, and their dequantisation, a panel at a time.
#include <cstring>

#include "contexts/cpu/product/product.h"
#include "contexts/cpu/rules.h"
#include "contexts/cpu/stored/panel.h"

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

class StoredProductKernel final : public Kernel {
 public:
  StoredProductKernel(const Call& call, int threads)
      : epilogue_(finishingOf(call, -1).value()),
        depth_(call.inputs[0].shape[-1]),
        rows_(call.inputs[0].shape.count() / depth_),
        columns_(call.outputs[0].shape[-1]),
        bandRows_(evenLength(rows_, PanelProduct::mostRows, rowsTogether)) {
    int64_t column = 0;
    int64_t spareBytes = 0;
    double cycles = 0;
    for (const int64_t quantization : call.attrs.dims("quantizations")) {
      const Operand& operand = call.inputs[1 + matrices_.size()];
      const Panels panels(operand, quantization);
      const auto same =
          std::ranges::find(matrices_, panels.kernel, [](auto& other) { return other.panels.kernel; });
      const bool isNew = same == matrices_.end();
      const int64_t xBytes = bandRows_ * panels.blocks() * panels.kernel->preparedBytes;
      matrices_.push_back(
          {panels, column, panels_, isNew, isNew ? Scratch<std::byte>(workspaceBytes, xBytes) : same->x});
      column += panels.rows();
      panels_ += panels.count();
      spareBytes = std::max(spareBytes, panels.spareBytes());
      cycles += static_cast<double>(operand.bytes()) * static_cast<double>(bandRows_ + 8) / 32;
    }
    workers_ = workersFor(threads, cycles);
    preparers_ = workersFor(workers_, static_cast<double>(std::min(rows_, bandRows_) * depth_));
    spare_ = {workspaceBytes, spareBytes, workers_};
  }

  void run(const Launch& launch) override {
    for (int64_t first = 0; first < rows_; first += bandRows_) {
      const Range band = Range{0, rows_}.piece(first, bandRows_);
      parallel(preparers_, [&](int worker) {
        for (const Matrix& matrix : matrices_) {
          if (!matrix.prepares) continue;
          matrix.panels.kernel->prepare(
              matrix.x.in(launch.workspace), static_cast<const float*>(launch.inputs[0]) + (first * depth_),
              depth_, band.size(), Range{0, band.size()}.share(worker, preparers_, rowsTogether));
        }
      });
      parallel(workers_, [&](int worker) {
        multiply(launch, band, Range{0, panels_}.share(worker, workers_), worker);
      });
    }
  }

 private:
  /// What is prepared of so many rows fills whole cache lines.
  static constexpr int64_t rowsTogether = 4;

  struct Matrix {
    Panels panels;
    /// Among those of all the matrices.
    int64_t firstColumn;
    int64_t firstPanel;
    /// Matrices of one format share their prepared x.
    bool prepares;
    Scratch<std::byte> x;
  };

  void multiply(const Launch& launch, Range band, Range share, int worker) const {
    const Finish finish = finishOf(epilogue_, launch);
    for (size_t i = 0; i < matrices_.size(); ++i) {
      const Matrix& matrix = matrices_[i];
      const Panels& panels = matrix.panels;
      const void* const stored = launch.inputs[1 + i];
      const int64_t last = std::min(share.last - matrix.firstPanel, panels.count());
      for (int64_t number = std::max<int64_t>(share.first - matrix.firstPanel, 0); number < last; ++number) {
        const int64_t column = matrix.firstColumn + (number * panels.kernel->width);
        const int64_t corner = (band.first * columns_) + column;
        const bool endsMatrix = number + 1 == panels.count() && i + 1 < matrices_.size();
        const std::byte* const next = endsMatrix ? static_cast<const std::byte*>(launch.inputs[2 + i])
                                                 : panels.start(stored, std::min(number + 1, last - 1));
        panels.kernel->multiply({panels.at(stored, number, spare_.in(launch.workspace, worker)),
                                 matrix.x.in(launch.workspace), band.size(),
                                 static_cast<float*>(launch.outputs[0]) + corner, columns_,
                                 finish.at(column, corner), next});
      }
    }
  }

  Epilogue epilogue_;
  int64_t depth_;
  int64_t rows_;
  int64_t columns_;
  int64_t bandRows_;
  std::vector<Matrix> matrices_;
  int64_t panels_ = 0;
  int workers_;
  int preparers_;
  Scratch<std::byte> spare_;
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
