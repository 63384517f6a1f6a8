#include "engine/stored.h"

#include <set>

#include "engine/plan.h"
#include "engine/planner/bundles.h"
#include "engine/planner/keep.h"
#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/shape.h"
#include "graph/views.h"

namespace trestle {
namespace {

/// At the current site.
std::vector<StoredMatrix> matricesOf(const std::string& name, const std::vector<StoredRows>& pieces) {
  std::vector<StoredMatrix> matrices;
  for (const StoredRows& piece : pieces) {
    const auto variable = std::make_shared<Variable>(name, piece.type);
    variable->borrow(piece.bytes);
    matrices.push_back({variable->tensor(), piece.quantization});
  }
  return matrices;
}

/// Floats are widened by a plain cast, which the planner may keep from step to step.
Tensor valueOf(const std::vector<StoredMatrix>& matrices, bool transposed, const Dims& shape) {
  Tensors parts;
  for (const StoredMatrix& matrix : matrices)
    parts.push_back(matrix.quantization == Quantization::none ? cast(matrix.rows, DType::f32)
                                                              : dequantize(matrix));
  const Tensor all = parts.size() == 1 ? parts[0] : concat(parts, 0);
  const Tensor value = transposed ? transpose(all) : all;
  if (value.shape() != shape.slice(shape.size() - 2, shape.size()))
    throw InputError("a weight of {} cannot be stored as {}", toString(shape), toString(value.shape()));
  return reshape(value, shape);
}

using Replaced = std::set<const Variable*>;

/// The stored weight whose matrix x is; or whose transpose, if `transposed`.
const StoredWeight* weightBehind(const Tensor& x, bool transposed, const Replaced& replaced) {
  const ViewSource source(x);
  const Node* node = &source.tensor.node();
  if (!replaced.contains(node->variable.get()) || x.rank() < 2) return nullptr;
  const StoredWeight& weight = *node->variable->stored();
  if (weight.value) return nullptr;
  const int64_t columns = weight.matrices[0].columns();
  Dims shape = node->types[0].shape;
  const int64_t count = shape.count();
  Dims strides = denseStrides(shape);
  if (weight.transposed) strides = strides.with(-2, 1).with(-1, columns);
  for (const Node* step : source.views) {
    const auto view = step->op->view(shape, strides, step->attrs);
    if (!view || view->offset != 0) return nullptr;
    shape = step->types[0].shape;
    strides = view->strides;
  }
  const int along = transposed ? -2 : -1;
  const int across = transposed ? -1 : -2;
  const bool isWhole = x.count() == count && shape[along] == columns && shape[across] == count / columns;
  return isWhole && strides[along] == 1 && strides[across] == columns ? &weight : nullptr;
}

/// Floats wider than the product's are narrowed once, by a cast that the planner keeps.
Tensor productWith(const Tensor& x, std::vector<StoredMatrix> matrices) {
  for (auto& [rows, quantization] : matrices) {
    if (byteSize(rows.dtype(), 1) > byteSize(x.dtype(), 1)) rows = cast(rows, x.dtype());
  }
  return storedProduct(x, matrices);
}

}  // namespace

void store(Variable& variable, std::vector<StoredRows> pieces, bool transposed) {
  const SiteScope scope(variable.site);
  const std::vector<StoredMatrix> matrices = matricesOf(variable.name, pieces);
  valueOf(matrices, transposed, variable.type.shape);  // Throws unless they fit.
  auto initialize = [pieces, transposed, type = variable.type](std::byte* values) {
    const SiteScope host(Site{});
    Runtime runtime;
    Plan plan(runtime, Program{.outputs = {valueOf(matricesOf("a weight", pieces), transposed, type.shape)}});
    plan.run();
    plan.fetch(0, {values, static_cast<size_t>(type.bytes())});
  };
  variable.setStored(std::make_shared<StoredWeight>(StoredWeight{std::move(pieces), transposed, matrices}),
                     std::move(initialize));
}

std::vector<std::shared_ptr<Variable>> storedVariables(const Program& program) {
  const auto updated = updatedBy(program);
  std::vector<std::shared_ptr<Variable>> variables;
  for (const Tensor& first : sortedNodes(rootsOf(program))) {
    const std::shared_ptr<Variable>& variable = first.node().variable;
    if (variable && variable->stored() && !updated.contains(variable.get())) variables.push_back(variable);
  }
  return variables;
}

Program readStored(const Program& program) {
  Replaced replaced;
  for (const auto& variable : storedVariables(program)) replaced.insert(variable.get());
  if (replaced.empty()) return program;
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (replaced.contains(node.variable.get())) {
      const StoredWeight& weight = *node.variable->stored();
      return {weight.value ? weight.value : valueOf(weight.matrices, weight.transposed, first.shape())};
    }
    // As a gradient passes back. Widened here, and not where the weight is first read, it is soon dropped.
    // Floats that lie as the weight does are met this way in every forward pass, so their cast is kept.
    if (const auto* weight = node.op == &matmulOp ? weightBehind(node.inputs[1], false, replaced) : nullptr;
        weight != nullptr && (weight->transposed || weight->pieces[0].quantization != Quantization::none)) {
      Tensors parts;
      for (const StoredMatrix& matrix : weight->matrices)
        parts.push_back(dequantize(matrix, inputs[1].dtype()));
      const Tensor all = reshape(parts.size() == 1 ? parts[0] : concat(parts, 0), inputs[1].shape());
      return makeNode(matmulOp, {inputs[0], all}, node.attrs, node.types);
    }
    if (node.op == &matmulOp) {
      if (const StoredWeight* weight = weightBehind(node.inputs[1], true, replaced))
        return {productWith(inputs[0], weight->matrices)};
    }
    if (node.op == &gatherOp && node.attrs.integer("axis") == first.rank() - 2) {
      const StoredWeight* weight = weightBehind(node.inputs[0], false, replaced);
      if (weight == nullptr || weight->matrices.size() != 1 || first.count() == 0) return {};
      // A row that is out of range is zeros, and so are the numbers of blocks of zeros.
      const auto& [rows, quantization] = weight->matrices[0];
      return {reshape(dequantize({gather(rows, inputs[1], 0), quantization}, first.dtype()), first.shape())};
    }
    return {};
  });
}

Program storeNarrowed(const Program& program) {
  constexpr int64_t large = int64_t{1} << 16;
  const auto updated = updatedBy(program);
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (node.op != &matmulOp || program.borrowed || !contextOf(node).factory.has(bundleOp)) return {};
    const Tensor& b = inputs[1];
    const ViewSource source(b);
    const Variable* variable = source.tensor.node().variable.get();
    if (variable == nullptr || updated.contains(variable) || b.count() < large ||
        b.count() != b.size(-2) * b.size(-1) || byteSize(source.tensor.dtype(), 1) <= byteSize(b.dtype(), 1))
      return {};
    Tensor wide = source.tensor;
    for (const Node* view : source.views) wide = sameView(*view, wide);
    const Tensor product = productWith(inputs[0], {{transpose(reshape(wide, {b.size(-2), b.size(-1)}))}});
    return isClaimed(product.node()) ? Tensors{product} : Tensors{};
  });
}

}  // namespace trestle
