#include "contexts/cpu/onednn.h"

#include <oneapi/dnnl/dnnl.hpp>

#include "contexts/common/epilogue.h"
#include "contexts/common/gemm.h"
#include "contexts/cpu/team.h"
#include "graph/error.h"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"
#include "graph/per_thread.h"

namespace trestle::cpu {
namespace {

using Description = dnnl::memory::desc;

const dnnl::engine& engine() {
  static const dnnl::engine host(dnnl::engine::kind::cpu, 0);
  return host;
}

dnnl::memory::dims listOf(const Dims& dims) { return {dims.begin(), dims.end()}; }

dnnl::memory::data_type typeOf(DType dtype) {
  return dtype == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

Description describe(const Operand& operand) {
  return {listOf(operand.shape), typeOf(operand.dtype), listOf(operand.strides)};
}

/// The same tensor, in whichever layout the primitive prefers.
Description anyLayout(const Description& plain) {
  return {plain.get_dims(), plain.get_data_type(), dnnl::memory::format_tag::any};
}

dnnl::primitive_attr attributes() {
  dnnl::primitive_attr attr;
  attr.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attr.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attr;
}

/// A primitive, and each of the call's operands as one of its arguments: the inputs, then the output.
struct Choice {
  struct Argument {
    int role;
    Description plain;
  };
  dnnl::primitive_desc primitive;
  std::vector<Argument> arguments;
};

/// Empty if the call has no bias.
Description biasOf(const Call& call, const Dims& shape) {
  return call.inputs.size() > 2 ? describe(Operand::dense({call.inputs[2].dtype, shape})) : Description();
}

Choice chooseMatmul(const Call& call) {
  const Gemm gemm(call);
  const int axes = gemm.batch.count() > 1 ? gemm.batch.size() : 0;
  const auto matrix = [&](const Gemm::Matrix& layout, int64_t rows, int64_t columns) {
    Operand operand{call.outputs[0].dtype};
    for (int axis = 0; axis < axes; ++axis) {
      const int64_t stride = layout.batchStrides[axis];
      operand.shape.push_back(stride == 0 ? 1 : gemm.batch[axis]);
      operand.strides.push_back(stride == 0 ? layout.leading * (layout.transposed ? columns : rows) : stride);
    }
    for (const int64_t size : {rows, columns}) operand.shape.push_back(size);
    for (const int64_t stride : {layout.rowStride(), layout.columnStride()})
      operand.strides.push_back(stride);
    // It has no description for matrices that reach into each other, as every other row of 5 does.
    return Description(listOf(operand.shape), typeOf(operand.dtype), listOf(operand.strides), true);
  };
  const Description a = matrix(gemm.a, gemm.m, gemm.k);
  const Description b = matrix(gemm.b, gemm.k, gemm.n);
  if (!a || !b) return {};
  const Description c = matrix(gemm.c, gemm.m, gemm.n);
  const Description bias = biasOf(call, Dims::filled(axes + 2, 1).with(-1, gemm.n));
  return {dnnl::matmul::primitive_desc(engine(), a, call.inputs[1].steady ? anyLayout(b) : b, bias, c,
                                       attributes(), true),
          {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, c}}};
}

Choice chooseConvolution(const Call& call) {
  const Window window = Window::from(call.attrs);
  const auto stride = listOf(window.stride);
  const auto gaps = listOf({window.dilation[0] - 1, window.dilation[1] - 1});
  const auto before = listOf(window.padBefore);
  const auto after = listOf(window.padAfter);
  const Description first = describe(call.inputs[0]);
  const Description second = describe(call.inputs[1]);
  const Description result = describe(call.outputs[0]);
  const Description bias = biasOf(call, {call.outputs[0].shape[1]});
  constexpr auto direct = dnnl::algorithm::convolution_direct;
  const auto forward = [&](const Description& x, const Description& filter, const Description& y) {
    return dnnl::convolution_forward::primitive_desc(engine(), dnnl::prop_kind::forward_training, direct, x,
                                                     anyLayout(filter), bias, y, stride, gaps, before, after,
                                                     attributes(), true);
  };
  if (call.op == &conv2dOp) {
    return {
        forward(first, second, result),
        {{DNNL_ARG_SRC, first}, {DNNL_ARG_WEIGHTS, second}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, result}}};
  }
  if (call.op == &conv2dGradInputOp) {
    return {dnnl::convolution_backward_data::primitive_desc(
                engine(), direct, result, anyLayout(second), first, stride, gaps, before, after,
                forward(result, second, first), attributes(), true),
            {{DNNL_ARG_DIFF_DST, first}, {DNNL_ARG_WEIGHTS, second}, {DNNL_ARG_DIFF_SRC, result}}};
  }
  return {dnnl::convolution_backward_weights::primitive_desc(
              engine(), direct, first, anyLayout(result), second, stride, gaps, before, after,
              forward(first, result, second), attributes(), true),
          {{DNNL_ARG_SRC, first}, {DNNL_ARG_DIFF_DST, second}, {DNNL_ARG_DIFF_WEIGHTS, result}}};
}

/// Memory for weights in a primitive's layout. Kernels of this thread that want the same share it, so a
/// model's many plans hold one copy between them.
std::shared_ptr<dnnl::memory> sharedLayout(const dnnl::memory& weights, const Description& wanted) {
  struct Copy {
    Description plain;
    Description wanted;
    std::weak_ptr<dnnl::memory> memory;
  };
  auto& copies = perThread<std::multimap<const void*, Copy>>();
  std::erase_if(copies, [](const auto& entry) { return entry.second.memory.expired(); });
  for (auto [entry, end] = copies.equal_range(weights.get_data_handle()); entry != end; ++entry) {
    const Copy& copy = entry->second;
    if (auto memory = copy.memory.lock(); memory && copy.plain == weights.get_desc() && copy.wanted == wanted)
      return memory;
  }
  auto memory = std::make_shared<dnnl::memory>(wanted, engine());
  copies.emplace(weights.get_data_handle(), Copy{weights.get_desc(), wanted, memory});
  return memory;
}

/// One primitive, with a reorder for the weights if it wants them in a layout of its own.
class OneDnnKernel final : public Kernel {
 public:
  OneDnnKernel(const Call& call, const Choice& choice, int threads)
      : threads_(threads), primitive_(choice.primitive), stream_(engine()) {
    name = std::string(call.op->name) + "_onednn";
    int64_t scratchpadBytes = addScratchpad(arguments_, choice.primitive);
    for (const auto& [role, plain] : choice.arguments) {
      if (plain.is_zero()) continue;
      const dnnl::memory& operand = operands_.emplace_back(plain, engine(), nullptr);
      const Description wanted = choice.primitive.query_md(dnnl::query::exec_arg_md, role);
      arguments_[role] = operand;
      if (wanted == plain || (role != DNNL_ARG_WEIGHTS && role != DNNL_ARG_DIFF_WEIGHTS)) continue;
      when_ = role == DNNL_ARG_DIFF_WEIGHTS ? When::after : When::before;
      if (when_ == When::before && call.inputs[1].steady) when_ = When::inPrepare;
      arguments_[role] = packed_ = {wanted, engine(), nullptr};
      const dnnl::memory& from = when_ == When::after ? packed_ : operand;
      const dnnl::memory& to = when_ == When::after ? operand : packed_;
      const dnnl::reorder::primitive_desc reorder(from, to, attributes());
      reorder_ = dnnl::reorder(reorder);
      reorderArguments_ = {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}};
      scratchpadBytes = std::max(scratchpadBytes, addScratchpad(reorderArguments_, reorder));
      if (when_ != When::inPrepare) packedMemory_ = {workspaceBytes, static_cast<int64_t>(wanted.get_size())};
    }
    scratchpad_ = {workspaceBytes, scratchpadBytes};
  }

  void prepare(const Launch& launch) override {
    if (when_ != When::inPrepare) return;
    const OpenMpScope scope(threads_);
    bind(launch);
    kept_ = sharedLayout(operands_[1], packed_.get_desc());
    packed_.set_data_handle(kept_->get_data_handle());
    reorder_.execute(stream_, reorderArguments_);
    stream_.wait();
  }

  void run(const Launch& launch) override {
    const OpenMpScope scope(threads_);
    bind(launch);
    if (when_ == When::before) reorder_.execute(stream_, reorderArguments_);
    primitive_.execute(stream_, arguments_);
    if (when_ == When::after) reorder_.execute(stream_, reorderArguments_);
    stream_.wait();
  }

 private:
  using Arguments = std::unordered_map<int, dnnl::memory>;
  enum class When : uint8_t { never, inPrepare, before, after };

  static int64_t addScratchpad(Arguments& arguments, const dnnl::primitive_desc_base& primitive) {
    arguments[DNNL_ARG_SCRATCHPAD] = {primitive.scratchpad_desc(), engine(), nullptr};
    return static_cast<int64_t>(primitive.scratchpad_desc().get_size());
  }

  void bind(const Launch& launch) {
    for (size_t i = 0; i < launch.inputs.size(); ++i) operands_[i].set_data_handle(launch.inputs[i]);
    operands_.back().set_data_handle(launch.outputs[0]);
    arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(scratchpad_.in(launch.workspace));
    if (when_ == When::never) return;
    reorderArguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(scratchpad_.in(launch.workspace));
    if (when_ != When::inPrepare) packed_.set_data_handle(packedMemory_.in(launch.workspace));
  }

  int threads_;
  dnnl::primitive primitive_;
  dnnl::stream stream_;
  std::vector<dnnl::memory> operands_;
  Arguments arguments_;
  /// When the reorder runs.
  When when_ = When::never;
  dnnl::primitive reorder_;
  Arguments reorderArguments_;
  dnnl::memory packed_;
  std::shared_ptr<dnnl::memory> kept_;
  Scratch<std::byte> packedMemory_;
  Scratch<std::byte> scratchpad_;
};

bool multipliesBFloat16() {
  const auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

/// Only with bf16 instructions does oneDNN beat the f32 kernels on widened copies, and not with few channels.
bool suits(const Call& call) {
  if (call.outputs[0].dtype != DType::bf16 || !multipliesBFloat16()) return false;
  if (call.op == &matmulOp) return true;
  // Versions 3.2 and 3.13 get the filter's gradient wrong for some dilated windows with padding.
  const bool makesFilter = call.op == &conv2dGradFilterOp;
  if (makesFilter && Window::from(call.attrs).dilation != Dims{1, 1}) return false;
  constexpr int64_t fewChannels = 8;
  const Dims& filter = (makesFilter ? call.outputs[0] : call.inputs[1]).shape;
  return std::min(filter[0], filter[1]) > fewChannels;
}

/// oneDNN's ReLU turns a NaN into 0, which would hide a diverged run, so of an epilogue it gets only the
/// bias.
bool hasOnlyBias(const Call& call) {
  const std::optional<Epilogue> epilogue = Epilogue::of(call, call.op == &matmulOp ? -1 : 1);
  return epilogue && !epilogue->activation && !epilogue->addend &&
         (!epilogue->bias || call.inputs[2].dtype != DType::f16);
}

}  // namespace

KernelRule withOneDnn(const KernelRule& rule) {
  KernelRule extended = rule;
  extended.claim = [=](Call& call) { return (!suits(call) || hasOnlyBias(call)) && rule.claim(call); };
  extended.create = [=](const Call& call, Stream& stream) -> std::unique_ptr<Kernel> {
    if (!suits(call)) return rule.create(call, stream);
    const OpenMpScope scope(threadsOf(stream));
    const Choice choice = call.op == &matmulOp ? chooseMatmul(call) : chooseConvolution(call);
    // Its reference implementations are there to be correct, and are hundreds of times slower.
    if (!choice.primitive || std::string_view(choice.primitive.impl_info_str()).starts_with("ref"))
      return rule.create(call, stream);
    return std::make_unique<OneDnnKernel>(call, choice, threadsOf(stream));
  };
  return extended;
}

std::optional<std::string> oneDnnVersion() {
  const dnnl::version_t& version = *dnnl::version();
  return fmt::format("{}.{}.{}", version.major, version.minor, version.patch);
}

}  // namespace trestle::cpu
