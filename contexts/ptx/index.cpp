#include <algorithm>
#include <numeric>

#include "loop.h"

namespace trestle::ptx {
namespace {

/// Both ops step through one tensor, in its memory order, and look their places in the other one up.
struct Indexing {
  Indexing(const TrestleCall& call, const TrestleTensor& walked, const TrestleTensor& other)
      : source(Operand::of(call, 0)), result(Operand::of(call, 2)) {
    std::vector<int64_t> order(walked.shape.rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t each) {
      return walked.shape.at[each] == 1 ? INT64_MAX : walked.strides.at[each];
    });
    const auto ordered = [&](const TrestleDims& dims) {
      Dims turned;
      for (const int64_t each : order) turned.push_back(dims.at[each]);
      return turned;
    };
    shape = ordered(walked.shape);
    source.strides = ordered(call.inputs[0].strides);
    result.strides = ordered(call.outputs[0].strides);

    const int64_t given = trestle_attribute(&call, "axis")->integer;
    axis = std::ranges::find(order, given) - order.begin();
    Operand index{1, TRESTLE_I64, Dims(shape.size())};
    index.strides[axis] = call.inputs[1].strides.at[0];
    holes = holesFor(source.dtype) + Holes{{"place", "%at" + std::to_string(axis)},
                                           {"size", other.shape.at[given]},
                                           {"indexAddress", index.address()}};
  }

  Step step(const char* name, const Holes& more) const {
    const Holes walk{
        {"count", product(shape)}, {"coordinates", coordinates(shape)}, {"resultAddress", result.address()}};
    return {name, expand(name, holes + walk + more), divideUp(product(shape), blockThreads)};
  }

  Operand source;
  Operand result;
  Dims shape;
  int64_t axis;
  Holes holes;
};

}  // namespace

Routine writeGather(const TrestleCall& call, bool /*deterministic*/) {
  Indexing indexing(call, call.outputs[0], call.inputs[0]);
  const bool vectors = indexing.axis != 0 && indexing.shape[0] % 4 == 0 && indexing.source.hasVectors() &&
                       indexing.result.hasVectors();
  const int64_t lanes = vectors ? 4 : 1;
  indexing.shape[0] /= lanes;
  Routine routine(call);
  routine.steps = {indexing.step(
      "gather", indexing.source.access(lanes) + Holes{{"sourceAddress", indexing.source.address()}})};
  return routine;
}

Routine writeScatterAdd(const TrestleCall& call, bool deterministic) {
  Indexing indexing(call, call.inputs[0], call.outputs[0]);
  Routine routine(call);
  const Operand output = indexing.result;
  const int64_t count = product(innermostFirst(call.outputs[0].shape));
  const int type = computeType(output.dtype);
  // A narrow dtype is summed in the workspace, and rounded once.
  if (type != output.dtype) {
    indexing.result = {routine.workspace, type, output.strides};
    routine.workspaceBytes = count * bytesOf(type);
  }
  const int64_t span = deterministic ? indexing.shape[indexing.axis] : 1;
  indexing.shape[indexing.axis] /= span;
  routine.steps = {
      fillWithZeros(indexing.result, count),
      indexing.step("scatter_add", {{"span", span},
                                    {"loadSource", indexing.source.load("%value", 1)},
                                    {"sum", type == TRESTLE_I64 ? "u64" : holesFor(type).at("type")}})};
  if (type != output.dtype) routine.steps.push_back(sumParts(indexing.result, output, count, 1));
  return routine;
}

}  // namespace trestle::ptx
