// Views: making them, and following them forwards and backwards.
#include <ranges>

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "tensor/create.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

/// `whole` with every element of the slice replaced.
Tensor withSliceReplaced(const Tensor& whole, const View& view, const Tensor& value) {
  const auto axis = static_cast<int>(view.attrs.integer("axis"));
  const auto start = static_cast<double>(view.attrs.integer("start"));
  const auto step = static_cast<double>(view.attrs.integer("step"));
  const auto isInside = [&](Scalar place) {
    const Scalar past = place - start;
    return (past >= 0) & (past < step * static_cast<double>(value.size(axis))) & equal(past % step, 0);
  };
  const Tensor sources =
      mapAs({DType::i64, {whole.size(axis)}}, [&] { return (position({1}) - start) / step; });
  const auto choose = [&](Scalar old, Scalar fresh) {
    return select(isInside(indexAlong(axis - whole.rank())), fresh, old);
  };
  return mapAs(whole.type(), choose, whole, gather(value, sources, axis));
}

Tensor applyView(const Tensor& x, const View& view) {
  return makeNode(*view.op, {x}, view.attrs, {{x.dtype(), view.placement.shape}})[0];
}

}  // namespace

View::~View() {
  // Left to recurse, a long chain overflows the stack.
  while (parent.use_count() == 1) parent = std::exchange(parent->parent, nullptr);
}

Views Held::viewsFrom(const View* start) const {
  Views views;
  for (const View* link = view.get(); link != start; link = link->parent.get()) views.push_back(link);
  std::ranges::reverse(views);
  return views;
}

Tensor viewNow(const Op& op, const Tensor& x, Attrs attrs, const Dims& shape) {
  const Held& source = Held::of(x);
  const Placement& from = source.placement();
  const std::optional<ViewLayout> layout = op.view(from.shape, from.strides, attrs);
  if (!layout) return viewNow(op, contiguous(x), std::move(attrs), shape);
  const Placement placement{shape, layout->strides, from.offset + layout->offset};
  Tensor y = hold(source.storage, std::make_shared<View>(source.view, &op, std::move(attrs), placement));
  if (isRecording() || !x.requiresGrad()) Held::of(y).base = source.base ? source.base : x;
  return y;
}

Tensor applyViews(Tensor x, const Views& views) {
  for (const View* view : views) x = applyView(x, *view);
  return x;
}

Tensor withViewReplaced(const Tensor& whole, const Views& views, Tensor value) {
  Tensors inputs{whole};
  for (const View* view : views) inputs.push_back(applyView(inputs.back(), *view));
  for (size_t i = views.size(); i-- > 0;) {
    if (inputs[i + 1].count() > inputs[i].count())
      throw InputError("compile() cannot write through an expanded tensor; write to the original");
    // The others only rearrange, so their gradient is their inverse.
    value = views[i]->op == &sliceOp ? withSliceReplaced(inputs[i], *views[i], value)
                                     : viewGradient(*views[i], inputs[i].type(), value);
  }
  return value;
}

Tensor viewGradient(const View& view, const TensorType& input, const Tensor& upstream) {
  const Beside beside(upstream);
  if (view.op != &sliceOp || Tracer::current() != nullptr)
    return view.op->gradient({{placeholder(input)}, view.attrs, {}, {upstream}, {true}})[0];
  // The op's own gradient would need a kernel for each place that a slice starts at.
  Tensor gradient = zeros(input.shape, input.dtype);
  applyView(gradient, view).assign(upstream);
  return gradient;
}

}  // namespace trestle
