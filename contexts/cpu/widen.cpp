// Narrow floats for kernels that know only f32.
#include "contexts/cpu/rules.h"
#include "contexts/cpu/team.h"
#include "graph/ops/elementwise.h"

namespace trestle::cpu {
namespace {

/// Returns whether it was narrow.
bool widen(Operand& operand) {
  if (operand.dtype != DType::f16 && operand.dtype != DType::bf16) return false;
  operand.dtype = DType::f32;
  operand.require(axisOrder(operand.shape, operand.strides));
  return true;
}

/// Runs conversions, the f32 kernel, and conversions back.
class WidenedKernel final : public Kernel {
 public:
  WidenedKernel(const Call& call, Call wide, const KernelRule& rule, Stream& stream) {
    for (Operand& input : wide.inputs) input.steady = false;
    rule.claim(wide);
    inner_ = rule.create(wide, stream);
    name = inner_->name;
    workspaceBytes = inner_->workspaceBytes;

    const auto convert = [&](std::vector<Conversion>& conversions, size_t number, const Operand& from,
                             const Operand& to) {
      if (from.dtype == to.dtype) return;
      conversions.push_back(
          {loopRule().create({&mapOp, copyAttrs(from.dtype), {from}, {to}}, stream), number});
      workspaceBytes = std::max(workspaceBytes, conversions.back().kernel->workspaceBytes);
    };
    for (size_t i = 0; i < call.inputs.size(); ++i) convert(before_, i, call.inputs[i], wide.inputs[i]);
    for (size_t i = 0; i < call.outputs.size(); ++i) convert(after_, i, wide.outputs[i], call.outputs[i]);
    for (Conversion& input : before_) input.copy = {workspaceBytes, wide.inputs[input.number].shape.count()};
    for (Conversion& output : after_)
      output.copy = {workspaceBytes, wide.outputs[output.number].shape.count()};
    wide_.inputs.resize(call.inputs.size());
    wide_.outputs.resize(call.outputs.size());
  }

  void run(const Launch& launch) override {
    std::ranges::copy(launch.inputs, wide_.inputs.begin());
    std::ranges::copy(launch.outputs, wide_.outputs.begin());
    wide_.workspace = copy_.workspace = launch.workspace;
    const auto convert = [&](const Conversion& conversion, void* from, void* to) {
      copy_.inputs[0] = from;
      copy_.outputs[0] = to;
      conversion.kernel->run(copy_);
    };
    for (const Conversion& input : before_)
      convert(input, launch.inputs[input.number],
              wide_.inputs[input.number] = input.copy.in(launch.workspace));
    for (const Conversion& output : after_) wide_.outputs[output.number] = output.copy.in(launch.workspace);
    inner_->run(wide_);
    for (const Conversion& output : after_)
      convert(output, wide_.outputs[output.number], launch.outputs[output.number]);
  }

 private:
  struct Conversion {
    std::unique_ptr<Kernel> kernel;
    size_t number;
    Scratch<float> copy;
  };

  std::unique_ptr<Kernel> inner_;
  std::vector<Conversion> before_;
  std::vector<Conversion> after_;
  Launch wide_;
  Launch copy_{.inputs = {nullptr}, .outputs = {nullptr}};
};

}  // namespace

KernelRule widening(const KernelRule& rule, bool (*staysNarrow)(const Call&, size_t)) {
  KernelRule widened = rule;
  widened.create = [=](const Call& call, Stream& stream) -> std::unique_ptr<Kernel> {
    Call wide = call;
    bool differs = false;
    for (size_t i = 0; i < wide.inputs.size(); ++i) {
      if (staysNarrow == nullptr || !staysNarrow(call, i)) differs |= widen(wide.inputs[i]);
    }
    for (Operand& output : wide.outputs) differs |= widen(output);
    if (!differs) return rule.create(call, stream);
    return std::make_unique<WidenedKernel>(call, std::move(wide), rule, stream);
  };
  return widened;
}

}  // namespace trestle::cpu
