// From the bytes of a file to plain structs.
#include <charconv>
#include <cstring>
#include <protozero/pbf_reader.hpp>

#include "convert/onnx/document.h"
#include "convert/onnx/schema.h"
#include "graph/error.h"

namespace trestle::onnx {
namespace {

using protozero::pbf_reader;
using Wire = protozero::pbf_wire_type;

constexpr int deepestNesting = 64;
constexpr size_t mostInlined = size_t{256} << 20;

/// A protobuf message, read as it is asked. Of a field that is there several times, the last counts.
class Message {
 public:
  explicit Message(std::string_view bytes = "") : bytes(bytes) {}

  bool has(uint32_t field) const { return reader().next(field); }
  void forEach(uint32_t field, const std::function<void(const Message&)>& visit) const {
    for (pbf_reader fields = reader(); fields.next(field, Wire::length_delimited);) {
      const protozero::data_view view = fields.get_view();
      visit(Message({view.data(), view.size()}));
    }
  }
  Message operator[](uint32_t field) const {
    Message last;
    forEach(field, [&](const Message& message) { last = message; });
    return last;
  }
  std::string text(uint32_t field) const { return std::string((*this)[field].bytes); }
  std::vector<std::string> texts(uint32_t field) const {
    std::vector<std::string> all;
    forEach(field, [&](const Message& message) { all.emplace_back(message.bytes); });
    return all;
  }

  /// Packed or not.
  std::vector<int64_t> integers(uint32_t field) const {
    std::vector<int64_t> all;
    for (pbf_reader fields = reader(); fields.next(field);) {
      if (fields.wire_type() == Wire::length_delimited) {
        for (const int64_t value : fields.get_packed_int64()) all.push_back(value);
      } else {
        expect(fields, Wire::varint);
        all.push_back(fields.get_int64());
      }
    }
    return all;
  }
  template <class Real>
  std::vector<Real> reals(uint32_t field) const {
    std::vector<Real> all;
    for (pbf_reader fields = reader(); fields.next(field);) {
      if (fields.wire_type() == Wire::length_delimited) {
        const protozero::data_view view = fields.get_view();
        for (size_t at = 0; at + sizeof(Real) <= view.size(); at += sizeof(Real))
          std::memcpy(&all.emplace_back(), view.data() + at, sizeof(Real));
      } else {
        constexpr bool isFloat = std::is_same_v<Real, float>;
        expect(fields, isFloat ? Wire::fixed32 : Wire::fixed64);
        all.push_back(static_cast<Real>(isFloat ? fields.get_float() : fields.get_double()));
      }
    }
    return all;
  }
  int64_t integer(uint32_t field, int64_t fallback = 0) const {
    const std::vector<int64_t> all = integers(field);
    return all.empty() ? fallback : all.back();
  }

  std::string_view bytes;

 private:
  pbf_reader reader() const { return {bytes.data(), bytes.size()}; }
  static void expect(const pbf_reader& fields, Wire wire) {
    if (fields.wire_type() != wire) throw protozero::unknown_pbf_wire_type_exception();
  }
};

/// Integers of 2, 4 or 16 bits in the type that holds them.
std::shared_ptr<const std::byte> widen(const Constant& stored) {
  const int bits = stored.element->bits;
  std::vector<int32_t> values(stored.type.shape.count());
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t field = 0;
    std::memcpy(&field, stored.data.get() + (i * bits / 8), (bits + 7) / 8);
    const uint32_t top = field >> (i * bits % 8) << (32 - bits);
    values[i] = stored.element->isSigned ? static_cast<int32_t>(top) >> (32 - bits)
                                         : static_cast<int32_t>(top >> (32 - bits));
  }
  return Constant::of(Array(stored.type.shape, values).to(stored.type.dtype)).data;
}

/// What raw data would hold. A number in a list stands for one element, or for a byte of packed ones.
Constant listedBytes(const Message& tensor, const ElementType& element) {
  std::vector<uint8_t> bytes;
  const auto append = [&](const auto& list) {
    for (const auto value : list) {
      const auto* first = reinterpret_cast<const uint8_t*>(&value);
      bytes.insert(bytes.end(), first, first + std::min<size_t>(sizeof value, (element.bits + 7) / 8));
    }
  };
  if (element.dtype == DType::f32) {
    append(tensor.reals<float>(TensorField::floats));
  } else if (element.dtype == DType::f64) {
    append(tensor.reals<double>(TensorField::doubles));
  } else if (element.bits >= 32 && !element.isSigned) {
    append(tensor.integers(TensorField::uint64s));
  } else {
    append(tensor.integers(element.bits == 64 ? TensorField::int64s : TensorField::int32s));
  }
  return Constant::of(Array({std::ssize(bytes)}, bytes));
}

int64_t wholeNumber(const Message& entry) {
  const std::string text = entry.text(EntryField::value);
  int64_t value = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ptr != text.data() + text.size() ||
      value < 0)
    throw InputError("its {} is '{}'; expected a whole number", entry.text(EntryField::key), text);
  return value;
}

std::string typeOf(const std::string& domain, const std::string& name) {
  return domain.empty() || domain == "ai.onnx" ? name : domain + "." + name;
}

/// A call of one of the file's functions, while its body is copied into a graph.
struct Inlining {
  std::string rename(const std::string& name) const {
    const auto found = arguments.find(name);
    if (found != arguments.end()) return found->second;
    return name.empty() ? name : prefix + name;
  }

  std::string prefix;
  std::map<std::string, std::string> arguments;
  std::map<std::string, Attribute, std::less<>> attributes;
};

class Reader {
 public:
  Reader(const Message& model, std::shared_ptr<const void> owner, const DataReader& readData)
      : owner_(std::move(owner)), readData_(readData) {
    model.forEach(ModelField::function, [&](const Message& function) {
      const std::string type =
          typeOf(function.text(FunctionField::domain), function.text(FunctionField::name));
      functions_[{type, function.text(FunctionField::overload)}] = function;
    });
  }

  Graph graph(const Message& source, const Inlining& scope, int depth) {
    if (source.has(GraphField::sparseInitializer)) throw InputError("sparse initializers are not supported");
    Graph graph;
    source.forEach(GraphField::initializer, [&](const Message& tensor) {
      define(graph, scope.rename(tensor.text(TensorField::name)), constant(tensor));
    });
    source.forEach(GraphField::input, [&](const Message& value) {
      Port input = port(value, scope);
      if (!graph.constants.contains(input.name)) graph.inputs.push_back(std::move(input));
    });
    source.forEach(GraphField::output,
                   [&](const Message& value) { graph.outputs.push_back(port(value, scope)); });
    source.forEach(GraphField::node, [&](const Message& node) { add(graph, node, scope, depth); });
    return graph;
  }

 private:
  static void define(Graph& graph, const std::string& name, Constant value) {
    if (!graph.constants.emplace(name, std::move(value)).second)
      throw InputError("the tensor '{}' is given a value twice", name);
  }

  static Port port(const Message& value, const Inlining& scope) {
    const Message type = value[PortField::type][PortField::tensor];
    Port port{scope.rename(value.text(PortField::name)), type.integer(PortField::element)};
    if (type.has(PortField::shape)) port.shape.emplace();
    type[PortField::shape].forEach(PortField::axis, [&](const Message& axis) {
      port.shape->push_back({axis.integer(PortField::size, -1), axis.text(PortField::sizeName)});
    });
    return port;
  }

  static void checkSize(const Constant& constant, int64_t bytes) {
    if (bytes == constant.storedBytes()) return;
    throw InputError("{}{} needs {} bytes, but the file has {}", constant.element->name,
                     toString(constant.type.shape), constant.storedBytes(), bytes);
  }

  std::shared_ptr<const std::byte> dataOf(const Message& tensor, const Constant& constant) const {
    if (tensor.integer(TensorField::isExternal) != 0) {
      std::string location;
      int64_t offset = 0;
      tensor.forEach(TensorField::external, [&](const Message& entry) {
        const std::string key = entry.text(EntryField::key);
        if (key == "location") location = entry.text(EntryField::value);
        if (key == "offset") offset = wholeNumber(entry);
        if (key == "length") checkSize(constant, wholeNumber(entry));
      });
      return readData_(location, offset, constant.storedBytes());
    }
    if (tensor.has(TensorField::raw)) {
      const std::string_view raw = tensor[TensorField::raw].bytes;
      checkSize(constant, std::ssize(raw));
      return {owner_, reinterpret_cast<const std::byte*>(raw.data())};
    }
    const Constant listed = listedBytes(tensor, *constant.element);
    checkSize(constant, listed.type.bytes());
    return listed.data;
  }

  Constant constant(const Message& tensor) const try {
    const ElementType& element = elementType(tensor.integer(TensorField::type));
    Constant constant{{element.dtype, {}}, &element};
    for (const int64_t size : tensor.integers(TensorField::sizes)) {
      if (size < 0) throw InputError("it has an axis of size {}", size);
      constant.type.shape.push_back(size);
    }
    constant.data = dataOf(tensor, constant);
    if (element.isWidened()) constant.data = widen(constant);
    return constant;
  } catch (const InputError& problem) {
    throw InputError("the tensor '{}': {}", tensor.text(TensorField::name), problem.what());
  }

  Attribute attribute(const Message& value, const Inlining& scope, int depth) {
    const auto reals = [&](uint32_t field) {
      const std::vector<float> all = value.reals<float>(field);
      return std::vector<double>(all.begin(), all.end());
    };
    switch (value.integer(AttributeField::kind)) {
      case AttributeKind::integer: return value.integer(AttributeField::integer);
      case AttributeKind::real: {
        const std::vector<double> all = reals(AttributeField::real);
        return all.empty() ? 0.0 : all.back();
      }
      case AttributeKind::text: return value.text(AttributeField::text);
      case AttributeKind::integers: return value.integers(AttributeField::integers);
      case AttributeKind::reals: return reals(AttributeField::reals);
      case AttributeKind::texts: return value.texts(AttributeField::texts);
      case AttributeKind::tensor: return constant(value[AttributeField::tensor]);
      // Only ops that are not supported have kinds besides these. They get an empty graph, to be listed
      // later.
      default: {
        Graph inner = graph(value[AttributeField::graph], scope, depth + 1);
        prune(inner);
        return std::make_shared<const Graph>(std::move(inner));
      }
    }
  }

  static Constant valueOf(const Operation& operation) {
    for (const auto& [name, value] : operation.attributes) {
      if (const auto* tensor = std::get_if<Constant>(&value)) return *tensor;
      if (const auto* list = std::get_if<std::vector<int64_t>>(&value)) return Constant::of(*list);
      if (const auto* number = std::get_if<int64_t>(&value))
        return Constant::of(Array({}, std::vector{*number}));
      if (const auto* number = std::get_if<double>(&value))
        return Constant::of(Array({}, std::vector{*number}).to(DType::f32));
      if (const auto* list = std::get_if<std::vector<double>>(&value))
        return Constant::of(Array({std::ssize(*list)}, *list).to(DType::f32));
    }
    throw InputError("the constant '{}' is not a dense tensor of numbers", operation.outputs[0]);
  }

  void add(Graph& graph, const Message& node, const Inlining& scope, int depth) {
    if (depth > deepestNesting)
      throw InputError("graphs and functions nest more than {} deep", deepestNesting);
    if (++operations_ > mostOperations) throw InputError("it has more than {} operations", mostOperations);
    Operation operation{typeOf(node.text(NodeField::domain), node.text(NodeField::type))};
    for (const std::string& name : node.texts(NodeField::input))
      operation.inputs.push_back(scope.rename(name));
    for (const std::string& name : node.texts(NodeField::output))
      operation.outputs.push_back(scope.rename(name));
    node.forEach(NodeField::attribute, [&](const Message& value) {
      const std::string name = value.text(AttributeField::name);
      const std::string reference = value.text(AttributeField::reference);
      if (reference.empty()) {
        operation.attributes[name] = attribute(value, scope, depth);
      } else if (scope.attributes.contains(reference)) {
        operation.attributes[name] = scope.attributes.at(reference);
      }
    });
    const auto function = functions_.find({operation.type, node.text(NodeField::overload)});
    if (function != functions_.end()) {
      call(graph, function->second, operation, depth);
    } else if (operation.type == "Constant" && operation.outputs.size() == 1) {
      Constant value = valueOf(operation);
      value.isInitializer = false;
      define(graph, operation.outputs[0], std::move(value));
    } else {
      graph.operations.push_back(std::move(operation));
    }
  }

  void call(Graph& graph, const Message& function, const Operation& operation, int depth) {
    inlinedBytes_ += function.bytes.size();
    if (inlinedBytes_ > mostInlined)
      throw InputError("the calls of its functions come to more than {} MiB", mostInlined >> 20U);
    Inlining scope{
        fmt::format("{}#{}/", function.text(FunctionField::name), operations_), {}, operation.attributes};
    function.forEach(FunctionField::attribute, [&](const Message& value) {
      scope.attributes.emplace(value.text(AttributeField::name), attribute(value, scope, depth));
    });
    for (size_t i = 0; const std::string& name : function.texts(FunctionField::input))
      scope.arguments[name] = i < operation.inputs.size() ? operation.inputs[i++] : "";
    function.forEach(FunctionField::node, [&](const Message& node) { add(graph, node, scope, depth + 1); });
    const std::vector<std::string> outputs = function.texts(FunctionField::output);
    for (size_t i = 0; i < std::min(outputs.size(), operation.outputs.size()); ++i)
      graph.operations.push_back({"Identity", {scope.rename(outputs[i])}, {operation.outputs[i]}});
  }

  std::shared_ptr<const void> owner_;
  const DataReader& readData_;
  std::map<std::pair<std::string, std::string>, Message> functions_;
  int64_t operations_ = 0;
  size_t inlinedBytes_ = 0;
};

}  // namespace

Document parse(std::span<const std::byte> bytes, std::shared_ptr<const void> owner,
               const DataReader& readData) {
  if (bytes.size() > mostBytes)
    throw InputError("an ONNX file holds at most 2 GiB; save a larger model with external data");
  const Message model({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  if (model.bytes.starts_with("version https://git-lfs"))
    throw InputError("this is a Git LFS pointer and not the model; fetch that with 'git lfs pull'");
  const auto damaged = [] { return InputError("not an ONNX model, or one that is cut short or damaged"); };
  try {
    Document document;
    model.forEach(ModelField::opset, [&](const Message& opset) {
      if (typeOf(opset.text(OpsetField::domain), "").empty())
        document.opset = opset.integer(OpsetField::version);
    });
    if (!model.has(ModelField::graph)) throw damaged();
    document.graph = Reader(model, std::move(owner), readData).graph(model[ModelField::graph], {}, 0);
    return document;
  } catch (const protozero::exception&) {
    throw damaged();
  }
}

}  // namespace trestle::onnx
