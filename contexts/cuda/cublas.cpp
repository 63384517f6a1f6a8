// cuBLASLt's matrices are column-major, so it is asked for the transposed product: c' = b' a'.
#include "contexts/common/epilogue.h"
#include "contexts/common/gemm.h"
#include "contexts/cuda/libraries.h"
#include "graph/error.h"
#include "graph/ops/scaled_matmul.h"

namespace trestle::cuda {
namespace {

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error("cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

template <class Setter, class Owner, class Name, class T>
void set(Setter setter, const Owner& owner, Name name, const T& value) {
  check(setter(owner.get(), name, static_cast<const void*>(&value), sizeof(T)));
}

cudaDataType_t typeOf(DType dtype) {
  switch (dtype) {
    case DType::f64: return CUDA_R_64F;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f8e4m3: return CUDA_R_8F_E4M3;
    case DType::f8e5m2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

/// Sums of 8-bit products keep only about 14 bits, unless they are moved to f32 every so often.
constexpr int64_t deepestShortSum = 4096;

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

Layout layoutOf(const Gemm& gemm, const Gemm::Matrix& matrix, int64_t rows, int64_t columns, DType dtype) {
  if (!matrix.transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t created = nullptr;
  check(cublasLtMatrixLayoutCreate(&created, typeOf(dtype), rows, columns, matrix.leading));
  Layout layout(created);
  if (gemm.batch[-1] > 1) {
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(gemm.batch[-1]));
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        matrix.batchStrides[-1]);
  }
  return layout;
}

/// The library steps through one axis of the batch, and each place along the others is a launch. So the
/// longest goes last.
Gemm gemmOf(const Call& call) {
  Gemm gemm(call);
  const int64_t longest = std::ranges::max_element(gemm.batch) - gemm.batch.begin();
  for (Dims* axes : {&gemm.batch, &gemm.a.batchStrides, &gemm.b.batchStrides, &gemm.c.batchStrides})
    std::swap((*axes)[longest], (*axes)[-1]);
  return gemm;
}

/// What all the candidates for a call share.
struct Problem {
  Problem(const Call& call, const Gemm& gemm, const Epilogue& epilogue, bool tf32)
      : gemm(gemm),
        epilogue(epilogue),
        dtype(call.outputs[0].dtype),
        scaled(call.op == &scaledMatmulOp),
        a(layoutOf(gemm, gemm.a, gemm.m, gemm.k, call.inputs[0].dtype)),
        b(layoutOf(gemm, gemm.b, gemm.k, gemm.n, call.inputs[1].dtype)),
        c(layoutOf(gemm, gemm.c, gemm.m, gemm.n, dtype)) {
    const cublasComputeType_t single =
        dtype == DType::f32 && tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t created = nullptr;
    check(cublasLtMatmulDescCreate(&created, dtype == DType::f64 ? CUBLAS_COMPUTE_64F : single,
                                   typeOf(computeType(dtype))));
    operation.reset(created);
    set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA,
        gemm.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSB,
        gemm.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    const cublasLtEpilogue_t rectified = epilogue.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    const cublasLtEpilogue_t linear = epilogue.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
        epilogue.activation ? rectified : linear);
    if (scaled)
      set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
          static_cast<int8_t>(gemm.k <= deepestShortSum));
    if (epilogue.bias) {
      set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
          typeOf(call.inputs[*epilogue.bias].dtype));
    }
  }

  Gemm gemm;
  Epilogue epilogue;
  DType dtype;
  /// It then has no batch.
  bool scaled;
  Layout a;
  Layout b;
  Layout c;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
};

class CublasKernel final : public Kernel {
 public:
  CublasKernel(std::shared_ptr<const Problem> problem, const cublasLtMatmulHeuristicResult_t& choice,
               CudaStream& stream)
      : problem_(std::move(problem)), algorithm_(choice.algo), stream_(stream) {
    name = "matmul_cublas";
    workspaceBytes = static_cast<int64_t>(choice.workspaceSize);
  }

  void run(const Launch& launch) override {
    const auto& [gemm, epilogue, dtype, scaled, a, b, c, operation] = *problem_;
    if (scaled) {
      set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, launch.inputs[3]);
      set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, launch.inputs[2]);
    }
    if (epilogue.bias) {
      set(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          launch.inputs[*epilogue.bias]);
    }
    const auto factor = [&problem = *problem_](int value) {
      static constexpr std::array singles{0.0F, 1.0F};
      static constexpr std::array doubles{0.0, 1.0};
      return problem.dtype == DType::f64 ? static_cast<const void*>(&doubles[value]) : &singles[value];
    };
    const Dims outer = gemm.batch.with(-1, 1);
    Dims index = Dims::filled(outer.size(), 0);
    const auto at = [&](void* start, const Gemm::Matrix& matrix) {
      return static_cast<std::byte*>(start) + byteSize(problem_->dtype, dot(index, matrix.batchStrides));
    };
    for (bool more = true; more; more = advance(index, outer)) {
      void* result = at(launch.outputs[0], gemm.c);
      check(cublasLtMatmul(stream_.cublas(), operation.get(), factor(1), at(launch.inputs[1], gemm.b),
                           b.get(), at(launch.inputs[0], gemm.a), a.get(), factor(epilogue.addend ? 1 : 0),
                           epilogue.addend ? at(launch.inputs[*epilogue.addend], gemm.c) : result, c.get(),
                           result, c.get(), &algorithm_, launch.workspace, workspaceBytes, stream_.queue()));
    }
  }

 private:
  std::shared_ptr<const Problem> problem_;
  cublasLtMatmulAlgo_t algorithm_;
  CudaStream& stream_;
};

/// In bytes, of every matrix of the batch.
uint32_t alignmentOf(const Operand& operand, const Gemm::Matrix& matrix) {
  int64_t bits = operand.alignment;
  for (const int64_t stride : matrix.batchStrides) bits |= byteSize(operand.dtype, stride);
  return static_cast<uint32_t>(bits & -bits);
}

}  // namespace

Candidates cublasCandidates(const Call& call, CudaStream& stream) {
  Candidates candidates{.source = fmt::format("cuBLASLt {}", cublasLtGetVersion())};
  const std::optional<Epilogue> epilogue = Epilogue::of(call, -1);
  if (!epilogue || epilogue->activation.value_or(Prim::relu) != Prim::relu) return candidates;
  const Gemm gemm = gemmOf(call);
  if (gemm.batch[-1] > INT32_MAX) return candidates;  // It counts them in 32 bits.
  const auto problem = std::make_shared<const Problem>(call, gemm, *epilogue, stream.options.tf32);

  cublasLtMatmulPreference_t created = nullptr;
  check(cublasLtMatmulPreferenceCreate(&created));
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(created);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    set(cublasLtMatmulPreferenceSetAttribute, preference, name, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspaceLimit(call));
  // The other ways to combine the parts of a split sum round them to the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignmentOf(call.inputs[1], gemm.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignmentOf(call.inputs[0], gemm.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignmentOf(call.outputs[0], gemm.c));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignmentOf(call.outputs[0], gemm.c));

  std::array<cublasLtMatmulHeuristicResult_t, 16> choices{};
  int count = 0;
  if (cublasLtMatmulAlgoGetHeuristic(stream.cublas(), problem->operation.get(), problem->b.get(),
                                     problem->a.get(), problem->c.get(), problem->c.get(), created,
                                     choices.size(), choices.data(), &count) != CUBLAS_STATUS_SUCCESS) {
    return candidates;
  }
  for (int i = 0; i < count; ++i) {
    if (choices[i].state != CUBLAS_STATUS_SUCCESS) continue;
    candidates.list.emplace_back([problem, choice = choices[i], &stream] {
      return std::make_unique<CublasKernel>(problem, choice, stream);
    });
  }
  return candidates;
}

}  // namespace trestle::cuda
