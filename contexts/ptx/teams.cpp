#include "teams.h"

#include <algorithm>
#include <bit>

namespace trestle::ptx {
namespace {

constexpr int64_t warp = 32;
/// Below this many elements, more threads help more than wider accesses.
constexpr int64_t fewestForLanes = 1024;

int64_t powerAbove(int64_t n) { return std::bit_ceil(static_cast<uint64_t>(n)); }
int64_t powerBelow(int64_t n) { return std::bit_floor(static_cast<uint64_t>(n)); }
int bitsOf(int64_t power) { return std::countr_zero(static_cast<uint64_t>(power)); }

}  // namespace

Teams::Teams(const Dims& shape, const Dims& reduced, bool vectors)
    : alongRows(reduced[0] == 1),
      lanes(vectors && shape[0] % 4 == 0 && product(shape) >= fewestForLanes ? 4 : 1),
      rowShape(shape.size()),
      elementShape(shape.size()) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t steps = axis == 0 ? shape[0] / lanes : shape[axis];
    (reduced[axis] == 1 ? elementShape : rowShape)[axis] = steps;
    (reduced[axis] == 1 ? length : rows) *= steps;
  }
  // A warp should read adjacent memory, and a thread should have a few elements to pay for combining.
  const int64_t useful = powerBelow(length / 4);
  size = alongRows ? std::clamp(useful, std::min(powerAbove(length), warp), blockThreads)
                   : std::clamp<int64_t>(useful, 1, blockThreads / std::min(powerAbove(rows), warp));
}

Holes Teams::holes(int64_t parts) const {
  const auto locate = [&](const Dims& shape) {
    const Holes firstLane{{"d", "%at0"}, {"a", "%at0"}, {"b", lanes}};
    return coordinates(shape) + (shape[0] != 0 ? expand("multiply", holesFor(TRESTLE_I64) + firstLane) : "");
  };
  return {{"rows", rows},
          {"length", length},
          {"lanes", lanes},
          {"parts", parts},
          {"teamBits", bitsOf(size)},
          {"memberShift", alongRows ? 0 : bitsOf(blockThreads / size)},
          {"rowShift", alongRows ? bitsOf(size) : 0},
          {"rowCoordinates", locate(rowShape)},
          {"elementCoordinates", locate(elementShape)}};
}

std::string Teams::combine(const std::string& name, const std::string& primitive, int type) const {
  const int64_t spacing = alongRows ? 1 : blockThreads / size;
  std::string code;
  for (int64_t distance = spacing; distance < spacing * size; distance *= 2) {
    code += expand(distance < warp && bytesOf(type) == 4 ? "shuffle" : "exchange",
                   holesFor(type) + Holes{{"d", name}, {"distance", distance}, {"combine", primitive}});
  }
  return code;
}

}  // namespace trestle::ptx
