// Reverse-mode differentiation: walks the nodes backwards, asking each op for its gradient in other ops.
#include "graph/gradients.h"

#include <map>
#include <ranges>
#include <set>

#include "graph/error.h"
#include "graph/op.h"
#include "graph/ops/elementwise.h"

namespace trestle {
namespace {

Tensors differentiateDefinition(const Op& op, const Backward& backward) {
  if (op.definition == nullptr) throw InputError("{} has no gradient", op.name);
  // A copy of each input: one tensor may fill two slots, or be computed from another slot.
  Tensors inputs;
  for (const Tensor& input : backward.inputs) inputs.push_back(copy(input));
  const Tensors defined = op.definition(inputs, backward.attrs);
  Tensors outputs;
  Tensors seeds;
  for (size_t i = 0; i < defined.size(); ++i) {
    if (!backward.upstream[i]) continue;
    outputs.push_back(defined[i]);
    seeds.push_back(backward.upstream[i]);
  }
  return gradients(outputs, seeds, inputs);
}

class Differentiation {
 public:
  Differentiation(const Tensors& outputs, const Tensors& wrt) : nodes_(sortedNodes(outputs)) {
    for (const Tensor& tensor : wrt) varying_.insert(tensor.id());
    for (const Tensor& first : nodes_) {
      const Node& node = first.node();
      if (std::ranges::none_of(node.inputs, [&](const Tensor& input) { return varies(input); })) continue;
      for (int i = 0; i < std::ssize(node.types); ++i) varying_.insert(first.sibling(i).id());
    }
  }

  void add(const Tensor& tensor, const Tensor& term) {
    if (term.type() != tensor.type()) {
      throw InputError("a gradient of {} does not fit {}", toString(term.type()), toString(tensor.type()));
    }
    terms_[tensor.id()].push_back(term);
  }

  /// Adds up late, where the tensor was made: the sum then fuses with the gradient that reads it.
  Tensor total(const Tensor& tensor) {
    Tensors& terms = terms_[tensor.id()];
    if (terms.empty()) return {};
    for (; terms.size() > 1; terms.pop_back())
      terms[0] = mapAs(tensor.type(), std::plus(), terms[0], terms.back());
    return terms[0];
  }

  /// Calls `finish` with the number of each of `watched`, once the last term of its gradient is there.
  void run(const Tensors& watched, const std::function<void(size_t)>& finish) {
    std::map<std::pair<uint64_t, int>, const Node*> firstReaders;
    for (size_t i = 0; !watched.empty() && i < nodes_.size(); ++i) {
      for (const Tensor& input : nodes_[i].node().inputs)
        firstReaders.try_emplace(input.id(), &nodes_[i].node());
    }
    std::map<const Node*, std::vector<size_t>> due;  // Under null if nothing reads them.
    for (size_t i = 0; i < watched.size(); ++i) due[firstReaders[watched[i].id()]].push_back(i);
    std::ranges::for_each(due[nullptr], finish);
    for (const Tensor& first : nodes_ | std::views::reverse) {
      const SiteScope scope(first.node().site);
      propagate(first);
      if (const auto found = due.find(&first.node()); found != due.end())
        std::ranges::for_each(found->second, finish);
    }
  }

 private:
  bool varies(const Tensor& tensor) const {
    return isFloat(tensor.dtype()) && varying_.contains(tensor.id());
  }

  void propagate(const Tensor& first) {
    const Node& node = first.node();
    const Tensors outputs = first.siblings();
    Tensors upstream;
    for (const Tensor& output : outputs) upstream.push_back(total(output));
    std::vector<bool> wanted;
    for (const Tensor& input : node.inputs) wanted.push_back(varies(input));
    const auto present = [](const auto& value) { return static_cast<bool>(value); };
    if (std::ranges::none_of(upstream, present) || std::ranges::none_of(wanted, present)) return;

    const Backward backward{node.inputs, node.attrs, outputs, upstream, wanted};
    const Op& op = *node.op;
    Tensors terms = op.gradient != nullptr ? op.gradient(backward) : Tensors{};
    if (terms.empty()) terms = differentiateDefinition(op, backward);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (wanted.at(i) && terms[i]) add(node.inputs[i], terms[i]);
    }
  }

  Tensors nodes_;
  std::set<std::pair<uint64_t, int>> varying_;
  std::map<std::pair<uint64_t, int>, Tensors> terms_;
};

}  // namespace

Tensors gradients(const Tensors& outputs, const Tensors& seeds, const Tensors& wrt) {
  return gradients(outputs, seeds, wrt, {});
}

Tensors gradients(const Tensors& outputs, const Tensors& seeds, const Tensors& wrt,
                  const std::function<void(size_t, const Tensor&)>& take) {
  if (outputs.size() != seeds.size())
    throw InputError("gradients: {} outputs but {} seeds", outputs.size(), seeds.size());
  if (std::ranges::any_of(outputs, &Tensor::hasValues))
    throw InputError("gradients: these tensors have values; use backward() or grad()");
  Differentiation differentiation(outputs, wrt);
  for (size_t i = 0; i < outputs.size(); ++i) differentiation.add(outputs[i], seeds[i]);
  Tensors result(wrt.size());
  const auto finish = [&](size_t number) {
    const SiteScope scope(wrt[number].node().site);
    const Tensor total = differentiation.total(wrt[number]);
    result[number] = total ? total : full(wrt[number].type(), 0);
    if (take) take(number, result[number]);
  };
  differentiation.run(take ? wrt : Tensors{}, finish);
  for (size_t number = 0; !take && number < wrt.size(); ++number) finish(number);
  return result;
}

}  // namespace trestle
