// The only file that includes cuDNN's frontend, which is slow to compile.
#include <cudnn_frontend.h>

#include "contexts/common/epilogue.h"
#include "contexts/cuda/attention.h"
#include "contexts/cuda/libraries.h"
#include "graph/error.h"
#include "graph/ops/attention.h"
#include "graph/ops/conv.h"

namespace trestle::cuda {
namespace {

namespace fe = cudnn_frontend;
using fe::graph::Graph;
using Value = std::shared_ptr<fe::graph::Tensor_attributes>;

/// Inputs are numbered from 1, in the call's order, and outputs from here.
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

/// Null if cuDNN would give the call another meaning, or get it wrong.
std::shared_ptr<Graph> attentionGraphOf(const Call& call, const CudaStream& stream) {
  const size_t query = queryOf(call);
  const Dims& shape = call.inputs[query].shape;
  const int64_t keys = call.inputs[query + 1].shape[2];
  const Attending how = Attending::of(call.attrs);
  const bool padded = call.inputs.size() > query + 3;
  const bool banded = how.window > 0 && how.window < std::max(keys, shape[2]);
  // It puts the last query at the last key that is not padding.
  const bool shifted = (how.causal || banded) && keys != shape[2];
  if (how.scale <= 0 || (shifted && (padded || keys < shape[2]))) return nullptr;
  // On Hopper, its gradient for lengths that are not multiples of 128 reads past its buffers, and may fault.
  const bool ragged = padded || shape[2] % 128 != 0 || keys % 128 != 0;
  if (call.op == &attentionGradOp && stream.device.trueArchitecture == 90 && ragged) return nullptr;

  auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(typeOf(call.outputs[0].dtype))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto place = [](fe::graph::Tensor_attributes& tensor, const Operand& x, size_t id) {
    Dims strides = x.strides;
    for (int axis = 0; axis < 3; ++axis) {
      if (x.shape[axis] == 1)
        strides[axis] = x.shape[3] == 1 ? denseStrides(x.shape)[axis] : extent(x.shape, x.strides);
    }
    tensor.set_uid(static_cast<int64_t>(id))
        .set_data_type(x.dtype == DType::i32 ? fe::DataType_t::INT32 : typeOf(x.dtype))
        .set_dim(list(x.shape))
        .set_stride(list(strides));
  };
  const auto input = [&](size_t number) {
    fe::graph::Tensor_attributes tensor;
    place(tensor,
          number < query + 3 ? call.inputs[number] : Operand::dense({DType::i32, {shape[0], 1, 1, 1}}),
          number + 1);
    return graph->tensor(tensor);
  };
  const auto masked = [&](auto attributes) {
    attributes.set_attn_scale(static_cast<float>(how.scale));
    if (shifted) attributes.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    if (banded) attributes.set_diagonal_band_left_bound(static_cast<int>(how.window));
    if (banded || how.causal)
      attributes.set_diagonal_band_right_bound(how.causal ? 0 : static_cast<int>(how.window) - 1);
    if (padded)
      attributes.set_padding_mask(true).set_seq_len_q(input(query + 3)).set_seq_len_kv(input(query + 4));
    return attributes;
  };
  const auto finish = [&](const auto& results) {
    for (size_t i = 0; i < results.size(); ++i)
      place(results[i]->set_output(true), call.outputs[i], resultId + i);
  };
  if (call.op == &attentionOp) {
    finish(graph->sdpa(input(0), input(1), input(2),
                       masked(fe::graph::SDPA_attributes().set_generate_stats(true))));
  } else {
    finish(graph->sdpa_backward(input(3), input(4), input(5), input(1), input(0), input(2),
                                masked(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(
                                    stream.options.deterministic))));
  }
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
    std::unordered_map<int64_t, void*> addresses;
    for (size_t i = 0; i < launch.outputs.size(); ++i)
      addresses[resultId + static_cast<int64_t>(i)] = launch.outputs[i];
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

std::unique_ptr<Kernel> createCudnnAttention(const Call& call, CudaStream& stream) {
  if (byteSize(call.outputs[0].dtype, 1) != 2 || stream.device.architecture < 80) return nullptr;
  // A plan takes about a second to build, so the layers of a model share theirs.
  static std::mutex mutex;
  static std::map<std::pair<const Stream*, std::string>, std::weak_ptr<Graph>> built;
  const std::scoped_lock lock(mutex);
  std::erase_if(built, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Graph>& known = built[{&stream, toString(call)}];
  std::shared_ptr<Graph> graph = known.lock();
  if (!graph) {
    graph = attentionGraphOf(call, stream);
    if (!graph || graph->validate().is_bad() || graph->build_operation_graph(stream.cudnn()).is_bad() ||
        graph->create_execution_plans({fe::HeurMode_t::A}).is_bad() ||
        graph->build_plan_at_index(0).is_bad()) {
      return nullptr;
    }
    known = graph;
  }
  // Its deterministic gradient may keep all the scores.
  if (graph->get_workspace_size_plan_at_index(0) > 2 * workspaceLimit(call)) return nullptr;
  return std::make_unique<CudnnKernel>(*call.op, graph, 0, stream);
}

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
