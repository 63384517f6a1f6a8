#include "graph/tensor.h"

#include <atomic>
#include <unordered_map>
#include <unordered_set>

#include "graph/eager.h"
#include "graph/error.h"
#include "graph/op.h"
#include "graph/per_thread.h"

namespace trestle {
namespace {

std::shared_ptr<const Site>& currentSite() {
  struct Current {
    std::shared_ptr<const Site> site = std::make_shared<const Site>();
  };
  return perThread<Current>().site;
}

thread_local bool eagerScope = true;
std::atomic<uint64_t> nextSerial = 0;

}  // namespace

void Tensor::throwUnset() { throw InputError("this Tensor was never given a value"); }

void Tensor::throwNoAxis(int axis) const { throw InputError("{} has no axis {}", toString(type()), axis); }

std::pair<uint64_t, int> Tensor::id() const { return {node().serial, index_}; }

Tensors Tensor::siblings() const {
  Tensors outputs;
  for (int i = 0; i < std::ssize(node().types); ++i) outputs.push_back(sibling(i));
  return outputs;
}

std::vector<TensorType> typesOf(const Tensors& tensors) {
  std::vector<TensorType> types;
  for (const Tensor& tensor : tensors) types.push_back(tensor.type());
  return types;
}

SiteScope::SiteScope(std::shared_ptr<const Site> site, bool eager)
    : outer_(std::exchange(currentSite(), std::move(site))), wasEager_(std::exchange(eagerScope, eager)) {}
SiteScope::~SiteScope() {
  currentSite() = std::move(outer_);
  eagerScope = wasEager_;
}
bool SiteScope::isEager() { return eagerScope; }
const std::shared_ptr<const Site>& SiteScope::current() { return currentSite(); }

Node::Node(const Op* op, Tensors inputs, Attrs attrs, std::vector<TensorType> types)
    : op(op),
      inputs(std::move(inputs)),
      attrs(std::move(attrs)),
      types(std::move(types)),
      site(currentSite()),
      serial(nextSerial++) {}

Node::~Node() {
  // Takes over the inputs of nodes that die with this one: left to recurse, a long chain overflows the stack.
  while (!inputs.empty()) {
    const std::shared_ptr<const Node> input = std::move(inputs.back().node_);
    inputs.pop_back();
    if (input.use_count() != 1) continue;
    Tensors& orphans =
        const_cast<Node&>(*input).inputs;  // NOLINT(*-const-cast): the last owner, and never made const.
    inputs.insert(inputs.end(), orphans.begin(), orphans.end());
    orphans.clear();
  }
}

Tensor placeholder(const TensorType& type) {
  return {std::make_shared<Node>(nullptr, Tensors{}, Attrs{}, std::vector{type}), 0};
}

Tensors placeholdersFor(std::span<const Tensor> tensors) {
  Tensors all;
  for (const Tensor& x : tensors) all.push_back(placeholder(x.type()));
  return all;
}

Tensors makeNode(const Op& op, Tensors inputs, Attrs attrs, std::vector<TensorType> types) {
  if (runsNow(inputs)) return runNow(op, inputs, attrs, types);
  return Tensor(std::make_shared<Node>(&op, std::move(inputs), std::move(attrs), std::move(types)), 0)
      .siblings();
}

Tensors apply(const Op& op, Tensors inputs, Attrs attrs) {
  if (runsNow(inputs)) return runNow(op, inputs, attrs, {});
  std::vector<TensorType> types;
  try {
    const SiteScope recording(currentSite());
    // On placeholders, so that asking a definition for its types runs nothing.
    types = op.infer != nullptr ? op.infer(inputs, attrs)
                                : typesOf(op.definition(placeholdersFor(inputs), attrs));
    for (const TensorType& type : types) type.bytes();  // Throws if the size would overflow.
  } catch (const InputError& error) {
    throw InputError("{}: {}", op.name, error.what());
  }
  return makeNode(op, std::move(inputs), std::move(attrs), std::move(types));
}

Tensors sortedNodes(const Tensors& roots) {
  Tensors found;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const Tensor& tensor) {
    if (seen.insert(&tensor.node()).second) found.push_back(tensor.sibling(0));
  };
  for (const Tensor& root : roots) visit(root);
  for (size_t i = 0; i < found.size(); ++i) {  // NOLINT(*-loop-convert): `found` grows.
    for (const Tensor& input : found[i].node().inputs) visit(input);
  }
  std::ranges::sort(found, {}, &Tensor::id);
  return found;
}

Tensors rewrite(const Tensors& roots, const std::function<Tensors(const Tensor&, const Tensors&)>& rule) {
  std::unordered_map<const Node*, Tensors> rebuilt;
  const auto translate = [&](const Tensors& tensors) {
    Tensors result;
    for (const Tensor& tensor : tensors) result.push_back(rebuilt.at(&tensor.node())[tensor.index()]);
    return result;
  };
  for (const Tensor& first : sortedNodes(roots)) {
    const Node& node = first.node();
    const SiteScope scope(node.site);
    Tensors inputs = translate(node.inputs);
    Tensors outputs = rule(first, inputs);
    // Even an unchanged op gets a new node, which keeps it in program order among the replaced ones.
    if (outputs.empty())
      outputs =
          node.op == nullptr ? Tensors{first} : makeNode(*node.op, std::move(inputs), node.attrs, node.types);
    rebuilt.emplace(&node, std::move(outputs));
  }
  return translate(roots);
}

Tensors replay(const Subgraph& body, const Tensors& arguments) {
  std::unordered_map<const Node*, Tensor> given;
  for (size_t i = 0; i < arguments.size(); ++i) given.emplace(&body.inputs[i].node(), arguments[i]);
  return rewrite(body.outputs, [&](const Tensor& first, const Tensors&) {
    const auto argument = given.find(&first.node());
    return argument == given.end() ? Tensors{} : Tensors{argument->second};
  });
}

}  // namespace trestle
