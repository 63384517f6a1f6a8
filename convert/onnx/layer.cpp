#include "convert/onnx/layer.h"

#include <cstring>

#include "convert/onnx/ops/ops.h"
#include "convert/onnx/ports.h"
#include "convert/onnx/weights.h"
#include "engine/variable.h"
#include "formats/mapped_safetensors.h"

namespace trestle::onnx {
namespace {

const bool registered = layerTypes().add<GraphLayer>(
    "onnx",
    "The graph of an ONNX file, with its weights. The first axis of its inputs and outputs is the batch.");

/// A model's inputs are f32, which holds whole numbers exactly up to here.
constexpr int64_t exactIntegers = int64_t{1} << 24;

Tensor typed(Importer& importer, const Port& port, const Tensor& x) {
  const ElementType& element = elementType(port.code);
  if (isFloat(element.dtype)) return x;
  if (importer.pass != nullptr) {
    const int bits = element.dtype == DType::boolean ? 1 : element.bits - (element.isSigned ? 1 : 0);
    importer.pass->ids(x, bits < 24 ? int64_t{1} << bits : exactIntegers);
  }
  return importer.as(x, element);
}

void startFrom(const Tensor& weight, const Constant& values, const CodedWeight* codes) {
  if (weight.node().op != nullptr) return;  // It is rounded, which it is not the first time.
  const std::shared_ptr<Variable>& variable = weight.node().variable;
  if (!variable) throw InputError("must be in a model; onnx::run takes a graph on its own");
  if (variable->version > 1 || variable->strides) return;  // It has been traced, written or run.
  if (codes != nullptr) {
    variable->setStored(nullptr,
                        [codes = *codes](std::byte* to) { std::ranges::copy(codes.values().bytes(), to); });
    return;
  }
  variable->setStored(nullptr, [values](std::byte* to) {
    const Constant floats =
        values.type.dtype == DType::f32 ? values : Constant::of(values.array().to(DType::f32));
    std::memcpy(to, floats.data.get(), floats.type.bytes());
  });
}

}  // namespace

Kind<GraphLayer::Names> GraphLayer::namesKind() {
  return kinds::listOf(Kind<std::string>{"a name", [](const Setting& setting) {
                                           return setting.value.empty() ? std::nullopt
                                                                        : std::optional(setting.value);
                                         }});
}

void GraphLayer::set(const Setting& setting) {
  Layer::set(setting);
  if (setting.key == path_.key || setting.key == outputs_.key || setting.key == storedAs_.key)
    contents_.reset();
}

GraphLayer::Contents GraphLayer::readStored() const {
  const std::map<std::string, StoredTensor> tensors = mapSafetensors(*path_);
  const auto find = [&](const std::string& name) -> const StoredTensor& {
    if (!tensors.contains(name)) throw InputError("it has no tensor {}", name);
    return tensors.at(name);
  };
  std::map<const std::byte*, std::string> names;
  const std::map<std::string, CodedWeight> all =
      namingFile(*path_, [&] { return findCodedWeights(tensors); });
  std::map<std::string, CodedWeight> codes;
  const auto readWeight = [&](const std::string& name, int64_t offset, int64_t bytes) {
    if (const auto own = all.find(*storedAs_ + ":" + name); own != all.end()) {
      if (bytes != byteSize(DType::f32, own->second.shape.count()))
        throw InputError("its weight has another size");
      codes.emplace(name, own->second);
      // Pages that are never touched take no memory.
      const std::shared_ptr<const std::byte> zeros(static_cast<std::byte*>(std::calloc(bytes, 1)), std::free);
      if (!zeros) throw std::bad_alloc();
      names[zeros.get()] = name;
      return zeros;
    }
    const StoredTensor& weight = find(*storedAs_ + ":" + name);
    if (offset != 0 || std::ssize(weight.bytes) != bytes) throw InputError("its weight has another size");
    names[weight.bytes.data()] = name;
    return std::shared_ptr<const std::byte>(weight.file, weight.bytes.data());
  };
  Contents stored{namingFile(*path_, [&] {
    const StoredTensor& structure = find(structureName(*storedAs_));
    return parse(structure.bytes, structure.file, readWeight);
  })};
  stored.codes = std::move(codes);
  for (const auto& [name, constant] : stored.document.graph.constants) {
    if (names.contains(constant.data.get())) stored.weights[name] = names[constant.data.get()];
  }
  return stored;
}

const GraphLayer::Contents& GraphLayer::contents() const {
  if (contents_) return *contents_;
  Contents read = storedAs_.has() ? readStored() : Contents{readDocument(*path_)};
  Graph& graph = read.document.graph;
  namingFile(*path_, [&] {
    prune(graph, outputs_.valueOr({}));
    checkSupported(read.document);
    if (graph.inputs.empty() || graph.outputs.empty())
      throw InputError("the graph needs an input and an output");
  });
  if (!storedAs_.has()) read.weights = findWeights(graph);
  std::erase_if(read.weights, [&](const auto& entry) { return !graph.constants.contains(entry.first); });
  read.statistics = findStatistics(graph);
  std::erase_if(read.statistics, [&](const std::string& name) { return !read.weights.contains(name); });
  return contents_.emplace(std::move(read));
}

std::string GraphLayer::structure() const {
  Document document = contents().document;
  for (const auto& [name, weight] : contents().weights) {
    Constant& constant = document.graph.constants.at(name);
    constant = {{DType::f32, constant.type.shape}, &elementType(DType::f32), nullptr, true, weight};
  }
  return serialize(document);
}

Layer::Arity GraphLayer::inputCount() const {
  return path_.has() ? Arity{graph().inputs.size(), graph().inputs.size()} : Arity{};
}

GraphLayer::Weights GraphLayer::weightsFor(Pass& pass) const {
  Weights weights;
  Names unmatched = frozen_.valueOr({});
  const Names prefixes = unmatched;
  for (const auto& [name, plain] : contents().weights) {
    const Constant& values = graph().constants.at(name);
    const Dims& shape = values.type.shape;
    const auto matches = [&own = plain](const std::string& prefix) {
      return own.starts_with(toLower(prefix));
    };
    std::erase_if(unmatched, matches);
    const Tensor weight = pass.weight({
        .name = plain,
        .shape = shape.size() < 4 ? Dims{1} + asSample(shape)
                                  : Dims{shape[0]} + asSample(shape.slice(1, shape.size())),
        .hasGradient = !contents().statistics.contains(name),
        .frozen = std::ranges::any_of(prefixes, matches),
    });
    startFrom(weight, values, contents().codes.contains(plain) ? &contents().codes.at(plain) : nullptr);
    weights[name] = reshape(weight, shape);
  }
  if (!unmatched.empty()) {
    constexpr size_t shown = 8;
    Names some;
    for (const auto& entry : contents().weights) {
      if (some.size() < shown) some.push_back(entry.second);
    }
    throw frozen_.error(
        fmt::format("no weight's name starts with '{}'; some are {}", unmatched[0], join(some)));
  }
  return weights;
}

Importer GraphLayer::importer(const Weights& weights, Pass* pass) const {
  Importer importer(contents().document.opset);
  importer.weights = weights;
  importer.pass = pass;
  if (*trainable && !*freezes_) importer.statistics = contents().statistics;
  return importer;
}

Tensors GraphLayer::trace(Importer& importer, const Tensors& inputs) const {
  Tensors arguments;
  for (const Port& port : graph().inputs)
    arguments.push_back(typed(importer, port, toPort(graph(), port, inputs[arguments.size()])));
  Tensors outputs = importer.run(graph(), arguments);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor y = fromPort(graph(), graph().outputs[i], outputs[i], inputs[0].size(0));
    outputs[i] =
        isFloat(y.dtype()) && !isEncoded(y.dtype()) && y.dtype() != DType::f64 ? y : cast(y, DType::f32);
  }
  return outputs;
}

/// Whether a graph that was made for one batch size keeps the samples apart on its first axis throughout, so
/// that it can take all of these at once.
bool GraphLayer::stretches(const Weights& weights, const Tensors& inputs, int64_t stated) const {
  bool scatters = false;  // At places that were written down for the stated batch.
  forEachOperation(graph(), [&](const Operation& operation) {
    scatters = scatters || operation.type.starts_with("Scatter");
  });
  Importer original = importer(weights, nullptr);
  Importer stretched = importer(weights, nullptr);
  stretched.statedBatch = stated;
  stretched.actualBatch = inputs[0].size(0);
  Tensors small;
  for (const Tensor& x : inputs) small.push_back(placeholder({x.dtype(), x.shape().with(0, stated)}));
  try {
    trace(original, small);
    trace(stretched, inputs);
  } catch (const InputError&) {
    return false;
  }
  return !scatters &&
         std::ranges::equal(original.shapes, stretched.shapes, [&](const Dims& a, const Dims& b) {
           return !a.empty() && a[0] == stated && b == a.with(0, stretched.actualBatch);
         });
}

/// `step` samples at a time, filled up with zeros to the stated number.
Tensors GraphLayer::inParts(Pass& pass, const Weights& weights, const Tensors& inputs, int64_t stated,
                            int64_t step) const {
  Importer each = importer(weights, &pass);
  each.statistics.clear();
  const int64_t batch = inputs[0].size(0);
  std::vector<Tensors> parts(graph().outputs.size());
  for (int64_t first = 0; first < batch; first += step) {
    const int64_t count = std::min(step, batch - first);
    Tensors some;
    for (const Tensor& x : inputs)
      some.push_back(padded(slice(x, 0, first, first + count), 0, 0, stated - count));
    for (size_t i = 0; const Tensor& y : trace(each, some)) parts[i++].push_back(slice(y, 0, 0, count));
  }
  Tensors outputs;
  for (const Tensors& part : parts) outputs.push_back(concat(part, 0));
  return outputs;
}

Tensors GraphLayer::forward(Pass& pass, const Tensors& inputs) const {
  const Weights weights = weightsFor(pass);
  Importer whole = importer(weights, &pass);
  const Port& first = graph().inputs[0];
  const int64_t stated = first.shape && !first.shape->empty() ? first.shape->front().size : -1;
  const auto isWhole = [&](const Port& port) { return lacksBatch(graph(), port); };
  if (std::ranges::any_of(graph().inputs, isWhole))
    return inParts(pass, weights, inputs, std::max<int64_t>(stated, 1), 1);
  if (stated > 0 && stated != inputs[0].size(0)) {
    if (!stretches(weights, inputs, stated)) return inParts(pass, weights, inputs, stated, stated);
    whole.statedBatch = stated;
    whole.actualBatch = inputs[0].size(0);
  }
  return trace(whole, inputs);
}

}  // namespace trestle::onnx
