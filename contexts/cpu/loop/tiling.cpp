#include "contexts/cpu/loop/tiling.h"

#include <numeric>
#include <span>

#include "contexts/cpu/gelu.h"
#include "contexts/cpu/team.h"

namespace trestle::cpu {
namespace {

/// A dozen such tiles fit in the first-level cache.
constexpr int64_t usualLength = 512;
/// A light loop has few tiles at once, and little work in each to hide the interpreter's.
constexpr int64_t lightLength = 2048;
/// Memory is slow to leap from one row to the next, so column sums take this much of each, with totals in the
/// second-level cache.
constexpr int64_t longestRun = 16384;
/// With more operands than this, tiles are half as long; or in f32, whose values stay in registers, twice.
constexpr size_t fewOperands = 6;
/// A row is kept whole up to here, so that its passes share their work.
constexpr int64_t longestRow = 2048;
/// A transposed operand touches a cache line for each element, and the next tiles need the same lines.
constexpr int64_t transposedLength = 128;
/// Up to here it finds them in the cache in any order.
constexpr int64_t cachedElements = 1 << 15;
/// From here on a loop waits for memory.
constexpr int64_t uncachedElements = 1 << 21;
/// Runs of this length are tiles of their own, where joining them would take a copy.
constexpr int64_t shortestRun = 128;

/// The axis that an operand is contiguous along while it leaps along the innermost one, or -1.
int64_t transposedAxis(const Loop& loop) {
  for (const auto* accesses : {&loop.outputs, &loop.inputs}) {
    for (const Loop::Access& access : *accesses) {
      if (access.strides[-1] > 1 && access.strides.contains(1))
        return std::ranges::find(access.strides, 1) - access.strides.begin();
    }
  }
  return -1;
}

/// Whether the input has one value all along each of a map's long rows, as a channel's weight does for an
/// image. Tiles then stay within a row, so that it takes no copy and no sweep.
bool isPerRow(const Loop& loop, const Loop::Access& input) {
  return !loop.reduces() && loop.shape[-1] >= usualLength && input.strides[-1] == 0 &&
         axesOf(input.strides) != 0;
}

/// Conversions aside. A comparison shares the sweep of the select that it feeds, and a GELU is one.
int64_t sweepsOf(const Loop& loop) {
  const std::vector<Instr>& code = loop.body.code;
  const std::optional<Gelu> gelu = geluAt(loop.body, loop.body.results[0]);
  if (gelu && loop.outputs.size() == 1 && code[gelu->argument].prim == Prim::input) return 1;
  std::vector<bool> perRow;
  int64_t sweeps = 0;
  for (const Instr& instr : code) {
    const auto arguments = std::span(instr.args).first(instr.arity());
    const auto isFlat = [&](int number) { return perRow[number] || code[number].prim == Prim::constant; };
    perRow.push_back(instr.prim == Prim::input
                         ? isPerRow(loop, loop.inputs[instr.immediate.integer])
                         : !arguments.empty() && std::ranges::all_of(arguments, isFlat));
    const Prim test = code[instr.args[0]].prim;
    const bool pairs = instr.prim == Prim::select && (test == Prim::less || test == Prim::lessEqual);
    if (!arguments.empty() && !perRow.back() && !pairs && instr.prim != Prim::cast) ++sweeps;
  }
  return sweeps;
}

bool isLightLoop(const Loop& loop) {
  const auto streams = std::ranges::count_if(loop.inputs, [&](const Loop::Access& input) {
    return axesOf(input.strides) != 0 && !isPerRow(loop, input);
  });
  if (loop.outputs.size() > 1 || loop.passes() > 1 || transposedAxis(loop) >= 0) return false;
  // A long tile of narrow columns would only mean more totals.
  if (loop.reduces())
    return sweepsOf(loop) <= 2 && (loop.reduced[-1] == 1 || loop.shape[-1] > 2 * usualLength);
  // Converting bf16 keeps the processor too busy to fetch far ahead by itself.
  const bool converts = loop.outputs[0].dtype == DType::bf16 ||
                        std::ranges::count(loop.inputs, DType::bf16, &Loop::Access::dtype) > 0;
  return !converts && sweepsOf(loop) <= (streams == 1 ? 3 : 1);
}

std::vector<int> descendingTerms(const Loop& loop) {
  const std::vector<Instr>& code = loop.body.code;
  const auto isPerElement = [&](const Loop::Access& output) {
    return loop.levelOf(output.strides) == Loop::Level::element;
  };
  if (loop.reduced[-1] == 1 || loop.shape[-1] < blockLength || !loop.reduces() || loop.reduced[-2] == 0 ||
      std::ranges::count(code, Prim::reduce, &Instr::prim) != 1 ||
      std::ranges::any_of(loop.outputs, isPerElement))
    return {};
  const Instr& total = *std::ranges::find(code, Prim::reduce, &Instr::prim);
  const Instr& term = code[total.args[0]];
  const bool multiplies =
      term.prim == Prim::multiply && static_cast<Prim>(total.immediate.integer) == Prim::add;
  std::vector<int> terms = multiplies ? std::vector{term.args[0], term.args[1]} : std::vector{total.args[0]};
  if (std::ranges::any_of(terms, [&](int number) { return code[number].prim != Prim::input; })) return {};
  const auto input = [&](int number) -> const Loop::Access& {
    return loop.inputs[code[number].immediate.integer];
  };
  if (input(terms[0]).strides[-1] == 0) std::ranges::reverse(terms);
  const auto& [dtype, strides, alignment] = input(terms[0]);
  const bool fits = (dtype == DType::f32 || dtype == DType::f64 || dtype == DType::bf16) &&
                    strides[-1] == 1 &&
                    (!multiplies || (input(terms[1]).strides[-1] == 0 && input(terms[1]).dtype == dtype));
  return fits ? terms : std::vector<int>{};
}

bool isAllF32(const Loop& loop) {
  const auto isF32 = [](DType dtype) { return dtype == DType::f32; };
  return std::ranges::all_of(loop.body.code, isF32, &Instr::type) &&
         std::ranges::all_of(loop.inputs, isF32, &Loop::Access::dtype) &&
         std::ranges::all_of(loop.outputs, isF32, &Loop::Access::dtype);
}

int64_t lightTarget(const Loop& loop) {
  if (loop.reduces() && loop.reduced[-1] == 0) return std::min(loop.shape[-1], longestRun);
  if (loop.shape.count() < uncachedElements || loop.inputs.empty()) {
    // With an outer axis reduced too, a tile of one row keeps a block of totals, and not a tile of them.
    const bool takesRow = loop.reduces() && loop.shape.size() > 2 && loop.shape[-1] >= usualLength;
    return takesRow ? std::min(loop.shape[-1], lightLength) : lightLength;
  }
  // Memory is fastest if the operands take short turns; and if there is one, without pauses between tiles.
  const auto leaps = [](const Loop::Access& access) { return access.strides[-1] > 1; };
  if (std::ranges::count_if(loop.inputs, leaps) + (leaps(loop.outputs[0]) && !loop.reduces() ? 1 : 0) > 1)
    return usualLength / 2;
  const auto isCopied = [&](const Loop::Access& access) {
    return leaps(access) || access.dtype != computeType(access.dtype);
  };
  const bool needsNoRegister =
      loop.reduces()
          ? loop.shape.size() <= 2 && loop.inputs.size() == 1 && loop.body.code[1].prim == Prim::reduce
          : loop.shape.size() == 1 && sweepsOf(loop) == 1 && !isCopied(loop.outputs[0]);
  return needsNoRegister && std::ranges::none_of(loop.inputs, isCopied) ? longestRun : lightLength;
}

int64_t targetLength(const Loop& loop, bool isLight) {
  if (isLight) return lightTarget(loop);
  if (loop.inputs.size() + loop.outputs.size() <= fewOperands || loop.reduces()) return usualLength;
  return isAllF32(loop) ? 2 * usualLength : usualLength / 2;
}

/// How much of the innermost axis a tile should take.
int64_t innermostLength(const Loop& loop, int64_t target, bool isLight) {
  const int64_t size = loop.shape[-1];
  if (size > (loop.reduced[-1] == 1 ? longestRow : std::max(target, 2 * usualLength))) return target;
  // Whole blocks are stored where they belong, and a ragged tile is copied there.
  const bool splits = loop.shape.size() == 1 && !loop.reduces() && size > usualLength / 2;
  const int64_t grain = isLight ? blockLength : 4 * blockLength;  // Which is what relays take.
  return splits ? size / grain * grain : size;
}

/// Whether an input or a position changes from row to row, but not within one.
bool readsRows(const Loop& loop) {
  for (size_t i = 0; i < loop.levels.size(); ++i) {
    if (loop.levels[i] == Loop::Level::row && loop.stages[i] == 0) return true;
  }
  return false;
}

/// Whether an operand leaps from the end of one step along this axis to the next, or takes a new value for
/// each row there, so a tile would copy it.
bool hasGaps(const Loop& loop, int axis) {
  const auto leaps = [&](const Loop::Access& access) {
    return access.strides[axis] > access.strides[axis + 1] * loop.shape[axis + 1] && access.strides[-1] == 1;
  };
  const auto changes = [&](const Loop::Access& input) {
    return leaps(input) || (isPerRow(loop, input) && input.strides[axis] != 0);
  };
  return std::ranges::any_of(loop.inputs, changes) || std::ranges::any_of(loop.outputs, leaps);
}

/// How much of an axis to take when each step along it brings `pitch` elements: whole blocks, if possible.
int64_t extentOf(int64_t size, int64_t pitch, int64_t wanted) {
  if (size * pitch <= wanted) return size;
  const int64_t grain = blockLength / std::gcd(pitch, blockLength);
  if (grain * pitch > 2 * wanted) return std::max<int64_t>(wanted / pitch, 1);
  return std::min(size, std::max(grain, wanted / pitch / grain * grain));
}

}  // namespace

AxisSet axesOf(const Dims& strides) {
  AxisSet axes = 0;
  for (int axis = 0; axis < strides.size(); ++axis) axes |= strides[axis] != 0 ? 1U << axis : 0;
  return axes;
}

Tiling::Tiling(const Loop& loop) : shape(loop.shape), extents(Dims::filled(shape.size(), 1)) {
  const int64_t transposed = loop.reduces() ? -1 : transposedAxis(loop);
  reducesAlongWidth = loop.reduced[-1] == 1;
  hasPanels = transposed >= 0 && shape.count() > cachedElements;
  descends = descendingTerms(loop);
  isLight = !descends.empty() || isLightLoop(loop);
  const int64_t target = targetLength(loop, isLight);
  const int64_t innermost = transposed >= 0 ? transposedLength : innermostLength(loop, target, isLight);
  bool pastWidth = false;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    const bool inWidth = loop.reduced[axis] == loop.reduced[-1];
    if ((inWidth && pastWidth) || (length >= shortestRun && hasGaps(loop, axis))) break;
    pastWidth = !inWidth;
    const int64_t wanted = length > 1 ? target : innermost;
    extents[axis] = extentOf(shape[axis], length, wanted);
    cutAxis = axis;
    cutPitch = length;
    length *= extents[axis];
    if (inWidth) width = length;
    if (extents[axis] < shape[axis] || 2 * length > target || (hasPanels && 2 * length > transposedLength))
      break;
  }

  Dims tiled;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (extents[axis] == shape[axis]) continue;
    tiled.push_back(axis);
    accumulates = accumulates || loop.reduced[axis] == 1;
  }
  for (const int64_t axis : tiled) {
    const int64_t fastest = tiled.contains(transposed) ? transposed : tiled[-1];
    const bool swept = accumulates ? loop.reduced[axis] == 1 : axis == fastest;
    (swept ? sweptAxes : outerAxes).push_back(axis);
    (swept ? sweepLength : sweeps) *= divideUp(shape[axis], extents[axis]);
  }
  condenses = isLight && accumulates && reducesAlongWidth && width == length;
  compacts = isLight && !accumulates && reducesAlongWidth && cutAxis + 2 == shape.size() && !readsRows(loop);
}

Runs Tiling::runsOf(const Dims& strides) const {
  Runs runs{{}, extents[-1], strides[-1]};
  int outer = shape.size() - 1;
  for (; outer > cutAxis && strides[outer - 1] == runs.length * runs.stride; --outer)
    runs.length *= extents[outer - 1];
  Dims index = Dims::filled(outer, 0);
  for (bool more = true; more; more = trestle::advance(index, extents.slice(0, outer)))
    runs.starts.push_back(dot(index, strides));
  return runs;
}

void Tiling::seek(Dims& origin, const Dims& axes, int64_t number) const {
  for (int i = axes.size() - 1; i >= 0; --i) {
    const int64_t axis = axes[i];
    origin[axis] = 0;
    if (number == 0) continue;  // Dividing takes a twentieth of a small loop's time.
    const int64_t tiles = divideUp(shape[axis], extents[axis]);
    origin[axis] = number % tiles * extents[axis];
    number /= tiles;
  }
}

}  // namespace trestle::cpu
