// Attention and its gradient, with no matrix of scores in memory: the faster of cuDNN and our kernel for
// Hopper, or where neither applies a plain one that goes tile by tile.
#pragma once

#include "contexts/cuda/tuning.h"

namespace trestle::cuda {

/// For attentionOp and attentionGradOp.
KernelRule attentionRule(const codegen::Target& target);

/// Takes any claimed call. It uses no matrix units, and sums in a fixed order.
codegen::Routine generateAttention(const Call& call, const codegen::Target& target);

/// For Hopper, and 16-bit heads of 64 or 128; otherwise none.
std::vector<codegen::Routine> generateWarpgroupAttention(const Call& call, const codegen::Target& target);
/// The sizes, the mask and the operands, for the kernels of those two that write this output.
std::string attentionText(const Call& call, size_t output);

/// Null if cuDNN has no kernel. Its lengths are not the call's: they are two lists of i32, the queries' and
/// the keys', and take the place of the last input.
std::unique_ptr<Kernel> createCudnnAttention(const Call& call, CudaStream& stream);

/// The number of the query among the call's inputs. The key, the value and any lengths follow it.
size_t queryOf(const Call& call);

}  // namespace trestle::cuda
