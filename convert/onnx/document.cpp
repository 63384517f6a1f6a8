#include "convert/onnx/document.h"

#include <array>
#include <set>

#include "formats/file.h"

namespace trestle::onnx {
namespace {

namespace fs = std::filesystem;

/// The first with a given dtype is the one that stores it unchanged.
constexpr auto elementTypes = std::to_array<ElementType>({
    {1, "float", DType::f32, 32},
    {2, "uint8", DType::u8, 8, false},
    {3, "int8", DType::i8, 8},
    {6, "int32", DType::i32, 32},
    {7, "int64", DType::i64, 64},
    {9, "bool", DType::boolean, 8, false},
    {10, "float16", DType::f16, 16},
    {11, "double", DType::f64, 64},
    {12, "uint32", DType::u32, 32, false},
    {16, "bfloat16", DType::bf16, 16},
    {17, "float8e4m3fn", DType::f8e4m3, 8},
    {19, "float8e5m2", DType::f8e5m2, 8},
    {23, "float4e2m1", DType::f4e2m1, 4},
    {4, "uint16", DType::i32, 16, false},
    {5, "int16", DType::i32, 16},
    {13, "uint64", DType::i64, 64, false},
    {21, "uint4", DType::u8, 4, false},
    {22, "int4", DType::i8, 4},
    {25, "uint2", DType::u8, 2, false},
    {26, "int2", DType::i8, 2},
});

bool isInside(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

fs::path findData(const fs::path& model, const std::string& location) {
  const fs::path name = location;
  const auto leaves = [&] {
    return InputError("its data is at '{}', which is not in the model's folder", location);
  };
  if (name.empty() || name.is_absolute() || std::ranges::count(name, "..") > 0) throw leaves();
  const fs::path folder = fs::canonical(fs::absolute(model).parent_path());
  std::error_code missing;
  fs::path file = fs::canonical(folder / name, missing);
  if (missing) throw InputError("its data is in '{}', which is missing; put it beside the model", location);
  // In Hugging Face's cache, the model and its data are both links into one other folder.
  if (!isInside(file, folder) && file.parent_path() != fs::canonical(model).parent_path()) throw leaves();
  return file;
}

std::vector<const Graph*> graphsIn(const Operation& operation) {
  std::vector<const Graph*> graphs;
  for (const auto& [name, value] : operation.attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&value)) graphs.push_back(graph->get());
  }
  return graphs;
}

using Producers = std::map<std::string, size_t>;

Producers producersOf(const Graph& graph) {
  Producers producers;
  for (size_t i = 0; i < graph.operations.size(); ++i) {
    for (const std::string& name : graph.operations[i].outputs) {
      if (name.empty()) continue;
      if (!producers.emplace(name, i).second || graph.constants.contains(name))
        throw InputError("the tensor '{}' is given a value twice", name);
    }
  }
  return producers;
}

Port portAt(const Graph& graph, const Producers& producers, const std::string& name) {
  if (const auto port = std::ranges::find(graph.outputs, name, &Port::name); port != graph.outputs.end())
    return *port;
  if (producers.contains(name)) return {name};
  std::vector<std::string> names;
  for (const auto& entry : producers) names.push_back(entry.first);
  std::string hint = suggest(name, names);
  if (!hint.starts_with("did you mean")) {
    constexpr size_t shown = 12;
    names.clear();
    for (size_t i = graph.operations.size(); i-- > 0 && names.size() < shown;) {
      const Operation& operation = graph.operations[i];
      if (!operation.outputs.empty())
        names.insert(names.begin(), fmt::format("{} ({})", operation.outputs[0], operation.type));
    }
    hint = "the last ones are " + join(names);
  }
  throw InputError("there is no tensor '{}'; {}", name, hint);
}

}  // namespace

const ElementType& elementType(int64_t code) {
  const auto* found = std::ranges::find(elementTypes, code, &ElementType::code);
  if (found != elementTypes.end()) return *found;
  static const std::map<int64_t, std::string_view> others{
      {0, "a sequence, a map or an optional"},
      {8, "string"},
      {14, "complex64"},
      {15, "complex128"},
      {18, "float8e4m3fnuz"},
      {20, "float8e5m2fnuz"},
      {24, "float8e8m0"},
  };
  throw InputError("the element type {} ({}) is not supported", code,
                   others.contains(code) ? others.at(code) : "unknown");
}

const ElementType& elementType(DType dtype) {
  const auto* found = std::ranges::find(elementTypes, dtype, &ElementType::dtype);
  if (found == elementTypes.end()) throw InputError("{} cannot be written to ONNX", toString(dtype));
  return *found;
}

Constant Constant::of(Array values) {
  const auto held = std::make_shared<const Array>(std::move(values));
  return {held->type(), &elementType(held->dtype()), {held, held->bytes().data()}};
}

Constant Constant::of(const std::vector<int64_t>& list) { return of(Array({std::ssize(list)}, list)); }

Array Constant::array() const { return Array(type, {bytes().begin(), bytes().end()}); }

std::string toString(const Port& port) {
  const auto* type = std::ranges::find(elementTypes, port.code, &ElementType::code);
  std::vector<std::string> sizes;
  for (const auto& [size, name] : port.shape.value_or(std::vector<Port::Axis>{})) {
    const std::string open = name.empty() ? "?" : name;
    sizes.push_back(size < 0 ? open : std::to_string(size));
  }
  return fmt::format("{}: {}[{}]", port.name, type != elementTypes.end() ? type->name : "",
                     port.shape ? join(sizes) : "...");
}

Document readDocument(const fs::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::map<std::string, std::shared_ptr<const MappedFile>> opened;
  const auto readData = [&](const std::string& location, int64_t offset, int64_t bytes) {
    std::shared_ptr<const MappedFile>& data = opened[location];
    if (!data) data = std::make_shared<const MappedFile>(findData(path, location));
    if (offset > std::ssize(data->bytes()) - bytes)
      throw InputError("it needs {} bytes from {} on, but '{}' has {}; that file is cut short", bytes, offset,
                       location, data->bytes().size());
    return std::shared_ptr<const std::byte>(data, data->bytes().data() + offset);
  };
  return namingFile(path, [&] { return parse(file->bytes(), file, readData); });
}

void writeDocument(const fs::path& path, Document document, int64_t mostInside) {
  int64_t total = 0;
  for (const auto& entry : document.graph.constants) total += entry.second.type.bytes();
  if (total > mostInside) {
    constexpr int64_t page = 4096;
    const fs::path data = path.string() + ".data";
    writeAtomically(data, [&](std::ostream& out) {
      const std::vector<std::byte> zeros(page);
      int64_t offset = 0;
      for (auto& [name, constant] : document.graph.constants) {
        const int64_t size = constant.type.bytes();
        if (size < page) continue;
        const int64_t padding = (page - size % page) % page;
        writeBytes(out, constant.bytes());
        writeBytes(out, std::span(zeros).first(padding));
        constant.location = data.filename().string();
        constant.offset = std::exchange(offset, offset + size + padding);
      }
    });
  }
  const std::string text = serialize(document);
  writeAtomically(path, [&](std::ostream& out) { writeBytes(out, std::as_bytes(std::span(text))); });
}

void forEachOperation(const Graph& graph, const std::function<void(const Operation&)>& visit) {
  for (const Operation& operation : graph.operations) {
    visit(operation);
    for (const Graph* inner : graphsIn(operation)) forEachOperation(*inner, visit);
  }
}

std::vector<std::string> namesRead(const Operation& operation) {
  std::vector<std::string> names = operation.inputs;
  for (const Graph* graph : graphsIn(operation)) {
    for (const Port& port : graph->outputs) names.push_back(port.name);
    for (const Operation& inner : graph->operations)
      std::ranges::move(namesRead(inner), std::back_inserter(names));
  }
  return names;
}

void prune(Graph& graph, const std::vector<std::string>& cuts) {
  const Producers producers = producersOf(graph);
  if (!cuts.empty()) {
    std::vector<Port> outputs;
    for (const std::string& name : cuts) outputs.push_back(portAt(graph, producers, name));
    graph.outputs = std::move(outputs);
  }

  enum class State : uint8_t { unseen, open, done };
  std::vector<State> states(graph.operations.size());
  std::vector<std::pair<size_t, std::vector<std::string>>> path;  // Each operation, and what it still awaits.
  std::set<std::string> read;
  const auto enter = [&](const std::string& name) {
    read.insert(name);
    const auto producer = producers.find(name);
    if (producer == producers.end() || states[producer->second] == State::done) return;
    if (std::exchange(states[producer->second], State::open) == State::open)
      throw InputError("the tensor '{}' depends on itself", name);
    std::vector<std::string> names = namesRead(graph.operations[producer->second]);
    path.emplace_back(producer->second, std::vector(names.rbegin(), names.rend()));
  };
  std::vector<Operation> sorted;
  for (const Port& port : graph.outputs) {
    for (enter(port.name); !path.empty();) {
      auto& [number, awaited] = path.back();
      if (awaited.empty()) {
        states[number] = State::done;
        sorted.push_back(std::move(graph.operations[number]));
        path.pop_back();
      } else {
        const std::string name = std::move(awaited.back());
        awaited.pop_back();
        enter(name);
      }
    }
  }
  graph.operations = std::move(sorted);
  std::erase_if(graph.constants, [&](const auto& entry) { return !read.contains(entry.first); });
  if (!cuts.empty()) std::erase_if(graph.inputs, [&](const Port& port) { return !read.contains(port.name); });
}

}  // namespace trestle::onnx
