// The epilogues that libraries have built in.
#pragma once

#include <optional>

#include "engine/call.h"

namespace trestle {

/// activation(result + bias + addend), where each part is optional.
struct Epilogue {
  /// Nothing if the call's epilogue has another form; all parts absent if it has none.
  /// `channelAxis` is the axis of the result that a bias runs along: -1 for a matmul, 1 for a convolution.
  static std::optional<Epilogue> of(const Call& call, int channelAxis);

  /// For KernelRule::claim, once the result has its layout: asks for a gapless bias, and for an addend laid
  /// out like the result.
  void require(Call& call) const;

  /// The number of the call's input that has one value per channel. Its dtype may not be the result's.
  std::optional<int> bias;
  /// The number of the call's input that has the result's shape and dtype.
  std::optional<int> addend;
  /// Any primitive with one argument, such as Prim::relu: the caller checks that it has that one.
  std::optional<Prim> activation;
};

}  // namespace trestle
