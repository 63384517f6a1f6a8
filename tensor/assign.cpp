// Changing a tensor in place.
#include "graph/error.h"
#include "graph/ops/shape.h"
#include "tensor/create.h"
#include "tensor/function.h"
#include "tensor/indexing.h"
#include "tensor/tape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

using Combine = Scalar (*)(Scalar old, Scalar given);
Scalar replace(Scalar /*old*/, Scalar given) { return given; }

/// A write through some views of a base. Its inputs are the base as it was, and the value.
class WriteStep final : public Step {
 public:
  WriteStep(const Tensor& target, const Tensor& base, const Tensor& value)
      : Step(Tensors{base, value}, 1),
        last_(Held::of(target).view),
        views_(Held::of(target).viewsFrom(Held::of(base).view.get())),
        strides_(base.strides()) {}

  Tensors propagate(const Tensors& upstream, const std::vector<bool>& wanted) override {
    const Tensor& gradient = upstream[0];
    if (views_.empty()) return {{}, gradient};
    Tensors found{{}, wanted[1] ? applyViews(gradient, views_) : Tensor()};
    if (!wanted[0]) return found;
    // With the base's strides, each of the views is a view again, and not a copy.
    found[0] = allocate(contextOf(gradient), gradient.type(), strides_);
    found[0].assign(gradient);
    applyViews(found[0], views_).assign(0);
    return found;
  }

 private:
  std::shared_ptr<View> last_;
  Views views_;
  Dims strides_;
};

void checkWritable(const Tensor& target, const Term& value) {
  for (int axis = 0; axis < target.rank(); ++axis) {
    if (target.strides()[axis] == 0 && target.size(axis) > 1 && target.count() > 0)
      throw InputError(
          "an expanded tensor cannot be written to, as its elements share memory; copy it first");
  }
  if (value.tensor != nullptr && value.tensor->shape() != target.shape() &&
      broadcastShapes(target.shape(), value.tensor->shape()) != target.shape()) {
    throw InputError("{} cannot be written to {}", toString(value.tensor->shape()), toString(target.shape()));
  }
}

Tensor tensorOf(const Term& value, const Tensor& target) {
  if (value.tensor != nullptr) return *value.tensor;
  if (isFloat(target.dtype())) return numberBeside(target, value.number, computeType(target.dtype()));
  const bool testsFloat = target.dtype() == DType::boolean && isFloat(value.dtype);
  return numberBeside(target, testsFloat ? Number{.integer = value.number.real != 0 ? 1 : 0} : value.number,
                      DType::i64);
}

Tensor combined(const Tensor& old, const Tensor& given, Combine combine) {
  const DType compute = computeType(combine == replace ? given.dtype() : promote(old.dtype(), given.dtype()));
  return mapAs(
      old.type(), [&](Scalar a, Scalar b) { return combine(a.to(compute), b.to(compute)); }, old, given);
}

/// Changes the values, and not the history.
void write(const Tensor& target, const Tensor& value, Combine combine) {
  const NoGrad noGrad;
  const Held& held = Held::of(target);
  Context& context = contextOf(target);
  const void* tag = reinterpret_cast<const void*>(combine);
  const std::array arguments{target,
                             Tracer::current() == nullptr && overlap(target, value) ? copy(value) : value};
  std::shared_ptr<Function> function = cachedFunction(tag, arguments, {});
  if (Tracer* trace = Tracer::current()) {
    const SiteScope scope(siteOn(context));
    trace->write(target, combined(trace->symbolOf(target), trace->symbolOf(value), combine));
  } else if (isPacked(target.dtype()) && held.view) {
    const Tensor whole = hold(held.storage);
    const Tensor wide = contiguous(cast(whole, arithmeticType(target.dtype())));
    const Tensor part = applyViews(wide, held.viewsFrom());
    part.assign(cast(combined(target, value, combine), wide.dtype()));
    whole.assign(wide);
  } else {
    if (!function) {
      const SiteScope scope(siteOn(context));
      const Tensors in = placeholdersFor(arguments);
      function = std::make_shared<Function>(context, Subgraph{in, {combined(in[0], in[1], combine)}},
                                            std::vector<size_t>{0});
      cachedFunction(tag, arguments, {}) = function;
    }
    function->run(arguments);
  }
}

void change(const Tensor& target, const Term& given, Combine combine) {
  checkWritable(target, given);
  if (combine != replace && isFloat(given.dtype) && !isFloat(target.dtype()))
    throw InputError("a float result cannot be stored in {}; cast it, or assign to a new tensor",
                     toString(target.dtype()));
  Tensor value = tensorOf(given, target);
  if (!isRecording() || !isFloat(target.dtype()) || !(target.requiresGrad() || value.requiresGrad())) {
    write(target, value, combine);
    return;
  }
  const Tensor base = Held::of(target).base ? Held::of(target).base : target;
  if (leafOf(base))
    throw InputError("a leaf that requires a gradient can be changed in place only under NoGrad");
  if (Tracer::current() != nullptr && Tracer::current()->isInput(target))
    throw InputError("compile() cannot follow a gradient into a tensor from outside; change it under NoGrad");
  // The gradient of a product reads the old values, which are about to go.
  value = combine == replace ? cast(expand(value, target.shape()), target.dtype())
                             : combined(copy(target), value, combine);
  const auto step = std::make_shared<WriteStep>(target, base, value);
  write(target, value, replace);
  Held::of(base).history = {step};
}

}  // namespace

void Tensor::assign(const Term& value) const { change(*this, value, replace); }

void operator+=(const Tensor& x, const Term& y) { change(x, y, operator+); }
void operator-=(const Tensor& x, const Term& y) { change(x, y, operator-); }
void operator*=(const Tensor& x, const Term& y) { change(x, y, operator*); }

void operator/=(const Tensor& x, const Term& y) {
  if (!isFloat(x.dtype()))
    throw InputError("a quotient cannot be stored in {}; cast it first", toString(x.dtype()));
  change(x, y, operator/);
}

}  // namespace trestle
