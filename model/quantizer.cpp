#include "model/quantizer.h"

#include <set>

#include "engine/planner/integers.h"
#include "engine/planner/keep.h"
#include "engine/stored.h"
#include "engine/variable.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/views.h"
#include "model/surgery.h"

namespace trestle {
namespace {

/// The share of a range that each training batch leaves as it was.
constexpr double momentum = 0.99;

std::vector<Tensor*> tensorsOf(Trace& trace) {
  std::vector<Tensor*> all;
  for (Tensors& outputs : trace.outputs) {
    for (Tensor& output : outputs) all.push_back(&output);
  }
  for (Tensor& raw : trace.raw) all.push_back(&raw);
  for (auto& entry : trace.updates) all.push_back(&entry.second.value);
  return all;
}

Tensors rootsOf(Trace trace) {
  Tensors roots;
  for (const Tensor* x : tensorsOf(trace)) roots.push_back(*x);
  return roots;
}

/// Null if the source is no weight.
const Variable* weightOf(const ViewSource& source) {
  const Node& node = source.tensor.node();
  return (node.op == &straightThroughOp ? node.inputs[0].node() : node).variable.get();
}

/// The weight's axis that is this one of the operand.
std::optional<int> axisFor(const ViewSource& weight, int wanted) {
  for (int own = 0; own < weight.tensor.rank(); ++own) {
    int axis = own;
    for (const Node* view : weight.views) axis = axis < 0 ? axis : axisAfter(*view, axis).value_or(-1);
    if (axis == wanted && weight.tensor.size(own) > 1) return own;
  }
  return std::nullopt;
}

struct Use {
  /// Where its channels lie. Nothing if it has just one.
  std::optional<int> axis;
  bool isOfProduct = false;
};

/// The matrices, filters and tables of a trace. What only maps and norms read, such as a bias, is left out.
std::map<const Variable*, Use> findUses(const Trace& trace) {
  std::map<const Variable*, Use> uses;
  for (const Tensor& first : sortedNodes(rootsOf(trace))) {
    const Node& node = first.node();
    if (node.op == nullptr || node.op == &mapOp || isView(node) || node.op->name.ends_with("norm")) continue;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ViewSource source(node.inputs[i]);
      const Variable* weight = weightOf(source);
      if (weight == nullptr || (uses.contains(weight) && uses[weight].isOfProduct)) continue;
      const Dims& shape = weight->type.shape;
      if (const std::optional<int> axis = i == 1 ? channelAxisOfWeights(node) : std::nullopt) {
        const std::optional<int> own = axisFor(source, *axis);
        uses[weight] = {own, true};
      } else if (node.op == &gatherOp && squeeze(shape).size() > 1) {
        uses[weight] = {axisFor(source, static_cast<int>(node.attrs.integer("axis")))};
      } else if (squeeze(shape).size() > 1) {
        uses.try_emplace(weight, Use{shape[0] > 1 ? 0 : shape.size() - 1});
      }
    }
  }
  return uses;
}

/// A block is the shortest that is no shorter than asked for, and divides a channel.
int64_t groupsFor(const Dims& shape, std::optional<int> axis, const std::string& per) {
  const int64_t channels = axis && per != "tensor" ? shape[*axis] : 1;
  if (per == "tensor" || per == "channel") return channels;
  const int64_t length = shape.count() / channels;
  int64_t blocks = std::max<int64_t>(length / std::stoll(per), 1);
  while (length % blocks != 0) --blocks;
  return channels * blocks;
}

/// Of `quantize_weights`, the last item that is for all weights, or for this one.
class Choices {
 public:
  explicit Choices(const Property<std::vector<std::string>>& key) : key_(key) {}

  const CodeFormat* formatFor(const std::string& weight) {
    std::string general = "none";
    std::optional<std::string> own;
    for (const std::string& item : *key_) {
      const size_t sign = item.find('=');
      const std::string name = item.substr(0, sign);
      if (sign == std::string::npos) {
        general = item;
      } else if (weight.starts_with(name.find(':') == std::string::npos ? name + ":" : name) ||
                 weight.starts_with(name + "/")) {
        own = item.substr(sign + 1);
        used_.insert(item);
      }
    }
    names_.push_back(weight);
    return findCodeFormat(own.value_or(general));
  }

  void checkUsed() const {
    for (const std::string& item : *key_) {
      const size_t sign = item.find('=');
      if (sign == std::string::npos || used_.contains(item)) continue;
      const std::string name = item.substr(0, sign);
      std::vector<std::string> known;
      for (const std::string& weight : names_) {
        const std::string part =
            name.find(':') == std::string::npos ? weight.substr(0, weight.find(':')) : weight;
        if (std::ranges::count(known, part) == 0) known.push_back(part);
      }
      throw key_.error(fmt::format("'{}' has no matrix, filter or table; {}", name, suggest(name, known)));
    }
  }

 private:
  const Property<std::vector<std::string>>& key_;
  std::set<std::string> used_;
  std::vector<std::string> names_;
};

Tensor partOf(const Tensor& range, int64_t part) { return reshape(slice(range, 0, part, part + 1), {}); }

/// Of the whole batch, if ranks share it.
Tensor extremeOf(Prim combine, const Tensor& x) {
  const Tensor own = reshape(reduce(combine, x, allAxes(x.rank())), {});
  const ShareScope* shared = ShareScope::current();
  return shared == nullptr ? own : reshape(reduce(combine, allGather(own, shared->share.ranks), {0}), {});
}

struct Ends {
  Tensor low;
  Tensor high;
};

/// The first batch sets it.
Tensor nextRange(const Tensor& range, const Ends& ends) {
  const auto formula = [](Scalar old, Scalar isMeasured, Scalar low, Scalar high) {
    const Scalar seen = select(equal(indexAlong(-1), Quantizer::low), low, high);
    const Scalar blended = select(isMeasured, (momentum * old) + ((1 - momentum) * seen), seen);
    return select(equal(indexAlong(-1), Quantizer::isMeasured), 1, blended);
  };
  return mapAs(range.type(), formula, range, partOf(range, Quantizer::isMeasured), ends.low, ends.high)
      .detach();
}

}  // namespace

std::unique_ptr<Quantizer> Quantizer::create(const Network& network, const Trace& plain) {
  const ModelSettings& settings = network.settings();
  const std::string& activations = *settings.quantizeActivations;
  if (*settings.quantizeWeights == std::vector<std::string>{"none"} && activations == "none") return nullptr;
  auto made = std::make_unique<Quantizer>();
  if (activations != "none") made->activations_ = findCodeFormat(activations)->dtype;
  const std::map<const Variable*, Use> uses = findUses(plain);
  Choices choices(settings.quantizeWeights);
  for (const Weight* weight : network.weights()) {
    const auto use = uses.find(weight->variable.get());
    // An adapter is small, and learns what the rounding of its weight has lost.
    if (use == uses.end() || !weight->spec.hasGradient ||
        weight->spec.name.find("lora_") != std::string::npos)
      continue;
    const CodeFormat* format = choices.formatFor(weight->variable->name);
    if (format == nullptr) continue;
    const Layer& layer = network.layerAt(weight->layer);
    if (format->bits < 8 && std::ranges::count(format->levels, 0) == 0 && isOn(layer, "keep_zeros"))
      throw layer.error(fmt::format("is pruned, and {} has no code for 0; take int4 for it", format->name));
    const auto [axis, isOfProduct] = use->second;
    const int64_t groups = groupsFor(weight->spec.shape, axis, *settings.quantizePer);
    made->weights_[use->first] = {.coding = {format, groups > 1 ? axis.value_or(0) : 0, groups},
                                  .suitsIntegers = isOfProduct && !isFloat(format->dtype) &&
                                                   made->activations_ && !isFloat(made->dtype()) &&
                                                   groups <= (axis ? weight->spec.shape[*axis] : 1)};
  }
  choices.checkUsed();
  if (made->weights_.empty() && made->activations_) {
    throw settings.quantizeActivations.error(
        "no weight is quantised; quantize_weights must name a type, and the model needs an fp32 matrix or "
        "filter");
  }
  return made;
}

void Quantizer::declareRanges(const Trace& training, const Trace& inference) {
  std::set<std::string> names;
  for (const Point& point : findReaders(training).points) names.insert(point.range);
  for (const auto& [name, x] : findReaders(inference).points) {
    const SiteScope scope(x.node().site);
    if (names.contains(name))
      ranges_.emplace(name, std::make_shared<Variable>(name, TensorType{DType::f32, {3}}));
  }
}

Tensor Quantizer::weight(const Weight& weight, const Trace& trace) const {
  Tensor plain = weight.variable->tensor();
  const auto found = weights_.find(weight.variable.get());
  if (found == weights_.end()) return plain;
  const SiteScope scope(weight.variable->site);
  const Rounded& own = found->second;
  const bool moves = trace.training && weight.trained;
  const bool isHeld = !moves && codesOf(weight) != nullptr;
  const bool wantsCodes = own.suitsIntegers && trace.decoding == nullptr;
  Coded coded = isHeld ? own.variables : encodeWeight(plain, own.coding);
  if (!isHeld && wantsCodes) coded = {keep(coded.codes), {keep(coded.grid.scale), keep(coded.grid.zero)}};
  const Tensor value = decodeWeight(coded, own.coding.axis, plain.shape());
  return straightThrough(plain, wantsCodes ? value : keep(value));
}

Quantizer::Readers Quantizer::findReaders(const Trace& trace) const {
  Readers readers;
  if (!activations_) return readers;
  std::vector<std::pair<std::string, const Node*>> sums;
  std::set<std::pair<uint64_t, int>> rounded;
  /// Sums that a convolution reads, with its filter's name.
  std::map<std::pair<uint64_t, int>, std::string> chained;
  // In a batch of one, adding a bias has a sum's shapes too.
  std::set<const Node*> moving;
  for (const Tensor& input : trace.inputs) moving.insert(&input.node());
  const auto moves = [&](const Tensor& x) { return moving.contains(&x.node()); };
  const auto isResidual = [&](const Node& node) {
    return isSum(node) && std::ranges::all_of(node.inputs, moves);
  };
  for (const Tensor& first : sortedNodes(rootsOf(trace))) {
    const Node& node = first.node();
    if (std::ranges::any_of(node.inputs, moves)) moving.insert(&node);
    for (size_t i = 0; i < node.inputs.size() && isResidual(node); ++i) {
      if (chained.contains(node.inputs[i].id()))
        sums.emplace_back(chained[node.inputs[i].id()] + ":next_", &node);
    }
    const Variable* weight = channelAxisOfWeights(node) ? weightOf(ViewSource(node.inputs[1])) : nullptr;
    if (!weights_.contains(weight)) continue;
    readers.points.push_back({weight->name + ":input_range", node.inputs[0]});
    readers.inputs[&node] = 1;
    rounded.insert(node.inputs[0].id());
    const Node* source = &node.inputs[0].node();
    while (isClamp(*source)) source = &source->inputs[0].node();
    if (!isResidual(*source)) continue;
    sums.emplace_back(weight->name + ":", source);
    if (node.op != &matmulOp) chained.try_emplace(node.inputs[0].id(), weight->name);
  }
  // A residual sum adds codes, so that no floats are stored for it, if its result is rounded anyway or it
  // goes on from one whose result is.
  for (const auto& [stem, sum] : sums) {
    readers.inputs[sum] = 2;
    for (const int i : {0, 1}) {
      if (rounded.insert(sum->inputs[i].id()).second)
        readers.points.push_back({stem + (i == 0 ? "left_range" : "right_range"), sum->inputs[i]});
    }
  }
  return readers;
}

std::vector<Quantizer::Point> Quantizer::points(const Trace& trace) const {
  std::vector<Point> points = findReaders(trace).points;
  std::erase_if(points, [&](const Point& point) { return !ranges_.contains(point.range); });
  return points;
}

void Quantizer::roundActivations(Trace& trace) const {
  if (ranges_.empty()) return;
  const Readers readers = findReaders(trace);
  std::map<std::pair<uint64_t, int>, std::vector<std::string>> names;
  for (const auto& [name, x] : points(trace)) names[x.id()].push_back(name);

  std::map<std::pair<uint64_t, int>, Tensor> rounded;
  std::map<std::string, Ends> seen;
  const auto round = [&](const Tensor& old, const Tensor& x) {
    if (!names.contains(old.id())) return x;
    Tensor& y = rounded[old.id()];
    if (y) return y;
    Tensor range = ranges_.at(names[old.id()][0])->tensor();
    if (trace.training) {
      const Ends own{extremeOf(Prim::minimum, x), extremeOf(Prim::maximum, x)};
      range = nextRange(range, own);
      for (const std::string& name : names[old.id()]) {
        Ends& all = seen[name];
        all = all.low ? Ends{map(minimum, all.low, own.low), map(maximum, all.high, own.high)} : own;
      }
    }
    return y = fakeQuantize(x, gridFor(partOf(range, low), partOf(range, high), dtype()), dtype());
  };
  const Tensors roots = rewrite(rootsOf(trace), [&](const Tensor& first, Tensors inputs) -> Tensors {
    const Node& node = first.node();
    if (!readers.inputs.contains(&node)) return {};
    for (int i = 0; i < readers.inputs.at(&node); ++i) inputs[i] = round(node.inputs[i], inputs[i]);
    return makeNode(*node.op, inputs, node.attrs, node.types);
  });
  for (size_t i = 0; Tensor* x : tensorsOf(trace)) *x = roots[i++];
  for (const auto& [name, ends] : seen) {
    const std::shared_ptr<Variable>& range = ranges_.at(name);
    const SiteScope scope(range->site);
    trace.updates[name] = {range, nextRange(range->tensor(), ends)};
  }
}

const Coding* Quantizer::codingOf(const Weight& weight) const {
  const auto found = weights_.find(weight.variable.get());
  return found != weights_.end() ? &found->second.coding : nullptr;
}

const CodedWeight* Quantizer::codesOf(const Weight& weight) const {
  const auto found = weights_.find(weight.variable.get());
  const auto& stored = weight.variable->stored();
  return found != weights_.end() && found->second.held && stored && stored->value ? &*found->second.held
                                                                                  : nullptr;
}

bool Quantizer::hold(const Weight& weight, const CodedWeight& codes) {
  Variable& variable = *weight.variable;
  const auto found = weights_.find(&variable);
  if (found == weights_.end() || found->second.coding != codes.coding || variable.type.shape != codes.shape ||
      variable.strides)
    return false;
  const SiteScope scope(variable.site);
  Rounded& own = found->second;
  own.held = codes;
  own.variables = codes.variables();
  const StoredWeight stored{.value = decodeWeight(own.variables, codes.coding.axis, codes.shape)};
  variable.setStored(std::make_shared<StoredWeight>(stored),
                     [codes](std::byte* values) { std::ranges::copy(codes.values().bytes(), values); });
  return true;
}

}  // namespace trestle
