// The cpu context's kernels, a family to a file.
#pragma once

#include "engine/context.h"

namespace trestle::cpu {

inline const Dims channelsLast{0, 2, 3, 1};

/// For mapOp, reduceOp, loopOp and togetherOp.
KernelRule loopRule();
KernelRule encodeRule();
KernelRule matmulRule();
KernelRule productLoopRule();
KernelRule storedProductRule();
KernelRule dequantizeRule();
KernelRule quantizeRule();
KernelRule integerConvolutionRule();
KernelRule integerPoolingRule();
/// For an f64 call that matmulRule has claimed.
std::unique_ptr<Kernel> createDoubleMatmul(const Call& call, int threads);
/// For the convolution and both of its gradients, with or without groups.
KernelRule convolutionRule();
/// For both kinds of pooling and their gradients.
KernelRule poolingRule();
KernelRule recurrenceRule(Context& context);
KernelRule chainRule(Context& context);
KernelRule cumsumRule();
/// For attention and its gradient.
KernelRule attentionRule();
KernelRule cachedAttentionRule();
KernelRule rotateRule();
KernelRule gatherRule();
KernelRule scatterAddRule();
KernelRule assignRule();
KernelRule nonzeroRule();
KernelRule sortRule();
KernelRule argExtremeRule();

/// A claim: the first input loses its gaps but keeps the order of its axes, and the output follows that.
bool followFirstInput(Call& call);
/// Extends a rule to f16 and bf16 operands, by running its kernel on f32 copies of them. Inputs that
/// `staysNarrow` picks are passed as they are.
KernelRule widening(const KernelRule& rule, bool (*staysNarrow)(const Call& call, size_t input) = nullptr);

}  // namespace trestle::cpu
