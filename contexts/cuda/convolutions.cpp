// The forms in which the libraries are offered a convolution.
#include "contexts/codegen/generator.h"

#include "contexts/cuda/generated.h"
#include "contexts/cuda/libraries.h"
#include "contexts/cuda/tiled_convolution.h"
#include "contexts/cuda/unfolded.h"
#include "contexts/cuda/winograd.h"
#include "engine/planner/arena.h"
#include "graph/lists.h"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"

namespace trestle::cuda {
namespace {

const Dims channelsLast{0, 2, 3, 1};

/// How a library's operands differ from the call's.
struct Staging {
  std::vector<StagedCopy> copies;
  bool swapsFactors = false;
};

/// Keeps the copies in the workspace, after the library's own.
class Staged final : public Kernel {
 public:
  Staged(std::unique_ptr<Kernel> product, const Staging& staging, CudaStream& stream)
      : product_(std::move(product)), swapsFactors_(staging.swapsFactors) {
    name = product_->name + (staging.copies.empty() ? "" : "+copy");
    workspaceBytes = product_->workspaceBytes;
    for (const auto& [operand, bytes, routine] : staging.copies) {
      const int64_t offset = aligned(workspaceBytes);
      copies_.push_back({operand, offset, createGenerated(routine, stream)});
      workspaceBytes = offset + bytes;
    }
  }

  void prepare(const Launch& launch) override {
    for (const Copy& copy : copies_) copy.kernel->prepare(launch);
  }

  void run(const Launch& launch) override {
    Launch inner = launch;
    for (const auto& [operand, offset, kernel] : copies_) {
      void* own = static_cast<std::byte*>(launch.workspace) + offset;
      (operand < 2 ? inner.inputs[operand] : inner.outputs[0]) = own;
      if (operand < 2) kernel->run({.inputs = {launch.inputs[operand]}, .outputs = {own}});
    }
    if (swapsFactors_) std::swap(inner.inputs[0], inner.inputs[1]);
    product_->run(inner);
    if (inner.outputs != launch.outputs)
      copies_.back().kernel->run({.inputs = inner.outputs, .outputs = launch.outputs});
  }

 private:
  struct Copy {
    size_t operand;
    int64_t offset;
    std::unique_ptr<Kernel> kernel;
  };

  std::unique_ptr<Kernel> product_;
  std::vector<Copy> copies_;
  bool swapsFactors_;
};

void addStaged(Candidates& all, const Candidates& more, const Staging& staging, CudaStream& stream) {
  all.source += more.source + ' ';
  for (const Candidate& candidate : more.list) {
    all.list.emplace_back([=, &stream]() -> std::unique_ptr<Kernel> {
      std::unique_ptr<Kernel> product = candidate();
      return product ? std::make_unique<Staged>(std::move(product), staging, stream) : nullptr;
    });
  }
}

/// Padding that is uneven goes into a larger copy of the image.
void addEnlarged(Candidates& all, const Call& call, CudaStream& stream) {
  const Window window = Window::from(call.attrs);
  const bool isResult = withoutGroups(call.op) == &conv2dGradInputOp;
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
  larger.require(channelsLast);
  even.attrs = call.attrs.with("pad_before", padding).with("pad_after", padding);

  const codegen::Target& target = stream.device.target;
  const codegen::Routine copy = isResult
                                    ? codegen::generateShift(larger, image, {-shift[0], -shift[1]}, target)
                                    : codegen::generateShift(image, larger, shift, target);
  addStaged(all, cudnnCandidates(even, channelsLast, stream), {{{isResult ? 2U : 0U, larger.bytes(), copy}}},
            stream);
}

/// Without matrix units, cuDNN's best kernels are for channels-first operands, by more than copying costs.
void addPlanar(Candidates& all, const Call& call, CudaStream& stream) {
  Staging staging;
  for (const size_t i : {0, 1, 2}) {
    const Operand& own = i < 2 ? call.inputs[i] : call.outputs[0];
    const Operand planar = Operand::dense(own.type());
    staging.copies.push_back(
        {i, own.bytes(),
         codegen::generateCopy(i < 2 ? own : planar, i < 2 ? planar : own, stream.device.target)});
  }
  addStaged(all, cudnnCandidates(call, allAxes(4), stream), staging, stream);
}

void addWinograd(Candidates& all, const Call& call, CudaStream& stream) {
  const std::optional<Winograd> winograd = Winograd::of(call);
  if (!winograd) return;
  Staging staging;
  for (const Operand& operand : joined(winograd->product.inputs, winograd->product.outputs))
    staging.copies.push_back(
        {staging.copies.size(), operand.bytes(), winograd->transforms[staging.copies.size()]});
  addStaged(all, cublasCandidates(winograd->product, stream), staging, stream);
}

/// With channels last, each operand of a pointwise convolution is a matrix with a column for each channel.
void addMatrixProducts(Candidates& all, const Call& call, Staging staging, CudaStream& stream) {
  Call product{&matmulOp, call.attrs, call.inputs, call.outputs};
  for (auto* operands : {&product.inputs, &product.outputs}) {
    for (Operand& x : *operands) {
      const int64_t channels = x.shape.size() == 4 ? x.shape[1] : x.shape.count();
      x = Operand::dense({x.dtype, {x.shape.count() / channels, channels}});
    }
  }
  if (call.op != &conv2dGradInputOp) {
    Operand& second = product.inputs[1];
    second.shape = {second.shape[1], second.shape[0]};
    second.require({1, 0});
  }
  staging.swapsFactors = call.op == &conv2dGradFilterOp;
  if (staging.swapsFactors) std::swap(product.inputs[0], product.inputs[1]);
  addStaged(all, cublasCandidates(product, stream), staging, stream);
}

/// Copying each pixel a few times can pay: in single precision cuBLAS is faster than cuDNN, and in any
/// precision cuDNN is slow on the few channels of a first layer.
void addUnfolded(Candidates& all, const Call& call, CudaStream& stream) {
  const auto fits = [&](const std::optional<Unfolded>& form) {
    return form && form->copies[0].bytes <= workspaceLimit(call);
  };
  if (const auto rows = Unfolded::byRows(call, stream.device.target); fits(rows))
    addStaged(all, cudnnCandidates(rows->rest, channelsLast, stream), {rows->copies}, stream);
  if (call.outputs[0].dtype != DType::f32) return;
  if (const auto whole = Unfolded::wholly(call, stream.device.target); fits(whole))
    addMatrixProducts(all, whole->rest, {whole->copies}, stream);
}

}  // namespace

bool isPointwise(const Call& call) {
  const Window window = Window::from(call.attrs);
  return groupsOf(call.attrs) == 1 && window.size == Dims{1, 1} && window.stride == Dims{1, 1} &&
         window.padBefore == Dims{0, 0} && window.padAfter == Dims{0, 0};
}

Candidates convolutionCandidates(const Call& call, CudaStream& stream) {
  const Window window = Window::from(call.attrs);
  Candidates all = generatedCandidates(generateTiledConvolutions(call, stream.device.target), stream);
  if (window.padBefore != window.padAfter) {
    addEnlarged(all, call, stream);
    return all;
  }
  addStaged(all, cudnnCandidates(call, channelsLast, stream), {}, stream);
  if (isPointwise(call)) {
    addMatrixProducts(all, call, {}, stream);
    return all;
  }
  addUnfolded(all, call, stream);
  if (call.outputs[0].dtype == DType::f32 && !stream.options.tf32 && call.epilogue() == nullptr) {
    addWinograd(all, call, stream);
    addPlanar(all, call, stream);
  }
  return all;
}

}  // namespace trestle::cuda
