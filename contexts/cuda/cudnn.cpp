// The only file that includes cuDNN's frontend, which is slow to compile.
#include <cudnn_frontend.h>

#include "contexts/common/epilogue.h"
#include "contexts/cuda/libraries.h"
#include "graph/error.h"
#include "graph/ops/conv.h"

namespace trestle::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Value = std::shared_ptr<fe::graph::Tensor_attributes>;

/// Inputs are numbered from 1, in the call's order.
constexpr int64_t resultId = 100;

fe::DataType_t typeOf(DType dtype) {
  switch (dtype) {
    case DType::f64: return fe::DataType_t::DOUBLE;
    case DType::f16: return fe::DataType_t::HALF;
    case DType::bf16: return fe::DataType_t::BFLOAT16;
    default: return fe::DataType_t::FLOAT;
  }
}

std::vector<int64_t> list(const Dims& dims) { return {dims.begin(), dims.end()}; }

/// cuDNN tells layouts apart by the strides of axes of size 1 too, so they are spelled out.
void describe(fe::graph::Tensor_attributes& tensor, DType dtype, const Dims& shape, const Dims& order,
              int64_t id) {
  tensor.set_uid(id)
      .set_data_type(typeOf(dtype))
      .set_dim(list(shape))
      .set_stride(list(denseStrides(shape, order)));
}

template <class Attributes>
Attributes sliding(const Window& window) {
  return Attributes()
      .set_pre_padding(list(window.padBefore))
      .set_post_padding(list(window.padAfter))
      .set_stride(list(window.stride))
      .set_dilation(list(window.dilation));
}

std::shared_ptr<Graph> graphOf(const Call& call, const Dims& order, const Epilogue& epilogue) {
  const Operand& output = call.outputs[0];
  auto graph = std::make_shared<Graph>();
  const fe::DataType_t compute = typeOf(computeType(output.dtype));
  graph->set_io_data_type(typeOf(output.dtype))
      .set_intermediate_data_type(compute)
      .set_compute_data_type(compute);
  const auto input = [&](int number) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, call.inputs[number].dtype,
             number == epilogue.bias ? Dims{1, output.shape[1], 1, 1} : call.inputs[number].shape, order,
             number + 1);
    return graph->tensor(tensor);
  };
  const auto mode = [](fe::PointwiseMode_t mode) { return fe::graph::Pointwise_attributes().set_mode(mode); };

  const Window window = Window::from(call.attrs);
  Value result;
  if (withoutGroups(call.op) == &conv2dOp) {
    result = graph->conv_fprop(input(0), input(1), sliding<fe::graph::Conv_fprop_attributes>(window));
  } else if (withoutGroups(call.op) == &conv2dGradInputOp) {
    result = graph->conv_dgrad(input(0), input(1), sliding<fe::graph::Conv_dgrad_attributes>(window));
  } else {
    result = graph->conv_wgrad(input(1), input(0), sliding<fe::graph::Conv_wgrad_attributes>(window));
  }
  result->set_dim(list(output.shape));
  for (const std::optional<int>& term : {epilogue.addend, epilogue.bias}) {
    if (term) result = graph->pointwise(result, input(*term), mode(fe::PointwiseMode_t::ADD));
  }
  if (epilogue.activation) result = graph->pointwise(result, mode(fe::PointwiseMode_t::RELU_FWD));
  describe(result->set_output(true), output.dtype, output.shape, order, resultId);
  return graph;
}

std::vector<fe::NumericalNote_t> unacceptable(DType dtype, const RunOptions& options) {
  using Note = fe::NumericalNote_t;
  std::vector notes{Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION};
  if (dtype == DType::f32 && !options.tf32) notes.push_back(Note::TENSOR_CORE);
  if (options.deterministic) notes.push_back(Note::NONDETERMINISTIC);
  return notes;
}

class CudnnKernel final : public Kernel {
 public:
  CudnnKernel(const Op& op, std::shared_ptr<const Graph> graph, int64_t plan, CudaStream& stream)
      : graph_(std::move(graph)), plan_(plan), stream_(stream) {
    name = fmt::format("{}_cudnn", op.name);
    workspaceBytes = graph_->get_workspace_size_plan_at_index(plan);
  }

  void run(const Launch& launch) override {
    std::unordered_map<int64_t, void*> addresses{{resultId, launch.outputs[0]}};
    for (size_t i = 0; i < launch.inputs.size(); ++i)
      addresses[static_cast<int64_t>(i) + 1] = launch.inputs[i];
    fe::error_t status = graph_->execute_plan_at_index(stream_.cudnn(), addresses, launch.workspace, plan_);
    if (status.is_bad()) throw Error("cuDNN failed: {}", status.get_message());
  }

 private:
  std::shared_ptr<const Graph> graph_;
  int64_t plan_;
  CudaStream& stream_;
};

}  // namespace

Candidates cudnnCandidates(const Call& call, const Dims& order, CudaStream& stream) {
  Candidates candidates{.source = fmt::format("cuDNN {}", cudnnGetVersion())};
  const std::optional<Epilogue> epilogue = Epilogue::of(call, 1);
  if (!epilogue || epilogue->activation.value_or(Prim::relu) != Prim::relu) return candidates;
  const std::shared_ptr<Graph> graph = graphOf(call, order, *epilogue);
  if (graph->validate().is_bad() || graph->build_operation_graph(stream.cudnn()).is_bad() ||
      graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}).is_bad()) {
    return candidates;
  }
  graph->deselect_numeric_notes(unacceptable(call.outputs[0].dtype, stream.options));
  // Winograd's kernels, which are for channels-first operands, hold transformed copies of them.
  graph->deselect_workspace_greater_than(workspaceLimit(call) * (order == allAxes(4) ? 3 : 1));
  // These take up to a second each to build, in every process.
  graph->deselect_behavior_notes({fe::BehaviorNote_t::RUNTIME_COMPILATION});

  constexpr int mostBuilt = 24;
  const auto built = std::make_shared<int>(0);
  for (int64_t plan = 0; plan < graph->get_execution_plan_count(); ++plan) {
    candidates.list.emplace_back([=, op = call.op, &stream]() -> std::unique_ptr<Kernel> {
      if (*built == mostBuilt || graph->build_plan_at_index(plan).is_bad()) return nullptr;
      ++*built;
      return std::make_unique<CudnnKernel>(*op, graph, plan, stream);
    });
  }
  return candidates;
}

}  // namespace trestle::cuda
