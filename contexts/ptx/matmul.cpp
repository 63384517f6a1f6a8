#include <algorithm>
#include <utility>

#include "loop.h"

namespace trestle::ptx {
namespace {

// As in kernels/matmul.ptx.
constexpr int64_t tile = 128;
constexpr int64_t panelDepth = 8;

/// A or B, with strides along the axes of Y, and apart from those its stride along K.
struct Factor {
  Factor(const TrestleCall& call, int number)
      : number(number),
        operand(Operand::of(call, number)),
        kStride(std::exchange(operand.strides[number], 0)) {}

  int64_t kStep() const { return kStride * bytesOf(operand.dtype); }

  /// For the snippets that copy its panels.
  Holes panel(const Dims& shape, int64_t depth) const {
    const int across = 1 - number;
    const bool alongK = kStride < operand.strides[across];
    Operand whole = operand;
    whole.strides[number] = kStride;
    const int axis = alongK ? number : across;
    return holesFor(operand.dtype) +
           Holes{{"v", number == 0 ? "%a" : "%b"},
                 {"panel", number},
                 {"at", number == 0 ? "%at1" : "%at0"},
                 {"origin", number == 0 ? "%top" : "%left"},
                 {"size", shape[across]},
                 {"address", operand.address()},
                 {"alongK", alongK},
                 {"vector", whole.hasVectors(axis) && (alongK ? depth : shape[across]) % 4 == 0},
                 {"step", whole.strides[axis] * bytesOf(operand.dtype)},
                 {"kStep", kStep()}};
  }

  /// 0 for A and 1 for B, which is also the number of its axis K.
  int number;
  Operand operand;
  int64_t kStride;
};

}  // namespace

Routine writeMatmul(const TrestleCall& call, bool /*deterministic*/) {
  const Factor a(call, 0);
  const Factor b(call, 1);
  const Dims shape = innermostFirst(call.outputs[0].shape);
  const int64_t count = product(shape);
  const int64_t depth = innermostFirst(call.inputs[0].shape)[0];
  Dims tiles = shape;
  for (const int axis : {0, 1}) tiles[axis] = divideUp(shape[axis], tile);
  // The tiled kernel is about ten times as fast, so it wins even if most of each tile is wasted.
  const bool tiled = product(tiles) * tile * tile <= 8 * count && depth >= panelDepth;
  const int64_t blocks = tiled ? product(tiles) : divideUp(count, blockThreads);
  const int64_t mostParts = std::max<int64_t>(std::min((tiled ? 256 : 1024) / blocks, depth / 64), 1);
  const int64_t span = divideUp(divideUp(depth, mostParts), panelDepth) * panelDepth;
  const int64_t parts = divideUp(depth, span);

  Routine routine(call);
  const Operand output = Operand::of(call, 2);
  const Operand y =
      parts == 1 ? output : Operand{routine.workspace, TRESTLE_F32, output.strides, 256, 0, count};
  const Holes holes = y.access(tiled && y.hasVectors() && shape[0] % 4 == 0 ? 4 : 1) +
                      Holes{{"M", shape[1]},
                            {"N", shape[0]},
                            {"K", depth},
                            {"span", span},
                            {"coordinates", coordinates(tiled ? tiles : shape)},
                            {"yAddress", y.address()}};
  Holes own;
  if (tiled) {
    for (const auto& [letter, factor] : {std::pair{"A", a}, {"B", b}}) {
      for (const std::string action : {"start", "fetch", "put"})
        own[action + letter] = expand(action + "_panel", factor.panel(shape, depth));
    }
  } else {
    const Holes input = holesFor(a.operand.dtype);
    own = {{"count", count},
           {"aAddress", a.operand.address()},
           {"aStep", a.kStep()},
           {"bAddress", b.operand.address()},
           {"bStep", b.kStep()},
           {"inputStored", input.at("stored")},
           {"inputFormat", input.at("format")}};
  }
  const char* name = tiled ? "tiled_matmul" : "simple_matmul";
  routine.steps = {{name, expand(name, holes + own), blocks, parts}};
  if (parts > 1) {
    routine.steps.push_back(sumParts({routine.workspace, TRESTLE_F32}, output, count, parts));
    routine.workspaceBytes = parts * count * bytesOf(TRESTLE_F32);
  }
  return routine;
}

}  // namespace trestle::ptx
