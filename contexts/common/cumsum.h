// The cumsum op as a scan from primitives/, for either of its processors.
#pragma once

#include <functional>

#include "primitives/jobs.h"

namespace trestle {

/// The result follows the order of the input's axes.
inline bool claimCumsum(Call& call) {
  call.outputs[0].require(axisOrder(call.inputs[0].shape, call.inputs[0].strides));
  return true;
}

/// Sums in T. For integers that is unsigned, so that they wrap.
template <class Processor, class T, class Stored = T>
class CumsumKernel final : public Kernel {
 public:
  CumsumKernel(const Call& call, Stream& stream)
      : processor_(stream),
        job_(primitives::detail::scanJob(
            layout<Stored>(call.outputs[0]), layout<const Stored>(call.inputs[0]),
            static_cast<int>(call.attrs.integer("axis")), std::plus<T>(), T{}, false)) {
    if (call.attrs.integer("reverse") != 0) {
      start_ = job_.along.step({}, job_.along.size - 1);
      job_.along.strides = job_.along.step({}, -1);
    }
    workspaceBytes = processor_.plan(job_) * int64_t{sizeof(T)};
  }

  void run(const Launch& launch) override {
    job_.from = static_cast<const Stored*>(launch.inputs[0]) + start_[0];
    job_.to = static_cast<Stored*>(launch.outputs[0]) + start_[1];
    processor_.run(job_, static_cast<T*>(launch.workspace));
  }

 private:
  template <class Element>
  static primitives::View<Element> layout(const Operand& operand) {
    return {nullptr, operand.shape, operand.strides, nullptr};
  }

  Processor processor_;
  primitives::detail::Scan<T, std::plus<T>, Stored, Stored> job_;
  primitives::detail::Offsets<2> start_{};
};

}  // namespace trestle
