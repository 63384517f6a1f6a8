// Attention and its gradient, with no matrix of scores in memory: the faster of cuDNN and our kernel for
// the matrix units, or where neither applies a plain one that goes tile by tile.
#pragma once

#include "contexts/cuda/tuning.h"

namespace trestle::cuda {

/// For attentionOp and attentionGradOp.
KernelRule attentionRule(const codegen::Target& target);

/// Takes any claimed call. It uses no matrix units, and sums in a fixed order.
codegen::Routine generateAttention(const Call& call, const codegen::Target& target);

/// For heads of up to 128 values, in whole units of 16 bytes, if the card has room; otherwise none.
std::vector<codegen::Routine> generateMatrixAttention(const Call& call, const codegen::Target& target,
                                                      bool tf32);
/// The sizes, the mask and the operands, for the kernels of those two that write this output.
std::string attentionText(const Call& call, size_t output);

/// Null if cuDNN has no kernel. Its lengths are not the call's: they are two lists of i32, the queries' and
/// the keys', and take the place of the last input.
std::unique_ptr<Kernel> createCudnnAttention(const Call& call, CudaStream& stream);

/// The number of the query among the call's inputs. The key, the value and any lengths follow it.
size_t queryOf(const Call& call);

}  // namespace trestle::cuda
