// A model's ops have fixed shapes. For an open batch size it is traced with three, and the numbers that
// differ are written as what they are: a multiple of the batch size, plus a constant.
#include "convert/onnx/onnx.h"
#include "convert/onnx/writer.h"
#include "convert/onnx/writer_codes.h"
#include "engine/variable.h"
#include "formats/elements.h"
#include "graph/ops/shape.h"
#include "model/datasets.h"
#include "model/runner.h"

namespace trestle {
namespace {

using namespace onnx;

/// Unlikely to be any other size, which would let the trace skip a step.
constexpr std::array<int64_t, 3> probes{37, 41, 47};

/// Samples of 1:1:W are vectors; any other keeps its three axes.
Dims writtenShape(const Dims& shape) { return shape[1] * shape[2] == 1 ? Dims{shape[0], shape[3]} : shape; }

Port portOf(const std::string& name, DType dtype, const Dims& shape) {
  Port port{name, writtenType(dtype).code, std::vector<Port::Axis>{}};
  for (const int64_t size : writtenShape(shape)) port.shape->push_back({size});
  return port;
}

Graph traced(Model& model, const BatchType& batch, const Writer::VariableReader& read) {
  Network& network = model.runner().network;
  Program program = inferenceStep(network, batch);
  program.updates.clear();
  program = withConstantCodes(program);

  Writer out(read);
  for (size_t i = 0; const Field& field : network.inputFields()) {
    const Tensor& x = program.inputs[i++];
    const DType dtype = field.idCount > 0 && !field.partlyIds ? DType::i64 : DType::f32;
    std::string name = out.graph.inputs.emplace_back(portOf(out.fresh(field.name), dtype, x.shape())).name;
    if (writtenShape(x.shape()) != x.shape()) name = out.add("Reshape", {name, out.list(x.shape())});
    out.bind(x, out.cast(name, dtype, DType::f32));
  }
  const std::vector<int> layers = network.resultLayers();
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    Tensor& y = program.outputs[i];
    const std::string stem = i < layers.size() && layers[i] >= 0 ? network.layerAt(layers[i]).getName()
                                                                 : fmt::format("output_{}", i);
    out.graph.outputs.push_back(portOf(out.fresh(stem), DType::f32, y.shape()));
    y = reshape(y, writtenShape(y.shape()));
  }
  for (size_t i = 0; const std::string& name : out.write(program.outputs))
    out.graph.operations.push_back({"Identity", {name}, {out.graph.outputs[i++].name}});
  prune(out.graph);
  return std::move(out.graph);
}

bool isSame(const Constant& a, const Constant& b) {
  return a.type == b.type && sameBytes(a.bytes(), b.bytes());
}

/// Whether they differ only in their constants.
bool isAlike(const Graph& a, const Graph& b) {
  const auto sameAttribute = [](const auto& x, const auto& y) {
    const auto same = [&]<class T>(const T& value) {
      if constexpr (std::is_same_v<T, Constant>) {
        return isSame(value, std::get<T>(y.second));
      } else if constexpr (std::is_same_v<T, std::shared_ptr<const Graph>>) {
        return isAlike(*value, *std::get<T>(y.second));
      } else {
        return value == std::get<T>(y.second);
      }
    };
    return x.first == y.first && x.second.index() == y.second.index() && std::visit(same, x.second);
  };
  return std::ranges::equal(a.operations, b.operations, [&](const Operation& x, const Operation& y) {
    return x.type == y.type && x.inputs == y.inputs && x.outputs == y.outputs &&
           std::ranges::equal(x.attributes, y.attributes, sameAttribute);
  });
}

struct Line {
  std::vector<int64_t> base;
  std::vector<int64_t> slope;
};

/// The integers of that constant as base + slope * batch, if they are so in all the graphs.
std::optional<Line> fitLine(const std::vector<Graph>& graphs, const std::string& name) {
  const TensorType& type = graphs[0].constants.at(name).type;
  std::vector<std::vector<int64_t>> values;
  for (const Graph& graph : graphs) {
    if (type.dtype != DType::i64 || graph.constants.at(name).type != type) return std::nullopt;
    values.push_back(graph.constants.at(name).array().toVector<int64_t>());
  }
  Line line;
  for (size_t i = 0; i < values[0].size(); ++i) {
    const int64_t slope = line.slope.emplace_back((values[1][i] - values[0][i]) / (probes[1] - probes[0]));
    const int64_t base = line.base.emplace_back(values[0][i] - (slope * probes[0]));
    for (size_t probe = 0; probe < probes.size(); ++probe) {
      if (values[probe][i] != base + (slope * probes[probe])) return std::nullopt;
    }
  }
  return line;
}

/// Nothing if the graphs depend on the batch size in any other way.
std::optional<Graph> withOpenBatch(const std::vector<Graph>& graphs) {
  if (!std::ranges::all_of(graphs, [&](const Graph& other) { return isAlike(graphs[0], other); }))
    return std::nullopt;
  Graph graph = graphs[0];
  std::set<std::string> shapes;
  forEachOperation(graph, [&](const Operation& operation) {
    if (operation.type == "Reshape") shapes.insert(operation.inputs[1]);
  });
  // No name of a layer has a comma, so these are new.
  graph.operations.push_back({"Shape", {graph.inputs[0].name}, {"batch, listed"}, {{"end", int64_t{1}}}});
  graph.operations.push_back({"Squeeze", {"batch, listed"}, {"batch, alone"}});
  for (const auto& [name, constant] : graphs[0].constants) {
    const auto differs = [&, &name = name, &constant = constant](const Graph& other) {
      return !isSame(constant, other.constants.at(name));
    };
    if (std::ranges::none_of(graphs, differs)) continue;
    std::optional<Line> line = fitLine(graphs, name);
    if (!line) return std::nullopt;
    const auto moves = [](int64_t slope) { return slope != 0; };
    if (shapes.contains(name) && std::ranges::count_if(line->slope, moves) == 1) {
      line->base[std::ranges::find_if(line->slope, moves) - line->slope.begin()] = -1;
      graph.constants[name] = Constant::of(line->base);
      continue;
    }
    graph.constants.erase(name);
    graph.constants[name + ", base"] = Constant::of(Array(constant.type.shape, line->base));
    graph.constants[name + ", slope"] = Constant::of(Array(constant.type.shape, line->slope));
    graph.operations.push_back({"Mul", {name + ", slope", "batch, alone"}, {name + ", scaled"}});
    graph.operations.push_back({"Add", {name + ", scaled", name + ", base"}, {name}});
  }
  for (std::vector<Port>* ports : {&graph.inputs, &graph.outputs}) {
    for (Port& port : *ports) port.shape->front() = {-1, "batch"};
  }
  prune(graph);
  return graph;
}

}  // namespace

void saveOnnx(Model& model, const std::filesystem::path& path) {
  model.exchangeWeights();
  Runner& runner = model.runner();
  runner.checkCalibrated();
  runner.runtime.synchronize();
  std::vector<Column> columns;
  for (const Field& field : runner.network.inputFields())
    columns.push_back(Column::of(field, Column::Encoding::plain));
  columns = normalized(model, std::move(columns));
  std::map<std::shared_ptr<Variable>, Constant> values;
  const auto read = [&](const std::shared_ptr<Variable>& variable) {
    const DType dtype = writtenType(variable->type.dtype).dtype;
    if (variable->borrowed() && dtype == variable->type.dtype)
      return Constant{variable->type, &elementType(dtype), variable->borrowed()};
    if (!values.contains(variable)) {
      Array array = runner.read(*variable);
      values[variable] = Constant::of(dtype == array.dtype() ? std::move(array) : array.to(dtype));
    }
    return values.at(variable);
  };

  std::optional<Graph> graph;
  try {
    std::vector<Graph> graphs;
    for (const int64_t size : probes) graphs.push_back(traced(model, {size, columns}, read));
    graph = withOpenBatch(graphs);
  } catch (const InputError&) {
    graph.reset();  // If the batch size was not the cause, the problem comes again below.
  }
  if (!graph) {
    graph = traced(model, {*model.batchSize, columns}, read);
    warn(
        fmt::format("{} takes batches of {} only, since the model's ops change with the batch size; set "
                    "batch_size for another",
                    path.string(), *model.batchSize));
  }
  writeDocument(path, {writtenOpset, *std::move(graph)});
}

}  // namespace trestle
