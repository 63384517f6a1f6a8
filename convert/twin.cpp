#include "convert/twin.h"

#include "convert/adapters.h"
#include "engine/variable.h"
#include "graph/op.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

/// Output 0 of each node that leads to the scores.
Tensors nodesOf(Network& network, const std::vector<Field>& fields) {
  const SiteScope scope(network.home());
  Tensors inputs;
  for (const Field& field : fields)
    inputs.push_back(placeholder({DType::f32, {1, 1, 1, field.shape.count()}}));
  return sortedNodes({network.scores(network.trace(inputs, false))});
}

/// For each node, a text that is equal where two graphs are.
std::vector<std::string> signatures(const Tensors& nodes) {
  std::map<const Node*, size_t> numbers;
  std::vector<std::string> texts;
  for (const Tensor& first : nodes) {
    const Node& node = first.node();
    numbers[&node] = texts.size();
    std::string& text = texts.emplace_back(node.variable ? "weight " : "");
    if (node.op != nullptr) text = fmt::format("{} {} ", node.op->name, toString(node.attrs));
    text += toString(first.type());
    for (const Tensor& input : node.inputs)
      text += fmt::format(" {}.{}", numbers.at(&input.node()), input.index());
  }
  return texts;
}

}  // namespace

std::map<std::string, std::string> matchTwin(Model& model, const Description& twin,
                                             std::string_view architecture, std::string_view remedy) {
  Model other;
  other.apply(twin);
  other.setProperty({"precision=" + *model.precision, "model_tensor_type=" + *model.tensorType});
  const std::vector<Field>& fields = model.runner().network.inputFields();
  const std::unique_ptr<Model> plain = plainLayers(model);
  const Tensors own = nodesOf((plain ? *plain : model).runner().network, fields);
  const Tensors expected = nodesOf(other.runner().network, fields);

  const std::vector<std::string> texts = signatures(own);
  const std::vector<std::string> expectedTexts = signatures(expected);
  if (texts != expectedTexts) {
    const size_t first = std::ranges::mismatch(texts, expectedTexts).in1 - texts.begin();
    throw InputError("[{}] does not compute what {}, the nearest architecture, does there; {}",
                     own[std::min(first, own.size() - 1)].node().site->layer, architecture, remedy);
  }
  std::map<std::string, std::string> names;
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i].node().variable) names[expected[i].node().variable->name] = own[i].node().variable->name;
  }
  return names;
}

}  // namespace trestle
