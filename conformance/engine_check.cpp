#include "conformance/engine_check.h"

#include "conformance/case.h"
#include "engine/engine.h"
#include "engine/planner/rewrites.h"
#include "graph/ops/shape.h"
#include "model/inspect.h"

namespace trestle::conformance {
namespace {

struct Network {
  std::string name;
  std::string optimizer;
  /// Each is a type, then settings between bars.
  std::vector<std::string> layers;
};

const std::vector<Network> networks{
    {"train_mlp",
     "sgd|learning_rate=0.1|momentum=0.9",
     {"fully_connected|input_shape=27|unit=32|activation=relu", "layer_normalization|axis=3",
      "dropout|dropout_rate=0.2", "fully_connected|unit=16|activation=gelu", "rmsnorm",
      "fully_connected|unit=5", "cross_softmax"}},
    {"train_cnn",
     "adam|learning_rate=0.01|epsilon=0.001",
     {"conv2d|input_shape=1:10:10|filters=8|kernel_size=3,3|padding=same|activation=relu",
      "pooling2d|pooling=max|pool_size=2,2|stride=2,2", "conv2d|filters=6|kernel_size=2,2|activation=sigmoid",
      "pooling2d|pooling=average|pool_size=2,2|stride=2,2|flatten=true", "fully_connected|unit=3",
      "cross_sigmoid"}},
    {"train_residual",
     "adamw|learning_rate=0.01|epsilon=0.001|weight_decay=0.1",
     {"conv2d|name=stem|input_shape=3:8:8|filters=16|kernel_size=3,3|stride=2,2|padding=same|activation=tanh",
      "conv2d|filters=16|kernel_size=3,3|padding=same|disable_bias=true", "batch_normalization|name=bn",
      "addition|name=sum|input_layers=stem,bn|activation=swish", "concat|axis=1|input_layers=sum,stem",
      "pooling2d|pooling=global_average|flatten=true", "fully_connected|unit=4", "mse"}},
    // The table is large enough to be updated without a dense gradient.
    {"train_sequence",
     "adam|learning_rate=0.01|epsilon=0.001",
     {"embedding|input_shape=6|in_dim=33000|out_dim=8",
      "lstm|unit=12|bidirectional=true|return_sequences=true|dropout_rate=0.1", "gru|unit=7",
      "fully_connected|unit=3", "cross_softmax"}},
};

/// Each epoch's training and validation loss.
std::vector<double> train(const Network& network, const std::string& engine, const std::string& precision) {
  const auto model = createModel({"batch_size=8|epochs=3", "engine=" + engine, "precision=" + precision});
  for (const std::string& text : network.layers) {
    std::unique_ptr<Layer> layer = fromText(createLayer, text);
    if (layer->getType() != "embedding") layer->setProperty({"clip_grad_by_norm=2"});
    model->addLayer(std::move(layer));
  }
  model->setOptimizer(fromText(createOptimizer, network.optimizer));
  model->setDataset(DatasetMode::train, createDataset("random", {"samples=21"}));
  model->setDataset(DatasetMode::valid, createDataset("random", {"samples=8"}));
  std::vector<double> losses;
  for (const EpochStats& epoch : model->train())
    losses.insert(losses.end(), {epoch.train.loss, epoch.valid->loss});
  return losses;
}

std::optional<std::string> checkTraining(const Network& network, const std::string& engine,
                                         const std::string& precision) {
  try {
    const std::vector<double> got = train(network, engine, precision);
    const std::vector<double> expected = train(network, "reference", precision);
    for (size_t i = 0; i < got.size(); ++i) {
      if (std::abs(got[i] - expected[i]) <= (precision == "bf16" ? 5e-2 : 1e-4) * expected[i]) continue;
      return fmt::format("the {} loss of epoch {} is {}, not {}", i % 2 == 0 ? "training" : "validation",
                         i / 2 + 1, got[i], expected[i]);
    }
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<DType> lackedBy(const Context& context, const Tensors& outputs) {
  for (const Tensor& first : sortedNodes(outputs)) {
    for (const TensorType& type : first.node().types) {
      if (!context.stores(type.dtype)) return type.dtype;
    }
  }
  return std::nullopt;
}

int64_t bytesMoved(const Node& node) {
  int64_t bytes = node.types[0].bytes();
  for (const Tensor& input : node.inputs) bytes += input.type().bytes();
  return bytes;
}

/// One node alone, on zeros.
double timeOn(const std::string& engine, const Node& node) {
  const SiteScope scope(Site{std::string(node.op->name), engine});
  Program program;
  for (const Tensor& input : node.inputs) program.inputs.push_back(placeholder(input.type()));
  program.outputs = makeNode(*node.op, program.inputs, node.attrs, node.types);
  try {
    Runtime runtime;
    Plan plan(runtime, program);
    for (size_t i = 0; i < node.inputs.size(); ++i)
      plan.feed(i, std::vector<std::byte>(node.inputs[i].type().bytes()));
    return secondsPerRun(plan, runtime, 0.01);
  } catch (const Error&) {
    return 0;  // The op's cases say why.
  }
}

}  // namespace

std::vector<Trial> trials(const std::string& engine) {
  const Context& context = Engine::Global().getRegisteredContext(engine);
  std::vector<Trial> all;
  for (const Case& which : cases()) {
    for (const Variant variant : variants) {
      all.push_back({fmt::format("{}/{}", which.name, toString(variant)),
                     [=, &which, &context] {
                       return lackedBy(context, Instance(which, variant, context.name).program.outputs);
                     },
                     [=, &which, &context] { return check(which, variant, context.name); }});
    }
  }
  for (const Network& network : networks) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      all.push_back({fmt::format("{}/{}", network.name, toString(dtype)),
                     [=, &context] { return context.stores(dtype) ? std::nullopt : std::optional(dtype); },
                     [=, &network, &context] {
                       return checkTraining(network, context.name, dtype == DType::f32 ? "fp32" : "bf16");
                     }});
    }
  }
  return all;
}

std::vector<OpReport> surveyOps(const std::string& engine) {
  std::map<std::string, std::pair<OpReport, Tensor>> ops;  // Each with its largest use.
  for (const Case& which : cases()) {
    for (const Tensor& first : sortedNodes(Instance(which, Variant::f32, engine).program.outputs)) {
      const Node& node = first.node();
      if (node.op == nullptr || node.op->view != nullptr || node.op == &concatOp || first.count() == 0 ||
          lackedBy(contextOf(node), {first}))
        continue;
      // An engine sees these only as codes in u8.
      if (isEncoded(first.dtype()) || std::ranges::any_of(node.inputs, isEncoded, &Tensor::dtype)) continue;
      auto& [report, largest] = ops[std::string(node.op->name)];
      ++report.uses;
      report.native += isClaimed(node) ? 1 : 0;
      if (!largest || bytesMoved(node) > bytesMoved(largest.node())) largest = first;
    }
  }
  std::vector<OpReport> reports;
  for (auto& [name, entry] : ops) {
    auto& [report, largest] = entry;
    const Node& node = largest.node();
    std::vector<std::string> shapes;
    for (const Tensor& input : node.inputs) shapes.push_back(toColonString(input.shape()));
    reports.push_back(
        {name, report.uses, report.native, join(shapes, " "), timeOn(engine, node), timeOn("cpu", node)});
  }
  std::ranges::stable_sort(reports, std::greater(), [](const OpReport& report) {
    return report.seconds / std::max(report.cpuSeconds, 1e-9);
  });
  return reports;
}

}  // namespace trestle::conformance
