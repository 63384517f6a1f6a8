#include "contexts/cuda/unfolded.h"

#include <numeric>

#include "contexts/codegen/generator.h"
#include "contexts/codegen/sums.h"
#include "contexts/codegen/writer.h"
#include "graph/ops/conv.h"

namespace trestle::cuda {
namespace {

using codegen::Lookup;

const Dims channelsLast{0, 2, 3, 1};

/// The axes are b, oh, ow, kh, kw, c. Taps past the window's width give zeros.
codegen::Nest unfold(const Call& copy, const Window& window) {
  const Operand& image = copy.inputs[0];
  codegen::Sums sums(copy, {});
  std::vector<Lookup> lookups{{.weights = sums.weights({{4, 1}}), .size = window.size[1]}};
  for (const int i : {0, 1}) {
    lookups.push_back({.weights = sums.weights({{1 + i, window.stride[i]}, {3 + i, window.dilation[i]}}),
                       .offset = -window.padBefore[i],
                       .size = image.shape[2 + i],
                       .stride = image.strides[2 + i]});
  }
  const Scalar pixel = sums.read(0, sums.weights({{0, image.strides[0]}, {5, 1}}), lookups);
  codegen::Nest nest = sums.finish({pixel}, copy.outputs[0]);
  nest.reduced = Dims::filled(nest.shape.size(), 1);
  return nest;
}

/// The axes are kh, kw; b, c, h, w.
codegen::Nest fold(const Call& copy, const Window& window) {
  const Operand& windows = copy.inputs[0];
  codegen::Sums sums(copy, window.size);
  std::vector<Lookup> lookups;
  for (const int i : {0, 1}) {
    lookups.push_back({.weights = sums.weights({{4 + i, 1}, {i, -window.dilation[i]}}),
                       .offset = window.padBefore[i],
                       .divisor = window.stride[i],
                       .exact = true,
                       .size = windows.shape[1 + i],
                       .stride = windows.strides[1 + i]});
  }
  const Dims& strides = windows.strides;
  const Scalar term =
      sums.read(0, sums.weights({{0, strides[3]}, {1, strides[4]}, {2, strides[0]}, {3, 1}}), lookups);
  return sums.finish({sums.reduce(Prim::add, term)}, copy.outputs[0]);
}

Operand& filterOf(Call& call) { return call.op == &conv2dGradFilterOp ? call.outputs[0] : call.inputs[1]; }

/// Moves this part of the call's window into the channels, with room for `width` taps in each row.
std::optional<Unfolded> unfoldPart(Call call, const Window& part, int64_t width,
                                   const codegen::Target& target) {
  if (withoutGroups(call.op) != call.op) return std::nullopt;
  const bool back = call.op == &conv2dGradInputOp;
  Operand& image = (back ? call.outputs : call.inputs)[0];
  const Dims places = part.slide(image.shape);
  const Operand windows =
      Operand::dense({image.dtype, {places[0], places[2], places[3], part.size[0], width, image.shape[1]}});
  const Call copy{call.op, {}, {back ? windows : image}, {back ? image : windows}};
  codegen::Routine routine(copy);
  routine.name = "unfold";
  addStep(routine, back ? fold(copy, part) : unfold(copy, part), target);
  if (routine.workspaceBytes > 0) return std::nullopt;  // A copy is given none.

  Operand& filter = filterOf(call);
  image.shape = places.with(1, part.size[0] * width * image.shape[1]);
  filter.shape = {filter.shape[0], image.shape[1], filter.shape[2] / part.size[0], 1};
  for (Operand* operand : {&image, &filter}) operand->require(channelsLast);
  return Unfolded{call, {{back ? 2U : 0U, windows.bytes(), routine}}};
}

}  // namespace

std::optional<Unfolded> Unfolded::wholly(const Call& call, const codegen::Target& target) {
  const Window window = Window::from(call.attrs);
  return unfoldPart(call, window, window.size[1], target);
}

std::optional<Unfolded> Unfolded::byRows(const Call& call, const codegen::Target& target) {
  Call columns = call;
  const Operand filter = filterOf(columns);
  const int64_t grain = 8 / std::gcd<int64_t>(filter.shape[1], 8);
  if (call.op == &conv2dGradInputOp || grain == 1 || filter.shape[3] == 1) return std::nullopt;
  Attrs row = call.attrs;
  for (const auto& [key, none] :
       {std::pair{"size", 1}, {"stride", 1}, {"dilation", 1}, {"pad_before", 0}, {"pad_after", 0}}) {
    row = row.with(key, call.attrs.dims(key).with(0, none));
    columns.attrs = columns.attrs.with(key, call.attrs.dims(key).with(1, none));
  }
  Operand wider = filter;
  wider.shape[3] = roundUp(filter.shape[3], grain);
  wider.require(channelsLast);
  std::optional<Unfolded> unfolded = unfoldPart(columns, Window::from(row), wider.shape[3], target);
  if (!unfolded) return std::nullopt;
  const bool isResult = call.op == &conv2dGradFilterOp;
  unfolded->copies.push_back(
      {isResult ? 2U : 1U, wider.bytes(),
       codegen::generateShift(isResult ? wider : filter, isResult ? filter : wider, {0, 0}, target)});
  return unfolded;
}

}  // namespace trestle::cuda
