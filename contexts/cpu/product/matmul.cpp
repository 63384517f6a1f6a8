#include "contexts/common/gemm.h"
#include "contexts/cpu/gelu.h"
#include "contexts/cpu/product/product.h"
#include "contexts/cpu/rules.h"
#include "graph/lists.h"

namespace trestle::cpu {
namespace {

/// Where product `number` of the batch starts in a matrix, in elements.
int64_t startOf(const Gemm& gemm, const Gemm::Matrix& matrix, int64_t number) {
  return Walk{gemm.batch, matrix.batchStrides}.offsetOf(number);
}

/// A batch that shares its b is one product, whose rows need not be evenly spaced.
bool sharesB(const Gemm& gemm) {
  return std::ranges::all_of(gemm.b.batchStrides, [](int64_t stride) { return stride == 0; });
}

Walk rowsOf(const Gemm& gemm) {
  Walk rows = sharesB(gemm) ? Walk{gemm.batch, gemm.a.batchStrides} : Walk{};
  rows.shape.push_back(gemm.m);
  rows.strides.push_back(gemm.a.rowStride());
  return rows;
}

double termsOf(const Gemm& gemm) {
  return static_cast<double>(gemm.batch.count() * gemm.m * gemm.n) * static_cast<double>(gemm.k);
}

/// Empty unless the matrix has rows without gaps.
Lookahead::Region regionOf(const Operand& matrix, const void* address, bool isWritten) {
  if (matrix.strides[1] != 1) return {};
  return {static_cast<const float*>(address), matrix.shape[1], matrix.shape[0], matrix.strides[0], isWritten};
}

/// What follows the product: an epilogue, and then perhaps GELU.
struct Finishing {
  explicit Finishing(Call call) {
    const Expr* body = call.epilogue();
    const bool isF32 = call.outputs[0].dtype == DType::f32;
    if (const auto found = body != nullptr && isF32 ? geluAt(*body, body->results[0]) : std::nullopt) {
      gelu = found->factor;
      Expr before = *body;
      before.results = {found->argument};
      call.attrs = call.attrs.with("epilogue", std::make_shared<const Expr>(std::move(before)));
    }
    epilogue = finishingOf(call, -1);
  }

  std::optional<Epilogue> epilogue;
  float gelu = 0;
};

class MatmulKernel final : public Kernel {
 public:
  MatmulKernel(const Call& call, int threads)
      : gemm_(call),
        finishing_(call),
        keepsB_(call.inputs[1].steady && call.inputs[1].shape.count() == gemm_.k * gemm_.n),
        products_(sharesB(gemm_) ? 1 : gemm_.batch.count()),
        // The threads share the batch if it is large enough, and otherwise each product.
        workers_(products_ >= threads ? workersFor(threads, termsOf(gemm_) / 8) : 1),
        product_({rowsOf(gemm_),
                  {{gemm_.k}, {gemm_.a.columnStride()}},
                  gemm_.n,
                  gemm_.b.rowStride(),
                  gemm_.b.columnStride(),
                  gemm_.n,
                  keepsB_,
                  finishing_.gelu},
                 workers_ > 1 ? 1 : threads),
        memory_(workspaceBytes, product_.workspaceBytes, workers_) {
    if (call.attrs.has("read") && gemm_.m > 1) {
      upcoming_ = part(call.inputs, 2);
      firstWritten_ = call.attrs.integer("read");
    }
  }

  void prepare(const Launch& launch) override {
    if (keepsB_) product_.keep(static_cast<const float*>(launch.inputs[1]));
  }

  void run(const Launch& launch) override {
    const Finish finish = finishOf(finishing_.epilogue.value(), launch);
    parallel(workers_, [&](int worker) {
      Lookahead later;
      for (size_t i = 0; i < upcoming_.size(); ++i)
        later.add(regionOf(upcoming_[i], launch.inputs[2 + i], i >= firstWritten_));
      later.finishWith(gemm_.m * gemm_.n * gemm_.k / microkernel().lanes);
      const Range numbers = Range{0, products_}.share(worker, workers_);
      for (int64_t number = numbers.first; number < numbers.last; ++number) {
        const int64_t result = startOf(gemm_, gemm_.c, number);
        product_.run(static_cast<const float*>(launch.inputs[0]) + startOf(gemm_, gemm_.a, number),
                     static_cast<const float*>(launch.inputs[1]) + startOf(gemm_, gemm_.b, number),
                     static_cast<float*>(launch.outputs[0]) + result, finish.at(0, result),
                     memory_.in(launch.workspace, worker), upcoming_.empty() ? nullptr : &later);
      }
    });
  }

 private:
  Gemm gemm_;
  Finishing finishing_;
  bool keepsB_;
  int64_t products_;
  int workers_;
  Product product_;
  Scratch<std::byte> memory_;
  /// See steppedRecurrenceRule.
  std::vector<Operand> upcoming_;
  size_t firstWritten_ = 0;
};

bool claim(Call& call) {
  const std::optional<Epilogue> epilogue = Finishing(call).epilogue;
  if (!epilogue || (call.outputs[0].dtype == DType::f64 && call.epilogue() != nullptr)) return false;
  Gemm::require(call);
  epilogue->require(call);
  return true;
}

std::unique_ptr<Kernel> create(const Call& call, Stream& stream) {
  if (call.outputs[0].dtype == DType::f64) return createDoubleMatmul(call, threadsOf(stream));
  return std::make_unique<MatmulKernel>(call, threadsOf(stream));
}

}  // namespace

KernelRule matmulRule() { return widening({claim, create, true}); }

}  // namespace trestle::cpu
