#include "engine/planner/legalize.h"

#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/eager.h"
#include "graph/encodings.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/scaled_matmul.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// The same memory as another type. Packed tensors are row-major, and their bytes have one axis.
const Op reinterpretOp{
    .name = "reinterpret",
    .view =
        [](const Dims&, const Dims& strides, const Attrs& attrs) {
          return std::optional(ViewLayout{attrs.has("strides") ? attrs.dims("strides") : strides});
        },
};

Tensor reinterpret(const Tensor& x, const TensorType& type) {
  const bool packed = isPacked(x.dtype()) || isPacked(type.dtype);
  return makeNode(reinterpretOp, {x}, packed ? Attrs{{"strides", denseStrides(type.shape)}} : Attrs{},
                  {type})[0];
}

/// Where the element at the end of the last axis starts in its byte.
Scalar firstBit(int64_t perByte) { return position({8 / perByte}); }

Tensor unpack(const Tensor& x) {
  if (!isPacked(x.dtype())) return reinterpret(x, {DType::u8, x.shape()});
  const int64_t perByte = info(x.dtype()).blockElements;
  const int64_t bytes = x.type().bytes();
  const auto field = [&](Scalar byte) { return (byte >> firstBit(perByte)) & ((1 << (8 / perByte)) - 1); };
  const Tensor codes = mapAs({DType::u8, {bytes, perByte}}, field, reinterpret(x, {DType::u8, {bytes, 1}}));
  return reshape(slice(reshape(codes, {bytes * perByte}), 0, 0, x.count()), x.shape());
}

Tensor pack(const Tensor& codes, DType dtype) {
  const TensorType type{dtype, codes.shape()};
  if (!isPacked(dtype)) return reinterpret(codes, type);
  const int64_t perByte = info(dtype).blockElements;
  Tensor all = reshape(codes, {codes.count()});
  if (const int64_t spare = (type.bytes() * perByte) - codes.count(); spare > 0)
    all = concat({all, full({DType::u8, {spare}}, 0)}, 0);
  const Tensor fields =
      map([&](Scalar code) { return code << firstBit(perByte); }, reshape(all, {type.bytes(), perByte}));
  return reinterpret(cast(sum(fields, {1}), DType::u8), type);
}

bool castsToEncoded(const Instr& instr) {
  return instr.prim == Prim::cast && isEncoded(static_cast<DType>(instr.immediate.integer));
}

std::optional<Scalar> withoutEncoded(const Instr& instr, const Scalars& args) {
  if (!castsToEncoded(instr)) return std::nullopt;
  const auto dtype = static_cast<DType>(instr.immediate.integer);
  return decode(encode(args[0], dtype), dtype);
}

std::optional<Scalar> withoutDerived(const Instr& instr, const Scalars& args) {
  return isDerived(instr.prim) ? std::optional(define(instr.prim, args[0])) : std::nullopt;
}

TensorType asCodes(const TensorType& type) {
  return {isEncoded(type.dtype) ? DType::u8 : type.dtype, type.shape};
}

/// `inputs` are codes wherever the node's own are encoded.
Tensor mapCodes(const Node& node, const Tensors& inputs) {
  const Expr& body = node.attrs.expr("body");
  const DType dtype = node.types[0].dtype;
  const Prim last = body.code[body.results[0]].prim;
  if (isCast(node) && isEncodable(node.inputs[0].dtype(), dtype) && contextOf(node).factory.has(encodeOp))
    return makeNode(encodeOp, inputs, {{"dtype", static_cast<int64_t>(dtype)}}, {asCodes(node.types[0])})[0];
  return mapAll(asCodes(node.types[0]), inputs, [&](Scalars values) {
    if (last == Prim::input && node.inputs[0].dtype() == dtype) return values[0];  // A NaN keeps its bits.
    for (size_t i = 0; i < values.size(); ++i) {
      if (isEncoded(node.inputs[i].dtype())) values[i] = decode(values[i], node.inputs[i].dtype());
    }
    const Scalar result = ExprBuilder::current().resultOf(body, values, withoutEncoded);
    const bool isTruth = last == Prim::less || last == Prim::lessEqual || last == Prim::equal;
    return !isEncoded(dtype) || (dtype == DType::boolean && isTruth) ? result : encode(result, dtype);
  });
}

bool anyInstruction(const Node& node, bool (*test)(const Instr&)) {
  return node.op == &mapOp && std::ranges::any_of(node.attrs.expr("body").code, test);
}

/// An engine that multiplies 8-bit floats also converts them, from and to f32. A copy keeps the bits of a
/// NaN.
bool takesFp8(const Node& node) {
  const auto isOther = [](DType dtype) { return dtype == DType::f64 || (isEncoded(dtype) && !isFp8(dtype)); };
  if (!contextOf(node).factory.has(scaledMatmulOp) ||
      std::ranges::any_of(node.types, isOther, &TensorType::dtype) ||
      std::ranges::any_of(node.inputs, isOther, &Tensor::dtype)) {
    return false;
  }
  if (node.op != &mapOp) return node.op == &scaledMatmulOp || node.op->view != nullptr;
  const Expr& body = node.attrs.expr("body");
  const bool copies =
      body.code.size() == 1 && body.inputs == 1 && node.inputs[0].dtype() == node.types[0].dtype;
  return !copies && std::ranges::none_of(body.code, [&](const Instr& instr) {
    return isOther(instr.prim == Prim::cast ? static_cast<DType>(instr.immediate.integer) : instr.type);
  });
}

bool needsCodes(const Node& node) {
  if (node.op == nullptr) return false;
  return (std::ranges::any_of(node.types, isEncoded, &TensorType::dtype) ||
          std::ranges::any_of(node.inputs, isEncoded, &Tensor::dtype) ||
          anyInstruction(node, castsToEncoded)) &&
         !takesFp8(node);
}

bool needsDefinitions(const Node& node) {
  return anyInstruction(node, [](const Instr& instr) { return isDerived(instr.prim); }) &&
         !contextOf(node).hasDerivedPrimitives();
}

/// Rewrites the nodes that pass the test. A program that has none stays as it is.
Program rewriteSome(const Program& program, bool (*test)(const Node&),
                    const std::function<Tensors(const Tensor&, const Tensors&)>& rule) {
  if (std::ranges::none_of(sortedNodes(rootsOf(program)), test, &Tensor::node)) return program;
  return rewrite(program, [&](const Tensor& first, const Tensors& inputs) {
    return test(first.node()) ? rule(first, inputs) : Tensors{};
  });
}

Program holdAsCodes(const Program& program) {
  // So that a value that was only just packed is not unpacked again.
  std::map<const Node*, Tensor> codesOf;
  return rewriteSome(program, needsCodes, [&](const Tensor& first, Tensors inputs) {
    const Node& node = first.node();
    for (Tensor& input : inputs) {
      if (!isEncoded(input.dtype())) continue;
      const auto known = codesOf.find(&input.node());
      input = known != codesOf.end() ? known->second : unpack(input);
    }
    std::vector<TensorType> types;
    std::ranges::transform(node.types, std::back_inserter(types), asCodes);
    Tensors outputs =
        node.op == &mapOp ? Tensors{mapCodes(node, inputs)} : makeNode(*node.op, inputs, node.attrs, types);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!isEncoded(node.types[i].dtype)) continue;
      const Tensor codes = std::exchange(outputs[i], pack(outputs[i], node.types[i].dtype));
      codesOf.emplace(&outputs[i].node(), codes);
    }
    return outputs;
  });
}

}  // namespace

Program freezeValues(const Program& program) {
  return rewriteSome(
      program, [](const Node& node) { return node.held; },
      [](const Tensor& x, const Tensors&) {
        const auto initialize = [bytes = bytesOf(x)](std::byte* values) { std::ranges::copy(bytes, values); };
        const SiteScope scope(Site{.engine = x.engine()});
        return Tensors{std::make_shared<Variable>("a constant", x.type(), initialize)->tensor()};
      });
}

Program legalize(const Program& program) {
  return rewriteSome(holdAsCodes(program), needsDefinitions, [](const Tensor& first, const Tensors& inputs) {
    const Expr& body = first.node().attrs.expr("body");
    return Tensors{mapAll(first.type(), inputs, [&](const Scalars& values) {
      return ExprBuilder::current().resultOf(body, values, withoutDerived);
    })};
  });
}

}  // namespace trestle
