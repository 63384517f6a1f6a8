// Memory, and moving values into it and out of it.
#include "tensor/held.h"

#include <map>

#include "engine/engine.h"
#include "engine/queue.h"
#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/per_thread.h"
#include "tensor/autograd.h"
#include "tensor/create.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

Tensor allocateReal(Context& context, const TensorType& type, const Dims& strides) {
  auto storage = std::make_shared<Storage>(&context, type.dtype, Placement{type.shape, strides});
  for (int axis = 0; axis < strides.size(); ++axis) {
    if (strides[axis] < 0) storage->whole.offset -= strides[axis] * (type.shape[axis] - 1);
  }
  storage->memory = Pooled(context, byteSize(type.dtype, extent(type.shape, strides)));
  storage->data = storage->memory.data();
  return hold(std::move(storage));
}

void checkNotTracing() {
  if (Tracer::current() != nullptr)
    throw InputError(
        "values cannot be read inside compile(), where nothing has run yet; return the tensor instead");
}

/// x lies without gaps from its first element on.
void download(const Tensor& x, void* to) {
  Queue::of(contextOf(x))->download(to, x.data(), x.type().bytes());
}

std::shared_ptr<const Site> siteBeside(const Tensor& x) {
  const std::shared_ptr<const Site>& current = SiteScope::current();
  const bool isThere = !x.hasValues() || (current->layer.empty() && current->engine == contextOf(x).name);
  return isThere ? current : std::make_shared<const Site>(siteOn(contextOf(x)));
}

}  // namespace

Held::Held(std::shared_ptr<Storage> storage, std::shared_ptr<View> view)
    : Node(nullptr, {}, {}, {{storage->dtype, (view ? view->placement : storage->whole).shape}}),
      storage(std::move(storage)),
      view(std::move(view)) {
  held = true;
}

void Held::throwNoValues() {
  throw InputError("this tensor has no values: it comes from a placeholder or from a model's variable");
}

Tensor hold(std::shared_ptr<Storage> storage, std::shared_ptr<View> view) {
  return {std::make_shared<Held>(std::move(storage), std::move(view)), 0};
}

Tensor allocate(Context& context, const TensorType& type, const Dims& strides) {
  if (Tracer::current() == nullptr) return allocateReal(context, type, strides);
  const SiteScope scope(siteOn(context));
  Tensor x = Tracer::current()->hold(context, full(type, 0));
  Held::of(x).storage->whole.strides = strides;
  return x;
}

Tensor upload(Context& context, const TensorType& type, const void* values) {
  Tensor x = allocateReal(context, type, denseStrides(type.shape));
  const auto& queue = Queue::of(context);
  const std::scoped_lock lock(queue->mutex);
  if (x.count() > 0) queue->stream->upload(Held::of(x).storage->data, values, type.bytes());
  return x;
}

Tensor recordedNumber(Number value, DType dtype) {
  return mapAs({dtype, {}}, [&] { return ExprBuilder::current().constant(value, dtype); });
}

Tensor number(Context& context, Number value, DType dtype) {
  if (Tracer* trace = Tracer::current()) {
    const SiteScope scope(siteOn(context));
    return trace->hold(context, recordedNumber(value, dtype));
  }
  constexpr size_t mostNumbers = 1024;
  struct Numbers : std::map<std::tuple<int64_t, DType, Context*>, Tensor> {};
  auto& known = perThread<Numbers>();
  if (known.size() == mostNumbers) known.clear();
  Tensor& x = known[{isFloat(dtype) ? std::bit_cast<int64_t>(value.real) : value.integer, dtype, &context}];
  if (x) return x;
  return x = visit(dtype, [&]<class T>(T) {
           const T element = isFloat(dtype) ? convert<T>(value.real) : convert<T>(value.integer);
           return upload(context, {dtype, {}}, &element);
         });
}

Tensor numberBeside(const Tensor& neighbour, Number value, DType dtype) {
  return number(contextOf(neighbour), value, dtype);
}

Context& currentContext() {
  thread_local Context* last = nullptr;
  const std::string& name = SiteScope::current()->engine;
  if (last == nullptr || last->name != name) last = &Engine::Global().getRegisteredContext(name);
  return *last;
}

Site siteOn(const Context& context) { return {"", context.name, SiteScope::current()->productType}; }
Beside::Beside(const Tensor& neighbour) : SiteScope(siteBeside(neighbour), neighbour.hasValues()) {}

std::vector<std::byte> bytesOf(const Tensor& x) {
  checkNotTracing();
  const NoGrad noGrad;
  std::vector<std::byte> bytes(x.type().bytes());
  download(isPacked(x.dtype()) ? copy(x) : contiguous(x), bytes.data());
  return bytes;
}

void Tensor::read(DType dtype, void* values) const {
  checkNotTracing();
  const NoGrad noGrad;
  Tensor x = *this;
  if (isEncoded(x.dtype()) && x.dtype() != DType::boolean) x = cast(x, arithmeticType(x.dtype()));
  if (dtype == DType::boolean) x = cast(x, dtype);
  const Dims dense = denseStrides(shape());
  if (contextOf(x).isHost()) {
    copyStrided(shape(), dtype, values, dense, x.dtype(), x.data(), x.strides());
  } else if (x.dtype() == dtype) {
    download(contiguous(x), values);
  } else {
    copyStrided(shape(), dtype, values, dense, x.dtype(), bytesOf(x).data(), dense);
  }
}

void Tensor::readOne(DType dtype, void* value) const {
  if (count() != 1)
    throw InputError("{} is not a single value; reduce it first, or use toVector", toString(type()));
  read(dtype, value);
}

const std::string& Tensor::engine() const { return contextOf(*this).name; }
const Dims& Tensor::strides() const { return Held::of(*this).placement().strides; }
void Tensor::touch() const { ++Held::of(*this).storage->version; }

void* Tensor::data() const {
  checkNotTracing();
  const Held& held = Held::of(*this);
  checkReal(*held.storage);
  if (isPacked(dtype()) && held.view)
    throw InputError("a view of {} has no address; copy it first", toString(dtype()));
  return count() == 0 ? nullptr : held.storage->data + byteSize(dtype(), held.placement().offset);
}

Tensor Tensor::on(const std::string& engine) const {
  Context& to = Engine::Global().getRegisteredContext(engine);
  Context& from = contextOf(*this);
  if (&to == &from) return *this;
  if (Tracer::current() != nullptr)
    throw InputError("a tensor cannot change engines inside compile(); move it first");
  const auto send = [&](const Tensors& x) -> Tensors {
    if (!from.isHost() || isPacked(dtype())) return {upload(to, type(), bytesOf(x[0]).data())};
    return {upload(to, type(), contiguous(x[0]).data())};
  };
  const auto sendBack = [name = from.name](const Gradient& given) -> Tensors {
    return {given.upstream[0].on(name)};
  };
  return withGradient({*this}, send, sendBack, Saves::nothing)[0];
}

}  // namespace trestle
