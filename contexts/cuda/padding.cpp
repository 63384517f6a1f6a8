// Convolutions with more padding at one end than at the other.
#include "contexts/codegen/generator.h"
#include "contexts/cuda/generated.h"
#include "contexts/cuda/libraries.h"
#include "graph/ops/conv.h"

namespace trestle::cuda {
namespace {

/// Runs a convolution on a larger image, kept at the start of the workspace. The image is copied there first
/// or, if it is the result, out of there afterwards.
class Enlarged final : public Kernel {
 public:
  Enlarged(std::unique_ptr<Kernel> convolution, std::unique_ptr<Kernel> copy, int64_t imageBytes,
           bool isResult)
      : convolution_(std::move(convolution)),
        copy_(std::move(copy)),
        offset_(codegen::ceilDivide(imageBytes, bufferAlignment) * bufferAlignment),
        isResult_(isResult) {
    name = convolution_->name + "+copy";
    workspaceBytes = offset_ + convolution_->workspaceBytes;
  }

  void prepare(const Launch& launch) override { copy_->prepare(launch); }
  void run(const Launch& launch) override {
    Launch inner = launch;
    (isResult_ ? inner.outputs : inner.inputs)[0] = launch.workspace;
    inner.workspace = static_cast<std::byte*>(launch.workspace) + offset_;
    if (!isResult_) copy_->run({.inputs = {launch.inputs[0]}, .outputs = {launch.workspace}});
    convolution_->run(inner);
    if (isResult_) copy_->run({.inputs = {launch.workspace}, .outputs = {launch.outputs[0]}});
  }

 private:
  std::unique_ptr<Kernel> convolution_;
  std::unique_ptr<Kernel> copy_;
  int64_t offset_;
  bool isResult_;
};

}  // namespace

Candidates convolutionCandidates(const Call& call, CudaStream& stream) {
  const Window window = Window::from(call.attrs);
  if (window.padBefore == window.padAfter) return cudnnCandidates(call, stream);

  const bool isResult = call.op == &conv2dGradInputOp;
  const Operand& image = (isResult ? call.outputs : call.inputs)[0];
  Call even = call;
  Operand& larger = (isResult ? even.outputs : even.inputs)[0];
  Dims padding;
  Dims shift;
  for (const int i : {0, 1}) {
    padding.push_back(std::min(window.padBefore[i], window.padAfter[i]));
    shift.push_back(window.padBefore[i] - padding[i]);
    larger.shape[2 + i] += std::abs(window.padBefore[i] - window.padAfter[i]);
  }
  larger.require({0, 2, 3, 1});
  even.attrs = call.attrs.with("pad_before", padding).with("pad_after", padding);

  const codegen::Target& target = stream.device.target;
  const codegen::Routine copy = isResult
                                    ? codegen::generateShift(larger, image, {-shift[0], -shift[1]}, target)
                                    : codegen::generateShift(image, larger, shift, target);
  Candidates candidates = cudnnCandidates(even, stream);
  for (Candidate& candidate : candidates.list) {
    candidate = [=, bytes = larger.bytes(), &stream]() -> std::unique_ptr<Kernel> {
      std::unique_ptr<Kernel> convolution = candidate();
      if (!convolution) return nullptr;
      return std::make_unique<Enlarged>(std::move(convolution), createGenerated(copy, stream), bytes,
                                        isResult);
    };
  }
  return candidates;
}

}  // namespace trestle::cuda
