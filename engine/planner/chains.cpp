#include "engine/planner/chains.h"

#include "engine/planner/loops.h"
#include "graph/lists.h"
#include "graph/ops/conv.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/pool.h"
#include "graph/ops/reduce.h"

namespace trestle {
namespace {

/// A band's share of the largest operand. A few such fit in a second-level cache.
constexpr int64_t bandBytes = 256 << 10;
/// A value of this size would not stay in that cache.
constexpr int64_t largeBytes = 1 << 20;

std::string linkKey(size_t number) { return "link" + std::to_string(number); }
int64_t samplesOf(const Task& task) { return task.call.outputs[0].shape[0]; }

bool isProduct(const Call& call) { return call.op == &matmulOp || withoutGroups(call.op) == &conv2dOp; }

/// The rank at which an operand's first axis is that of the samples; 0 if the samples meet in this call.
int sampleRank(const Call& call) {
  if (call.outputs.empty() || call.outputs[0].shape.empty()) return 0;
  const Operand& result = call.outputs[0];
  if (isProduct(call)) {
    // Each band reads all the weights, so they must be packed already, and not outweigh it.
    const Operand& weights = call.inputs[1];
    const bool isShared =
        call.op != &matmulOp || weights.shape.count() == weights.shape[-2] * weights.shape[-1];
    const bool isLight = weights.bytes() <= std::max(bandBytes / 2, result.bytes() / result.shape[0]);
    return result.dtype == DType::f32 && weights.steady && isShared && isLight ? result.shape.size() : 0;
  }
  if (call.op == &maxPoolOp || call.op == &averagePoolOp) return result.shape.size();
  if (call.op != &mapOp && call.op != &loopOp && call.op != &reduceOp) return 0;
  if (call.attrs.has("body") && !call.attrs.expr("body").positions.empty()) return 0;
  if (call.attrs.has("axes") && call.attrs.dims("axes").contains(0)) return 0;
  const Dims& domain = domainOf(call);
  return domain.size() == result.shape.size() && domain[0] == result.shape[0] ? domain.size() : 0;
}

/// Whether the operand cuts its buffer into one piece for each sample, in order.
bool isSampleMajor(const Operand& operand, int64_t offset, const Buffer& buffer) {
  int64_t extent = 1;
  for (int axis = 1; axis < operand.shape.size(); ++axis) {
    if (operand.strides[axis] < 0) return false;
    extent += (operand.shape[axis] - 1) * operand.strides[axis];
  }
  const int64_t pitch = byteSize(operand.dtype, operand.strides[0]);
  return pitch * operand.shape[0] == buffer.bytes && offset + byteSize(operand.dtype, extent) <= pitch;
}

class Chaining {
 public:
  explicit Chaining(const Schedule& schedule) : schedule_(schedule), uses_(schedule) {
    for (const Task& task : schedule.tasks) links_.push_back(linksOf(task));
  }

  std::vector<Task> tasks() const {
    std::vector<Task> all;
    for (int first = 0, last = 0; first < std::ssize(links_); first = last) {
      for (last = first + 1; last < std::ssize(links_) && continues(first, last);) ++last;
      std::optional<Task> chain = last > first + 1 ? chainOf(first, last) : std::nullopt;
      if (chain) {
        all.push_back(std::move(*chain));
      } else {
        all.insert(all.end(), schedule_.tasks.begin() + first, schedule_.tasks.begin() + last);
      }
    }
    return all;
  }

 private:
  /// None if the task cannot be part of a chain.
  std::vector<Link> linksOf(const Task& task) const {
    const int rank = task.context->isHost() ? sampleRank(task.call) : 0;
    if (rank == 0 || samplesOf(task) == 1) return {};
    std::vector<Link> links;
    const std::vector<Place> places = joined(task.inputs, task.outputs);
    for (const Operand& operand : joined(task.call.inputs, task.call.outputs)) {
      const Place& place = places[links.size()];
      const Buffer& buffer = schedule_.buffers[place.buffer];
      const bool isWeights = isProduct(task.call) && links.size() == 1;
      const bool isSplit = !isWeights && operand.shape.size() == rank && operand.shape[0] == samplesOf(task);
      if (isSplit && !isSampleMajor(operand, place.offset, buffer)) return {};
      if (links.size() >= task.inputs.size() && (!isSplit || !buffer.isTemporary())) return {};
      links.push_back({isSplit ? buffer.bytes / samplesOf(task) : 0});
    }
    return links;
  }

  /// Whether task `next` can join those from `first` on. What its samples share must be ready beforehand.
  bool continues(int first, int next) const {
    const Task& head = schedule_.tasks[first];
    const Task& task = schedule_.tasks[next];
    if (links_[first].empty() || links_[next].empty() || task.context != head.context ||
        samplesOf(task) != samplesOf(head))
      return false;
    for (size_t i = 0; i < task.inputs.size(); ++i) {
      const auto isInside = [&](int writer) { return writer >= first && writer < next; };
      if (links_[next][i].pitch == 0 && std::ranges::any_of(uses_.writers[task.inputs[i].buffer], isInside))
        return false;
    }
    return true;
  }

  bool staysWithin(int buffer, int first, int last) const {
    const auto isInside = [&](int task) { return task >= first && task < last; };
    return !uses_.writers[buffer].empty() && std::ranges::all_of(uses_.writers[buffer], isInside) &&
           std::ranges::all_of(uses_.readers[buffer], isInside);
  }

  std::optional<Task> chainOf(int first, int last) const {
    const int64_t samples = samplesOf(schedule_.tasks[first]);
    Task chain{{&chainOp}, schedule_.tasks[first].context};
    std::map<int, int64_t> inner;
    int64_t widest = 1;
    bool saves = false;
    for (int number = first; number < last; ++number) {
      const Task& task = schedule_.tasks[number];
      Call& part = chain.call.parts.emplace_back(task.call);
      for (size_t i = 0; i < links_[number].size(); ++i) {
        const bool reads = i < task.inputs.size();
        const size_t own = reads ? i : i - task.inputs.size();
        const Place& place = (reads ? task.inputs : task.outputs)[own];
        Link link = links_[number][i];
        if (staysWithin(place.buffer, first, last)) {
          link = {link.pitch, inner.try_emplace(place.buffer, inner.size()).first->second, place.offset};
          saves = saves || (reads && link.pitch * samples >= largeBytes);
        } else {
          (reads ? chain.inputs : chain.outputs).push_back(place);
          (reads ? chain.call.inputs : chain.call.outputs)
              .push_back((reads ? part.inputs : part.outputs)[own]);
        }
        widest = std::max(widest, link.pitch);
        part.attrs = part.attrs.with(linkKey(i), Dims{link.pitch, link.buffer, link.offset});
      }
      addLayers(chain.layers, task.layers);
    }
    chain.call.attrs = {{"samples", samples}, {"band", std::max<int64_t>(bandBytes / widest, 1)}};
    if (!saves || !chain.context->factory.claim(chain.call)) return std::nullopt;
    return chain;
  }

  const Schedule& schedule_;
  Uses uses_;
  /// For each task.
  std::vector<std::vector<Link>> links_;
};

}  // namespace

const Op chainOp{.name = "chain"};

Link Link::of(const Call& part, size_t number) {
  const Dims& link = part.attrs.dims(linkKey(number));
  return {link[0], link[1], link[2]};
}

Call withSamples(Call part, int64_t samples) {
  size_t number = 0;
  for (auto* operands : {&part.inputs, &part.outputs}) {
    for (Operand& operand : *operands) {
      const int64_t pitch = Link::of(part, number++).pitch;
      if (pitch == 0) continue;
      operand.shape[0] = samples;
      operand.alignment = alignmentAt(operand.alignment, pitch);
    }
  }
  if (part.op == &loopOp) part.attrs = part.attrs.with("domain", part.attrs.dims("domain").with(0, samples));
  return part;
}

void joinChains(Schedule& schedule) { schedule.tasks = Chaining(schedule).tasks(); }

}  // namespace trestle
