#include "tensor/indexing.h"

#include "graph/error.h"
#include "graph/ops/index.h"
#include "graph/ops/math.h"
#include "graph/ops/shape.h"
#include "graph/ops/sort.h"
#include "tensor/create.h"
#include "tensor/positions.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

Tensor sliced(const Tensor& x, int axis, const Slice& range) {
  const int64_t size = x.size(axis);
  if (range.step == 0 || range.step == INT64_MIN)
    throw InputError("a slice cannot have a step of {}", range.step);
  // Going backwards, -1 stands for "before the first".
  const int64_t lowest = range.step > 0 ? 0 : -1;
  const auto place = [&](std::optional<int64_t> given, bool atEnd) {
    if (!given) return atEnd ? size + lowest : lowest;
    return std::clamp(*given < 0 ? *given + size : *given, lowest, size + lowest);
  };
  const int64_t start = place(range.start, range.step < 0);
  const int64_t stop = place(range.stop, range.step > 0);
  if (range.step > 0) return slice(x, axis, start, std::max(start, stop), range.step);
  return slice(flip(x, axis), axis, size - 1 - start, size - 1 - std::min(start, stop), -range.step);
}

/// How many axes it uses up.
int axesOf(const Index& index) {
  if (const auto* tensor = std::get_if<Tensor>(&index.value))
    return tensor->dtype() == DType::boolean ? tensor->rank() : 1;
  return std::holds_alternative<int64_t>(index.value) || std::holds_alternative<Slice>(index.value) ? 1 : 0;
}

/// The view that the plain indices give, and what the tensors among them choose from it.
class Picks {
 public:
  Picks(const Tensor& x, std::span<const Index> indices) : view(x) {
    int used = 0;
    for (const Index& index : indices) used += axesOf(index);
    if (used > x.rank())
      throw InputError("{} has {} axes, but the indices are for {}", toString(x.type()), x.rank(), used);
    int axis = 0;
    int spare = x.rank() - used;
    for (const Index& index : indices) {
      if (const auto* position = std::get_if<int64_t>(&index.value)) {
        const int64_t size = view.size(axis);
        if (*position < -size || *position >= size)
          throw InputError("an index is {}, but must be from {} to {}", *position, -size, size - 1);
        const int64_t place = *position < 0 ? *position + size : *position;
        view = squeeze(slice(view, axis, place, place + 1), axis);
      } else if (const auto* range = std::get_if<Slice>(&index.value)) {
        view = sliced(view, axis++, *range);
      } else if (const auto* tensor = std::get_if<Tensor>(&index.value)) {
        axis = pick(axis, *tensor);
      } else if (std::holds_alternative<NewAxis>(index.value)) {
        view = unsqueeze(view, axis++);
      } else {
        if (spare < 0) throw InputError("there can be only one ellipsis among the indices");
        axis += std::exchange(spare, -1);
      }
    }
    if (!tensors_.empty()) gatherAxes();
  }

  bool isView() const { return tensors_.empty(); }

  Tensor read() const {
    const Tensor positions = flatPositions(Report::whenRead);
    return reshape(gather(merged({count_}), reshape(positions, {positions.count()}), first_),
                   shapeWith(positions.shape()));
  }

  void write(const Term& value) const {
    const Tensor& only = tensors_[0];
    if (tensors_.size() == 1 && only.dtype() == DType::boolean &&
        (value.tensor == nullptr || value.tensor->count() == 1)) {
      Dims shape = only.shape();
      while (first_ + shape.size() < view.rank()) shape.push_back(1);
      view.assign(where(reshape(only, shape), reshape(valuesOf(value), {}), view));
      return;
    }
    const Tensor positions = flatPositions(Report::now);
    const Tensor values =
        reshape(expand(valuesOf(value), shapeWith(positions.shape())), shapeWith({positions.count()}));
    view.assign(reshape(put(merged({count_}), reshape(positions, {positions.count()}), values, first_),
                        view.shape()));
  }

  Tensor view;

 private:
  /// Returns the next axis.
  int pick(int axis, Tensor index) {
    if (isFloat(index.dtype()))
      throw InputError("an index must be integers or bool, not {}", toString(index.dtype()));
    if (index.hasValues() && view.hasValues()) index = index.on(view.engine());
    const int count = axesOf(index);
    const Dims shape = view.shape().slice(axis, axis + count);
    if (index.dtype() == DType::boolean && index.shape() != shape)
      throw InputError("a mask of {} does not fit the axes {}", toString(index.shape()), toString(shape));
    if (tensors_.empty()) first_ = axis;
    tensors_.push_back(index);
    sizes_.push_back(shape.count());
    for (int i = 0; i < count; ++i) axes_.push_back(axis + i);
    return axis + count;
  }

  /// Axes that are apart go to the front, as in NumPy.
  void gatherAxes() {
    count_ = sizes_.count();
    if (axes_.empty() || axes_[-1] - axes_[0] + 1 == axes_.size()) return;
    Dims order = axes_;
    for (const int64_t axis : allAxes(view.rank())) {
      if (!axes_.contains(axis)) order.push_back(axis);
    }
    view = permute(view, order);
    first_ = 0;
  }

  /// The view's shape, with these in place of the axes that are picked from.
  Dims shapeWith(const Dims& middle) const {
    Dims shape = view.shape().slice(0, first_);
    for (const int64_t size : middle) shape.push_back(size);
    for (int axis = first_ + axes_.size(); axis < view.rank(); ++axis) shape.push_back(view.size(axis));
    return shape;
  }
  Tensor merged(const Dims& middle) const { return reshape(view, shapeWith(middle)); }

  Tensor flatPositions(Report report) const {
    if (tensors_.size() == 1 && tensors_[0].dtype() == DType::boolean) return nonzero(tensors_[0]);
    Tensors positions = tensors_;
    for (Tensor& index : positions) {
      if (index.dtype() == DType::boolean) index = nonzero(index);
    }
    return flattenPositions(std::move(positions), sizes_, report);
  }

  Tensor valuesOf(const Term& value) const {
    if (value.tensor != nullptr) return cast(*value.tensor, view.dtype());
    const Beside beside(view);
    return full(Dims{}, value, view.dtype());
  }

  Tensors tensors_;
  /// For each of those, how many elements it chooses from; and their product.
  Dims sizes_;
  int64_t count_ = 1;
  Dims axes_;
  int first_ = 0;
};

}  // namespace

Selection subscript(const Tensor& x, std::span<const Index> indices) {
  Picks picks(x, indices);
  return picks.isView() ? Selection(std::move(picks.view))
                        : Selection(picks.read(), x, {indices.begin(), indices.end()});
}

Selection Tensor::operator[](const Index& index) const { return subscript(*this, {&index, 1}); }
Selection Tensor::operator[](std::initializer_list<Index> indices) const { return subscript(*this, indices); }

void assign(const Tensor& x, const std::vector<Index>& indices, const Term& value) {
  const Picks picks(x, indices);
  if (picks.isView()) {
    picks.view.assign(value);
  } else {
    picks.write(value);
  }
}

void Selection::operator=(const Term& value) && {  // NOLINT(*-unconventional-assign-operator, *-signature)
  if (target_) {
    trestle::assign(target_, indices_, value);
  } else {
    Tensor::assign(value);
  }
}

void Selection::assign(const Term& value) const& { Tensor::assign(value); }

void Selection::writeBack() const {
  if (target_) trestle::assign(target_, indices_, *this);
}

void Selection::operator+=(const Term& y) && {
  trestle::operator+=(*this, y);
  writeBack();
}
void Selection::operator-=(const Term& y) && {
  trestle::operator-=(*this, y);
  writeBack();
}
void Selection::operator*=(const Term& y) && {
  trestle::operator*=(*this, y);
  writeBack();
}
void Selection::operator/=(const Term& y) && {
  trestle::operator/=(*this, y);
  writeBack();
}

Tensor nonzero(const Tensor& x) {
  if (!x.hasValues() || Tracer::current() != nullptr)
    throw InputError("how much a mask selects is not known while tracing; use where(), or select outside");
  const Tensor flags = contiguous(reshape(cast(x, DType::boolean), {x.count()}));
  // The host has to wait for the count anyway, and the op's definition is a sort.
  Call probe{&nonzeroOp, {}, {Operand::dense({DType::u8, {1}})}, {Operand::dense({DType::i64, {1}})}};
  if (!contextOf(x).factory.claim(probe)) return nonzero(flags.on("cpu")).on(x.engine());
  const Beside beside(x);
  const Tensor bytes = wrap(DType::u8, flags.data(), flags.shape());
  return apply(nonzeroOp, {bytes}, {{"count", bytes.sum().item<int64_t>()}})[0];
}

}  // namespace trestle
