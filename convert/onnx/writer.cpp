#include "convert/onnx/writer.h"

#include "convert/onnx/ops/ops.h"
#include "convert/onnx/writer_codes.h"
#include "engine/variable.h"
#include "graph/lists.h"
#include "graph/ops/conv.h"
#include "graph/views.h"

namespace trestle::onnx {
namespace {

using Names = Writer::Names;

List listOf(const Dims& dims) { return {dims.begin(), dims.end()}; }

Writer::Attributes windowAttributes(const Node& node) {
  const Window window = Window::from(node.attrs);
  Writer::Attributes attributes{{"kernel_shape", listOf(window.size)},
                                {"strides", listOf(window.stride)},
                                {"pads", listOf(window.padBefore + window.padAfter)}};
  if (!node.op->name.ends_with("pool"))
    attributes.insert({{"dilations", listOf(window.dilation)}, {"group", groupsOf(node.attrs)}});
  return attributes;
}

Names operands(Writer& out, const Node& node) {
  Names names;
  for (const Tensor& x : node.inputs) names.push_back(out.nameOf(x));
  return names;
}

std::string widened(Writer& out, const Tensor& x, DType dtype) {
  return out.cast(out.nameOf(x), x.dtype(), dtype);
}

Names convolution(Writer& out, const Node& node) {
  return {out.add("Conv", operands(out, node), windowAttributes(node))};
}

Names transposedConvolution(Writer& out, const Node& node) {
  const Window window = Window::from(node.attrs);
  List unreached;
  for (const int axis : {0, 1}) {
    const int64_t padded = node.types[0].shape[2 + axis] + window.padBefore[axis] + window.padAfter[axis];
    unreached.push_back((padded - window.extent(axis)) % window.stride[axis]);
  }
  Writer::Attributes attributes = windowAttributes(node);
  attributes["output_padding"] = unreached;
  return {out.add("ConvTranspose", operands(out, node), attributes)};
}

Names codes(Writer& out, const Node& node) { return {writeCodes(out, node)}; }

Names maxPooled(Writer& out, const Node& node) {
  return {out.add("MaxPool", operands(out, node), windowAttributes(node))};
}

Names product(Writer& out, const Node& node) {
  // Runtimes have their fast paths for a plain matrix of weights.
  const Tensor& b = node.inputs[1];
  const Dims matrix{b.size(-2), b.size(-1)};
  return {out.add("MatMul", {out.nameOf(node.inputs[0]),
                             out.nameOf(b, matrix.count() == b.count() ? matrix : b.shape())})};
}

Names reduction(Writer& out, const Node& node) {
  const auto combine = static_cast<Prim>(node.attrs.integer("combine"));
  const char* extreme = combine == Prim::maximum ? "ReduceMax" : "ReduceMin";
  return {out.add(combine == Prim::add ? "ReduceSum" : extreme,
                  {widened(out, node.inputs[0], node.types[0].dtype), out.list(node.attrs.dims("axes"))})};
}

/// The index along its axis of the node's result, with `outside` for each that is not below `size`.
std::pair<std::string, std::string> guardedIndex(Writer& out, const Node& node, int64_t size,
                                                 int64_t outside) {
  const std::string index = out.nameOf(node.inputs[1]);
  const std::string inside = out.add("And", {out.add("GreaterOrEqual", {index, out.integer(0)}),
                                             out.add("Less", {index, out.integer(size)})});
  return {out.add("Where", {inside, index, out.integer(outside)}), inside};
}

/// Whether these are the model's own input, which it refuses where they are out of range, as a runtime does.
bool areGivenIds(const Tensor& x) { return ViewSource(x).tensor.node().op == nullptr; }

Names gathered(Writer& out, const Node& node) {
  const Tensor& x = node.inputs[0];
  const int64_t axis = node.attrs.integer("axis");
  if (areGivenIds(node.inputs[1])) return {out.add("Gather", operands(out, node), {{"axis", axis}})};
  const auto [index, inside] = guardedIndex(out, node, x.shape()[axis], 0);
  const std::string mask = out.add("Reshape", {inside, out.list(Dims::filled(x.rank(), 1).with(axis, -1))});
  const DType wide = computeType(x.dtype());
  const std::string taken =
      out.cast(out.add("Gather", {out.nameOf(x), index}, {{"axis", axis}}), x.dtype(), wide);
  return {out.cast(out.add("Where", {mask, taken, out.number(0, wide)}), wide, x.dtype())};
}

std::string sliced(Writer& out, const std::string& x, int64_t axis, int64_t start, int64_t stop,
                   int64_t step) {
  return out.add("Slice", {x, out.list({start}), out.list({stop}), out.list({axis}), out.list({step})});
}

/// What is out of range goes to a spare place at the end.
Names scattered(Writer& out, const Node& node) {
  const Tensor& x = node.inputs[0];
  const int64_t axis = node.attrs.integer("axis");
  const int64_t size = node.types[0].shape[axis];
  const std::string index = out.add("Reshape", {guardedIndex(out, node, size, size).first,
                                                out.list(Dims::filled(x.rank(), 1).with(axis, -1))});
  const std::string zeros =
      out.add("Expand", {out.number(0, x.dtype()), out.list(x.shape().with(axis, size + 1))});
  const std::string sums =
      out.add("ScatterElements", {zeros, out.add("Expand", {index, out.list(x.shape())}), out.nameOf(x)},
              {{"axis", axis}, {"reduction", "add"}});
  return {sliced(out, sums, axis, 0, size, 1)};
}

bool normsRows(const Node& node) {
  const Tensor& x = node.inputs[0];
  return node.attrs.dims("axes") == Dims{x.rank() - 1} && node.inputs[1].count() == x.size(-1) &&
         node.inputs[1].rank() > 0 && node.inputs[1].size(-1) == x.size(-1);
}

Names layerNormalized(Writer& out, const Node& node) {
  const std::string x = out.nameOf(node.inputs[0]);
  const Dims row{node.inputs[0].size(-1)};
  const std::string mean = out.add("ReduceMean", {x, out.list({-1})});
  const std::string centred = out.add("Sub", {x, mean});
  return {out.add("LayerNormalization", {x, out.nameOf(node.inputs[1], row), out.nameOf(node.inputs[2], row)},
                  {{"epsilon", node.attrs.real("epsilon")}}),
          mean, out.add("ReduceMean", {out.add("Mul", {centred, centred}), out.list({-1})})};
}

Names loop(Writer& out, const Node& node) {
  const size_t states = node.attrs.integer("states");
  const int64_t sequences = node.attrs.integer("sequences");
  const int64_t direction = node.attrs.integer("reverse");
  const Names all = operands(out, node);
  Names inputs = part(all, 0, states + sequences);
  Graph body = out.writeBody(node.attrs.subgraph("body"), part(all, states + sequences));
  if (sequences == 0) {  // Scan counts its steps by a sequence.
    inputs.push_back(out.add("Expand", {out.integer(0), out.list({node.attrs.integer("steps")})}));
    body.inputs.push_back({out.fresh("step"), writtenType(DType::i64).code});
  }
  Writer::Attributes attributes{{"body", std::make_shared<const Graph>(std::move(body))},
                                {"num_scan_inputs", std::max<int64_t>(sequences, 1)},
                                {"scan_input_directions", List(inputs.size() - states, direction)}};
  if (node.types.size() > states)
    attributes["scan_output_directions"] = List(node.types.size() - states, direction);
  return out.add("Scan", inputs, attributes, node.types.size());
}

using Translation = Names (*)(Writer& out, const Node& node);

/// By the op's name; null if it is to be expanded.
Translation translationOf(const Node& node) {
  static const std::map<std::string_view, Translation> table{
      {"average_pool",
       [](Writer& out, const Node& n) -> Names {
         return {out.add("AveragePool", operands(out, n), windowAttributes(n))};
       }},
      {"biased_conv2d", convolution},
      {"concat",
       [](Writer& out, const Node& n) -> Names {
         Names parts;
         for (const Tensor& x : n.inputs) parts.push_back(widened(out, x, n.types[0].dtype));
         return {out.add("Concat", parts, {{"axis", n.attrs.integer("axis")}})};
       }},
      {"conv2d", convolution},
      {"conv2d_grad_input", transposedConvolution},
      {"cumsum",
       [](Writer& out, const Node& n) -> Names {
         return {out.add("CumSum", {out.nameOf(n.inputs[0]), out.integer(n.attrs.integer("axis"))},
                         {{"reverse", n.attrs.integer("reverse")}})};
       }},
      {"dequantize_linear", codes},
      {"gather", gathered},
      {"grouped_conv2d", convolution},
      {"grouped_conv2d_grad_input", transposedConvolution},
      {"integer_max_pool", maxPooled},
      {"iterate", loop},
      {"layer_norm", layerNormalized},
      {"map", [](Writer& out, const Node& n) -> Names { return {writeMap(out, n)}; }},
      {"matmul", product},
      {"max_pool", maxPooled},
      {"permute",
       [](Writer& out, const Node& n) -> Names {
         return {out.add("Transpose", operands(out, n), {{"perm", listOf(n.attrs.dims("axes"))}})};
       }},
      {"quantize_linear", codes},
      {"reduce", reduction},
      {"scatter_add", scattered},
      {"slice",
       [](Writer& out, const Node& n) -> Names {
         const int64_t axis = n.attrs.integer("axis");
         const int64_t start = n.attrs.integer("start");
         const int64_t step = n.attrs.integer("step");
         return {sliced(out, out.nameOf(n.inputs[0]), axis, start, start + (n.types[0].shape[axis] * step),
                        step)};
       }},
      {"softmax", [](Writer& out, const Node& n) -> Names { return {out.add("Softmax", operands(out, n))}; }},
      {"sort",
       [](Writer& out, const Node& n) {
         return out.add("TopK", {out.nameOf(n.inputs[0]), out.list({n.attrs.integer("count")})},
                        {{"axis", n.attrs.integer("axis")}, {"largest", n.attrs.integer("descending")}}, 2);
       }},
  };
  const auto found = table.find(node.op->name);
  if (found == table.end() || (found->second == layerNormalized && !normsRows(node))) return nullptr;
  return found->second;
}

/// Leaves and reshapes are named when they are read, since the reader may want another shape.
bool isNamedLater(const Node& node) { return node.op == nullptr || node.op->name == "reshape"; }

Tensors expanded(Tensors results) {
  constexpr int deepest = 32;
  for (int depth = 0; depth < deepest; ++depth) {
    bool changed = false;
    results = rewrite(results, [&](const Tensor& first, const Tensors& inputs) -> Tensors {
      const Node& node = first.node();
      if (isNamedLater(node) || translationOf(node) != nullptr) return {};
      if (node.op->definition == nullptr)
        throw InputError("[{}] uses the op {}, which has no definition that ONNX could take",
                         node.site->layer, node.op->name);
      changed = true;
      return node.op->definition(inputs, node.attrs);
    });
    if (!changed) return results;
  }
  throw Error("op definitions nest more than {} deep", deepest);
}

}  // namespace

const ElementType& writtenType(DType dtype) {
  if (isEncoded(dtype) && dtype != DType::boolean) throw InputError("{} cannot be exported", toString(dtype));
  return elementType(isFloat(dtype) ? computeType(dtype) : dtype);
}

Names Writer::write(const Tensors& results) {
  const Tensors roots = expanded(results);
  for (const Tensor& first : sortedNodes(roots)) {
    const Node& node = first.node();
    if (isNamedLater(node)) continue;
    layer_ = node.site->layer;
    for (int i = 0; const std::string& name : translationOf(node)(*this, node))
      bind(first.sibling(i++), name);
  }
  Names names;
  for (const Tensor& root : roots) names.push_back(nameOf(root));
  return names;
}

Graph Writer::writeBody(const Subgraph& body, const Names& outer) {
  Graph inner;
  const size_t own = body.inputs.size() - outer.size();
  for (size_t i = 0; i < body.inputs.size(); ++i) {
    const Tensor& x = body.inputs[i];
    bind(x, i < own ? inner.inputs.emplace_back(fresh(layer_ + "/step"), writtenType(x.dtype()).code).name
                    : outer[i - own]);
  }
  // Constants stay in the outermost graph, where a body sees them.
  std::swap(graph.operations, inner.operations);
  for (size_t i = 0; const std::string& name : write(body.outputs))
    inner.outputs.push_back({add("Identity", {name}), writtenType(body.outputs[i++].dtype()).code});
  std::swap(graph.operations, inner.operations);
  prune(inner);
  return inner;
}

std::string Writer::nameOf(const Tensor& x, const Dims& shape) {
  const Tensor source = beforeReshapes(x);
  std::string name;
  Dims own = source.shape();
  if (const std::shared_ptr<Variable>& variable = source.node().variable) {
    std::string& known = variables_[variable];
    if (known.empty()) {
      known = fresh(variable->name);
      (graph.constants[known] = read_(variable)).type.shape = shape;
    }
    name = known;
    own = graph.constants.at(known).type.shape;
  } else if (names_.contains(source.id())) {
    name = names_.at(source.id());
  } else {
    throw InputError("[{}] reads a value that has no counterpart in ONNX", layer_);
  }
  return own == shape
             ? name
             : add("Reshape", {name, list(shape)}, {{"allowzero", int64_t{shape.contains(0) ? 1 : 0}}});
}

std::string Writer::fresh(const std::string& stem) {
  std::string name = stem;
  while (!taken_.insert(name).second) name = fmt::format("{}_{}", name, taken_.size());
  return name;
}

Names Writer::add(const std::string& type, Names inputs, Attributes attributes, size_t outputs) {
  Names names(outputs);
  for (std::string& name : names) name = fresh(layer_ + "/" + type);
  graph.operations.push_back({type, std::move(inputs), names, std::move(attributes)});
  return names;
}

std::string Writer::cast(const std::string& x, DType from, DType to) {
  return &writtenType(from) == &writtenType(to) ? x : add("Cast", {x}, {{"to", writtenType(to).code}});
}

std::string Writer::constant(Constant values) {
  std::string name = fresh(layer_ + "/constant");
  graph.constants[name] = std::move(values);
  return name;
}

std::string Writer::number(double value, DType dtype) {
  return constant(Constant::of(Array({}, std::vector{value}).to(writtenType(dtype).dtype)));
}

}  // namespace trestle::onnx
