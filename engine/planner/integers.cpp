#include "engine/planner/integers.h"

#include "engine/planner/fold.h"
#include "engine/planner/keep.h"
#include "engine/planner/rewrites.h"
#include "graph/ops/codes.h"
#include "graph/ops/conv.h"
#include "graph/ops/integer.h"
#include "graph/ops/math.h"
#include "graph/ops/matmul.h"
#include "graph/ops/pool.h"
#include "graph/ops/shape.h"
#include "graph/views.h"

namespace trestle {
namespace {

bool isBytes(const Tensor& codes) { return codes.dtype() == DType::u8 || codes.dtype() == DType::i8; }
bool isSingle(const Grid& grid) { return grid.scale.count() == 1 && grid.zero.count() == 1; }
Tensor single(const Tensor& x) { return reshape(cast(x, DType::f32), {}); }
Tensor number(double value) { return full({DType::f32, {}}, value); }

/// A view or a maximum pool, of codes.
Tensor onCodes(const Node& node, const Tensor& codes) {
  const SiteScope scope(node.site);
  return makeNode(isView(node) ? *node.op : integerMaxPoolOp, {codes}, node.attrs,
                  {{codes.dtype(), node.types[0].shape}})[0];
}

/// A scale or a zero point that fits the view's result; no tensor if that would take a copy.
Tensor following(const Node& view, const Tensor& parameter) {
  if (parameter.count() == 1) return reshape(parameter, {});
  const auto* const own = std::ranges::find(parameter.shape(), parameter.count());
  if (own == parameter.shape().end()) return {};
  const auto axis = axisAfter(view, static_cast<int>(own - parameter.shape().end()));
  if (!axis) return {};
  return reshape(parameter, Dims::filled(view.types[0].shape.size(), 1).with(*axis, parameter.count()));
}

/// Whether they are the same few ops on the same leaves.
bool isSame(const Tensor& a, const Tensor& b, int depth = 4) {
  const Node& x = a.node();
  const Node& y = b.node();
  return a.id() == b.id() || (depth > 0 && x.op != nullptr && x.op == y.op && a.index() == b.index() &&
                              x.types == y.types && toString(x.attrs) == toString(y.attrs) &&
                              std::ranges::equal(x.inputs, y.inputs, [&](const Tensor& p, const Tensor& q) {
                                return isSame(p, q, depth - 1);
                              }));
}

/// Kernels take unsigned codes. Signed ones are made as those and then shifted, which a product undoes.
const Op toSignedOp{
    .name = "to_signed",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      return {mapAs({DType::i8, in[0].shape()}, [](Scalar code) { return code - 128; }, in[0])};
    },
};

Tensor unsignedCodes(const Tensor& codes) {
  const Node& node = codes.node();
  if (codes.dtype() == DType::u8) return codes;
  if (node.op == &toSignedOp) return node.inputs[0];
  if (isView(node) || node.op == &integerMaxPoolOp) return onCodes(node, unsignedCodes(node.inputs[0]));
  return mapAs({DType::u8, codes.shape()}, [](Scalar code) { return code + 128; }, codes);
}

/// From the operands of a quantize_linear or a dequantize_linear whose codes have this dtype.
Grid unsignedGrid(const Tensors& operands, DType dtype) {
  return {single(operands[1]), single(operands[2]) - codeRange(dtype).first};
}

/// Nothing unless x is bytes on a single grid.
std::optional<Coded> bytesIn(const Tensor& x) {
  const std::optional<Coded> coded = Coded::in(x);
  if (!coded || !isBytes(coded->codes) || !isSingle(coded->grid)) return std::nullopt;
  return Coded{unsignedCodes(coded->codes), unsignedGrid(x.node().inputs, coded->codes.dtype())};
}

/// An integer_conv2d that may yet take in more of what follows it.
struct Open {
  /// The part of the formula that a later scale or shift goes into.
  Affine& last() { return inner ? *inner : channels; }

  Tensor build() const {
    const SiteScope scope(site);
    const auto perFilter = [&](const Tensor& values) {
      return keep(reshape(broadcastTo(values, channels.scale.shape()), {1, result[1], 1, 1}));
    };
    const Affine second = inner.value_or(Affine{number(1), number(0)});
    Tensors numbers{xZero, innerLow, innerHigh, second.scale, second.shift, addendScale, low, high};
    for (Tensor& each : numbers) each = reshape(each, {1});
    Tensors inputs{x,
                   filter,
                   perFilter(filterZero),
                   perFilter(channels.scale),
                   perFilter(channels.shift),
                   keep(concat(numbers))};
    if (addend) inputs.push_back(reshape(addend, result));
    const Attrs all = attrs.with("rounds", int64_t{inner ? 1 : 0}).with("dtype", static_cast<int64_t>(dtype));
    return makeNode(integerConv2dOp, inputs, all, {{dtype, result}})[0];
  }

  std::shared_ptr<const Site> site;
  Attrs attrs;
  /// As a convolution has it, and as the graph does.
  Dims result;
  Dims shape;
  Tensor x;
  Tensor xZero;
  Tensor filter;
  /// This and `channels` broadcast to `shape`.
  Tensor filterZero;
  Affine channels;
  std::optional<Affine> inner;
  Tensor innerLow = number(0);
  Tensor innerHigh = innerLow;
  Tensor addend;
  Tensor addendScale = innerLow;
  Tensor low = number(-HUGE_VAL);
  Tensor high = number(HUGE_VAL);
  bool isClamped = false;
  DType dtype = DType::f32;
  /// Views and maximum pools of the result. Rounding can go before them, and nothing else.
  std::vector<const Node*> passed;
};

class Integers {
 public:
  explicit Integers(const Program& program) : uses_(countUses(program)), fixed_(fixedNodes(program)) {}

  Tensors visit(const Tensor& first, const Tensors& inputs) {
    const Node& node = first.node();
    if (node.op == nullptr || fixed_.contains(&node) || !contextOf(node).factory.has(integerConv2dOp))
      return {};
    if (channelAxisOfWeights(node)) return leave(node, start(node, inputs));
    if (node.op == &quantizeLinearOp && isBytes(first) && isSingle({inputs[1], inputs[2]})) {
      const Tensor codes = quantize(node, inputs);
      return first.dtype() == DType::u8 ? Tensors{codes} : apply(toSignedOp, {codes});
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      std::optional<Open> open = take(node, i);
      if (!open) continue;
      if (node.op != &mapOp) {
        if (i == 0 && passes(*open, node, inputs) && uses_[&node] == 1) open_.emplace(&node, *open);
        return {};
      }
      if (open->passed.empty() && open->dtype == DType::f32 && first.type() == inputs[i].type() &&
          absorbs(*open, makeNode(mapOp, inputs, node.attrs, node.types)[0].node(), i))
        return leave(node, open);
    }
    return {};
  }

 private:
  std::optional<Open> take(const Node& reader, size_t input) const {
    const Tensor& x = reader.inputs[input];
    const auto found = open_.find(&x.node());
    if (found == open_.end() || x.index() != 0 || &contextOf(x.node()) != &contextOf(reader))
      return std::nullopt;
    return found->second;
  }

  /// Gives the node's replacement, and leaves that open to its only reader.
  Tensors leave(const Node& node, const std::optional<Open>& open) {
    if (!open) return {};
    const Tensor built = open->build();
    if (!isClaimed(built.node())) return {};
    if (uses_[&node] == 1) open_.emplace(&node, *open);
    return {reshape(built, open->shape)};
  }

  std::optional<Open> start(const Node& node, const Tensors& inputs) const {
    const std::optional<Coded> weights = Coded::in(inputs[1]);
    if (!weights || !isBytes(weights->codes) || !fixed_.contains(&node.inputs[1].node())) return std::nullopt;
    const Tensor& codes = weights->codes;
    const bool isMatrix = node.op == &matmulOp;
    const Dims& shape = node.types[0].shape;
    const int64_t filters = shape[isMatrix ? -1 : 1];
    const Dims own = Dims::filled(codes.rank(), 1).with(isMatrix ? -1 : 0, filters);
    const std::optional<Coded> x = bytesIn(inputs[0]);
    if (!x ||
        broadcastShapes(broadcastShapes(weights->grid.scale.shape(), weights->grid.zero.shape()), own) != own)
      return std::nullopt;

    const Dims channels = Dims::filled(shape.size(), 1).with(isMatrix ? -1 : 1, filters);
    const auto perChannel = [&](const Tensor& values) {
      return reshape(broadcastTo(cast(values, DType::f32), own), channels);
    };
    const int64_t rows = shape.count() / filters;
    return Open{
        .site = node.site,
        .attrs = isMatrix ? Window{{1, 1}}.attrs() : node.attrs,
        .result = isMatrix ? Dims{rows, filters, 1, 1} : shape,
        .shape = shape,
        .x = isMatrix ? reshape(x->codes, {rows, -1, 1, 1}) : x->codes,
        .xZero = x->grid.zero,
        .filter = isMatrix ? reshape(transpose(codes), {filters, -1, 1, 1}) : codes,
        .filterZero = perChannel(weights->grid.zero),
        .channels = {perChannel(weights->grid.scale) * x->grid.scale, full({DType::f32, channels}, 0)},
    };
  }

  static bool absorbs(Open& open, const Node& map, size_t input) {
    if (input == 0 && isClamp(map)) {
      for (Tensor* end : {&open.low, &open.high}) {
        Tensors operands{*end};
        for (size_t i = 1; i < map.inputs.size(); ++i) operands.push_back(reshape(map.inputs[i], {}));
        *end = makeNode(mapOp, operands, map.attrs, {end->type()})[0];
      }
      return open.isClamped = true;
    }
    if (open.isClamped || open.addend) return false;
    if (const auto affine = open.inner ? std::nullopt : open.channels.then(map, input)) {
      open.channels = *affine;
      return true;
    }
    if (!isSum(map) || map.inputs[1 - input].dtype() != DType::f32) return false;
    const Tensor& other = map.inputs[1 - input];
    const Coded addend = bytesIn(other).value_or(Coded{other, {number(1), number(0)}});
    open.addend = addend.codes;
    open.addendScale = addend.grid.scale;
    open.last().shift = open.last().shift - (addend.grid.zero * addend.grid.scale);
    return true;
  }

  /// For a node that stays as it is, but may be taken in with one after it.
  static bool passes(Open& open, const Node& node, const Tensors& inputs) {
    if (open.dtype == DType::f32) {
      open.passed.push_back(&node);
      return node.op == &maxPoolOp || (isView(node) && node.types[0].shape.count() == inputs[0].count());
    }
    if (node.op != &dequantizeLinearOp || open.inner || open.addend || !isSingle({inputs[1], inputs[2]}))
      return false;
    const Grid grid = unsignedGrid(inputs, inputs[0].dtype());
    open.inner = {grid.scale, -(grid.zero * grid.scale)};
    open.innerLow = std::exchange(open.low, number(-HUGE_VAL));
    open.innerHigh = std::exchange(open.high, number(HUGE_VAL));
    open.isClamped = false;
    open.dtype = DType::f32;
    return true;
  }

  /// As u8.
  Tensor quantize(const Node& node, const Tensors& inputs) {
    const Grid grid = unsignedGrid(inputs, node.types[0].dtype);
    std::optional<Open> open = take(node, 0);
    if (!open || open->dtype != DType::f32) return quantizeLinear(inputs[0], grid, DType::u8);
    const auto inSteps = [&](const Tensor& value) { return (value / grid.scale) + grid.zero; };
    open->last() = {open->last().scale / grid.scale, inSteps(open->last().shift)};
    open->addendScale = open->addendScale / grid.scale;
    open->low = clip(inSteps(open->low), 0, 255);
    open->high = clip(inSteps(open->high), 0, 255);
    open->dtype = DType::u8;
    if (open->passed.empty() && uses_[&node] == 1) open_.emplace(&node, *open);
    Tensor codes = reshape(open->build(), open->shape);
    for (const Node* step : open->passed) codes = onCodes(*step, codes);
    return codes;
  }

  // By the nodes of the program as it was.
  std::unordered_map<const Node*, int> uses_;
  std::unordered_set<const Node*> fixed_;
  std::unordered_map<const Node*, Open> open_;
};

}  // namespace

Program dequantizeLate(const Program& program) {
  std::unordered_set<const Node*> withTaps;
  const Tensors roots = rootsOf(program);
  Tensors read = roots;
  for (const Tensor& first : sortedNodes(roots))
    std::ranges::copy(first.node().inputs, std::back_inserter(read));
  for (const Tensor& x : read) {
    if (x.index() > 0) withTaps.insert(&x.node());
  }
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
    const Node& node = first.node();
    if (node.op == &straightThroughOp) return {inputs[1]};
    const std::optional<Coded> coded = inputs.empty() ? std::nullopt : Coded::in(inputs[0]);
    if (!coded || isEncoded(coded->codes.dtype())) return {};
    const auto& [codes, grid] = *coded;
    if (isView(node)) {
      const Grid moved{following(node, grid.scale), following(node, grid.zero)};
      return moved.scale && moved.zero ? Tensors{dequantizeLinear({onCodes(node, codes), moved})} : Tensors{};
    }
    if (!isBytes(codes) || !isSingle(grid)) return {};
    if (node.op == &maxPoolOp && !withTaps.contains(&node))
      return {dequantizeLinear({onCodes(node, codes), grid})};
    const bool undoes = node.op == &quantizeLinearOp && first.dtype() == codes.dtype() &&
                        isSame(inputs[1], grid.scale) && isSame(inputs[2], grid.zero);
    return undoes ? Tensors{codes} : Tensors{};
  });
}

Program useIntegers(const Program& program) {
  const auto isCoded = [](const Tensor& first) { return first.node().op == &dequantizeLinearOp; };
  if (program.borrowed || std::ranges::none_of(sortedNodes(rootsOf(program)), isCoded)) return program;
  const Program late = dequantizeLate(program);
  Integers integers(late);
  return rewrite(late,
                 [&](const Tensor& first, const Tensors& inputs) { return integers.visit(first, inputs); });
}

bool isSum(const Node& node) {
  if (node.op != &mapOp || node.inputs.size() != 2) return false;
  const Expr& body = node.attrs.expr("body");
  return body.code.size() == 3 && body.code[2].prim == Prim::add &&
         node.inputs[0].shape() == node.types[0].shape && node.inputs[1].shape() == node.types[0].shape;
}

bool isClamp(const Node& node) {
  if (node.op != &mapOp || node.inputs.empty() ||
      std::any_of(node.inputs.begin() + 1, node.inputs.end(), [](const Tensor& x) { return x.count() > 1; }))
    return false;
  const Expr& body = node.attrs.expr("body");
  const auto isLimit = [&](int number) {
    const Instr& instr = body.code[number];
    return instr.prim == Prim::constant || (instr.prim == Prim::input && instr.immediate.integer > 0);
  };
  const Instr* instr = &body.code[body.results[0]];
  while (instr->prim != Prim::input) {
    const Prim prim = instr->prim;
    auto [a, b, c] = instr->args;
    if (prim == Prim::select) {
      const Instr& test = body.code[a];
      const bool isOrder = test.prim == Prim::less || test.prim == Prim::lessEqual;
      if (!isOrder || std::minmax(test.args[0], test.args[1]) != std::minmax(b, c)) return false;
      a = c;
    } else if (prim != Prim::relu && prim != Prim::maximum && prim != Prim::minimum) {
      return false;
    }
    if (prim != Prim::relu && !isLimit(a) && !isLimit(b)) return false;
    instr = &body.code[prim == Prim::relu || isLimit(b) ? a : b];
  }
  return instr->immediate.integer == 0 && body.code.size() > 1;
}

std::optional<int> channelAxisOfWeights(const Node& node) {
  if (withoutGroups(node.op) == &conv2dOp) return 0;
  if (node.op != &matmulOp) return std::nullopt;
  const Tensor& b = node.inputs[1];
  return b.count() == b.size(-2) * b.size(-1) ? std::optional(b.rank() - 1) : std::nullopt;
}

}  // namespace trestle
