#include "model/fp8.h"

#include <set>

#include "data/hash.h"
#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scaled_matmul.h"
#include "graph/ops/shape.h"
#include "graph/views.h"

namespace trestle {
namespace {

std::set<const Node*> nodesBehind(const Tensors& roots) {
  std::set<const Node*> nodes;
  for (const Tensor& first : sortedNodes(roots)) nodes.insert(&first.node());
  return nodes;
}

/// What a factor is a view or a rounded copy of. A product and its two gradients share these.
Tensor sourceOf(const Tensor& factor) {
  if (isView(factor.node())) return sourceOf(factor.node().inputs[0]);
  const bool isRounded = isCast(factor.node()) && factor.node().inputs[0].dtype() == DType::f32;
  return isRounded ? factor.node().inputs[0] : factor;
}

/// The same views of `source`.
Tensor viewLike(const Tensor& factor, const Tensor& source) {
  const Node& node = factor.node();
  return isView(node) ? sameView(node, viewLike(node.inputs[0], source)) : source;
}

/// Rows times one matrix, in the whole tiles that matrix units take.
bool isWorthIt(const Node& product) {
  const Tensor& b = product.inputs[1];
  const int64_t rows = product.types[0].shape.count() / b.size(-1);
  return b.dtype() == DType::bf16 && b.count() == b.size(-2) * b.size(-1) &&
         std::ranges::all_of(Dims{rows, b.size(-2), b.size(-1)},
                             [](int64_t size) { return size >= 64 && size % 16 == 0; });
}

/// It rises at once and sinks slowly. The room above the largest value costs range, not precision, and
/// gradients have range to spare.
Tensor nextUnit(const Tensor& unit, const Tensor& x, DType dtype) {
  const double room = dtype == DType::f8e4m3 ? 4 : 64;
  const Tensor sizes = mapAs({DType::f32, x.shape()}, [](Scalar x) { return abs(x); }, x);
  const auto formula = [&](Scalar unit, Scalar largest) {
    const Scalar wanted = select(largest < HUGE_VAL, largest * (room / largestOf(dtype)), unit);
    return maximum(maximum(wanted, unit * 0.9), 1e-30);
  };
  return map(formula, unit, reshape(max(sizes, allAxes(x.rank())), {}));
}

/// Stands for what decides which products a step has, and how large their gradients are.
uint32_t keyOf(const Network& network, const BatchType& batch) {
  uint64_t key = batch.held() == batch.size ? batch.size : randomBits(batch.size, batch.held());
  for (const Field& input : network.inputFields()) key = randomBits(key, input.shape.count());
  for (const Weight* weight : network.weights()) key = randomBits(key, weight->trained ? 1 : 0);
  return static_cast<uint32_t>(key);
}

const std::shared_ptr<Variable>& numberNamed(TrainingState& state, uint32_t key, const std::string& name) {
  return state.number(fp8Owner, fmt::format("{:08x}:{}", key, name), DType::f32, 0);
}

}  // namespace

Variable& measuredCount(TrainingState& state, const Network& network, const BatchType& batch) {
  return *numberNamed(state, keyOf(network, batch), "measured");
}

Program withFp8(const Program& program, StepKind::Fp8 part, TrainingState& state, const Network& network,
                const BatchType& batch, const Tensor& loss, const Tensors& gradients) {
  const std::set<const Node*> forward = nodesBehind({loss});
  const std::set<const Node*> backward = nodesBehind(gradients);
  const auto typeOf = [&](const Tensor& factor) {
    return forward.contains(&sourceOf(factor).node()) ? DType::f8e4m3 : DType::f8e5m2;
  };

  struct Converted {
    Tensor values;
    Tensor unit;
  };
  std::map<std::pair<uint64_t, int>, Converted> converted;
  const uint32_t key = keyOf(network, batch);
  std::map<std::string, int> counts;
  std::vector<Update> updates;
  const auto convert = [&](const Tensor& factor, DType dtype) {
    const Tensor source = sourceOf(factor);
    const auto [entry, isNew] = converted.try_emplace(source.id());
    if (isNew) {
      const std::string& layer = SiteScope::current()->layer;
      const auto& unit = numberNamed(state, key, fmt::format("{}:{}", layer, counts[layer]++));
      entry->second = {inUnits(source, unit->tensor(), dtype), unit->tensor()};
      updates.push_back({unit, nextUnit(unit->tensor(), source, dtype)});
    }
    return Converted{viewLike(factor, entry->second.values), entry->second.unit};
  };

  Program result = rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (node.op != &matmulOp || !(forward.contains(&node) || backward.contains(&node)) || !isWorthIt(node))
      return {};
    const std::array types{typeOf(node.inputs[0]), typeOf(node.inputs[1])};
    if (types == std::array{DType::f8e5m2, DType::f8e5m2}) return {};
    const Converted a = convert(inputs[0], types[0]);
    const Converted b = convert(inputs[1], types[1]);
    return part == StepKind::Fp8::on ? Tensors{scaledMatmul(a.values, b.values, a.unit, b.unit)} : Tensors{};
  });
  result.updates.insert(result.updates.end(), updates.begin(), updates.end());
  if (part == StepKind::Fp8::measuring) {
    Variable& count = measuredCount(state, network, batch);
    result.updates.push_back({count.shared_from_this(), map([](Scalar n) { return n + 1; }, count.tensor())});
  }
  return result;
}

}  // namespace trestle
