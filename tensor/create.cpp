#include "tensor/create.h"

#include "engine/engine.h"
#include "engine/queue.h"
#include "graph/error.h"
#include "graph/ops/shape.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

void checkNumber(std::string_view function, const Term& term) {
  if (term.tensor != nullptr) throw InputError("{} takes numbers, not a tensor", function);
}

/// As an operand, so that one kernel serves every value; in a layer, as a constant.
Tensor numberFor(Number value, DType dtype) {
  return SiteScope::isEager() ? number(currentContext(), value, dtype) : recordedNumber(value, dtype);
}

const Op zerosFromOp{
    .name = "zeros_from",
    .definition = [](const Tensors&, const Attrs& attrs) -> Tensors {
      return {full({static_cast<DType>(attrs.integer("dtype")), attrs.dims("shape")}, 0)};
    },
};

/// Inputs: the start and the step. As an op, its formula is recorded only when a plan is made.
const Op arangeOp{
    .name = "arange",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const auto formula = [](Scalar start, Scalar step) { return start + position({1}) * step; };
      return {
          mapAs({static_cast<DType>(attrs.integer("dtype")), attrs.dims("shape")}, formula, in[0], in[1])};
    },
};

}  // namespace

EngineScope::EngineScope(const std::string& engine, DType productType)
    : SiteScope(std::make_shared<const Site>(
                    Site{"", Engine::Global().getRegisteredContext(engine).name, productType}),
                true) {}

Tensor empty(const Dims& shape, DType dtype) {
  shape.count();  // Throws if a size is negative, or they would overflow.
  return allocate(currentContext(), {dtype, shape}, denseStrides(shape));
}

Tensor zeros(const Dims& shape, DType dtype) { return full(shape, 0, dtype); }
Tensor ones(const Dims& shape, DType dtype) { return full(shape, 1, dtype); }

Tensor full(const Dims& shape, const Term& value, std::optional<DType> dtype) {
  checkNumber("full", value);
  const TensorType type{dtype.value_or(value.dtype), shape};
  type.bytes();  // Throws if a size is negative, or they would overflow.
  DType source = isFloat(type.dtype) ? computeType(type.dtype) : DType::i64;
  if (type.dtype == DType::boolean && isFloat(value.dtype)) source = DType::f32;
  return copyAs(numberFor(value.number, source), type);
}

Tensor zerosLike(const Tensor& x) { return fullLike(x, 0); }
Tensor onesLike(const Tensor& x) { return fullLike(x, 1); }

Tensor fullLike(const Tensor& x, const Term& value) {
  const Beside beside(x);
  return full(x.shape(), value, x.dtype());
}

Tensor zerosFrom(const Tensors& operands, const TensorType& type) {
  if (!runsNow(operands)) {
    const SiteScope recording(SiteScope::current());
    return full(type, 0);
  }
  return apply(zerosFromOp, operands,
               {{"dtype", static_cast<int64_t>(type.dtype)}, {"shape", type.shape}})[0];
}

Tensor arange(const Term& start, const Term& stop, const Term& step, std::optional<DType> dtype) {
  for (const Term* term : {&start, &stop, &step}) checkNumber("arange", *term);
  const bool isReal = isFloat(start.dtype) || isFloat(stop.dtype) || isFloat(step.dtype);
  const long double length =
      isReal ? (stop.number.real - start.number.real) / step.number.real
             : (static_cast<long double>(stop.number.integer) - start.number.integer) / step.number.integer;
  if (!(std::abs(length) < 0x1p56))
    throw InputError("arange: steps of {} do not lead from {} to {}", step.number.real, start.number.real,
                     stop.number.real);
  const TensorType type{dtype.value_or(isReal ? DType::f32 : DType::i64),
                        {std::max<int64_t>(std::llround(std::ceil(length)), 0)}};
  const DType precise = currentContext().stores(DType::f64) ? DType::f64 : DType::f32;
  const DType compute = isReal ? precise : DType::i64;
  return makeNode(arangeOp, {numberFor(start.number, compute), numberFor(step.number, compute)},
                  {{"shape", type.shape}, {"dtype", static_cast<int64_t>(type.dtype)}}, {type})[0];
}

Tensor tensor(const Array& values) {
  return tensor(values.dtype(), values.bytes().data(), values.count(), values.shape());
}

Tensor tensor(DType dtype, const void* values, int64_t count, const Dims& shape) {
  const Dims fitted = reshape(placeholder({dtype, {count}}), shape).shape();
  Tensor x = upload(currentContext(), {dtype, fitted}, values);
  // A compiled function must start from these values at each call, whatever it does to them.
  return Tracer::current() != nullptr ? copy(x) : x;
}

Array toArray(const Tensor& x) { return Array(x.type(), bytesOf(x)); }

Tensor wrap(DType dtype, void* data, const Dims& shape, std::optional<Dims> strides,
            std::shared_ptr<void> owner) {
  if (shape.count() > 0 && (data == nullptr || reinterpret_cast<uintptr_t>(data) % byteSize(dtype, 1) != 0))
    throw InputError("wrap: the address is null, or not aligned for {}", toString(dtype));
  if (strides && (strides->size() != shape.size() || isPacked(dtype)))
    throw InputError("wrap: the strides {} do not fit {}", toString(*strides),
                     toString(TensorType{dtype, shape}));
  Context& context = currentContext();
  if (owner && !context.isHost()) {
    // Work on the memory may still be queued when the last tensor goes.
    owner = std::shared_ptr<void>(data, [owner, queue = Queue::of(context)](void*) { queue->drain(); });
  }
  return hold(std::make_shared<Storage>(Storage{.context = &context,
                                                .dtype = dtype,
                                                .whole = {shape, strides.value_or(denseStrides(shape))},
                                                .data = static_cast<std::byte*>(data),
                                                .owner = std::move(owner)}));
}

Tensor contiguous(const Tensor& x) {
  if (!x.hasValues()) return x;
  const Dims dense = denseStrides(x.shape());
  if (sameLayout(x.shape(), x.strides(), dense)) return x;
  Tensor y = allocate(contextOf(x), x.type(), dense);
  y.assign(x);
  return y;
}

}  // namespace trestle
