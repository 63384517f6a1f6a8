#include "tensor/trace.h"

#include <atomic>

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "tensor/tape.h"

namespace trestle {
namespace {

thread_local Tracer* innermost = nullptr;
std::atomic<uint64_t> nextNumber = 1;

const Op boundsOp{
    .name = "bounds",
    .definition = [](const Tensors& in, const Attrs&) -> Tensors {
      const Tensor x = cast(in[0], DType::i64);
      const auto either = [](Scalar least, Scalar greatest) {
        return select(indexAlong(-1), greatest, least);
      };
      return {mapAs({DType::i64, {2}}, either, x.min(), x.max())};
    },
};

[[noreturn]] void throwSealed() {
  throw InputError(
      "the gradient of a compiled function cannot change a tensor or a grad from outside; give withGradient "
      "all its inputs, or call backward inside compile()");
}

}  // namespace

void throwEscaped() {
  throw InputError(
      "this tensor was made inside compile() and has no values; return it, or assign it to one from outside");
}

RangeCheck RangeCheck::of(const Tensor& integers, int64_t low, int64_t high, std::string what) {
  constexpr int64_t few = 1024;
  const bool isQuickToRead = innermost == nullptr && integers.hasValues() && integers.count() <= few;
  return {isQuickToRead ? integers : apply(boundsOp, {integers})[0], low, high, std::move(what)};
}

void RangeCheck::runOrDefer() const {
  if (innermost != nullptr) {
    innermost->checks.push_back(*this);
    return;
  }
  for (const int64_t bound : bounds.toVector<int64_t>()) {
    if (bound < low || bound > high)
      throw InputError("{} is {}, but must be from {} to {}", what, bound, low, high);
  }
}

Tracer::Tracer() : number_(nextNumber++) { innermost = this; }
Tracer::~Tracer() { innermost = nullptr; }
Tracer* Tracer::current() { return innermost; }
Untraced::Untraced() : outer_(std::exchange(innermost, nullptr)) {}
Untraced::~Untraced() { innermost = outer_; }

Tensor Tracer::hold(Context& context, const Tensor& symbol) const {
  return trestle::hold(
      std::make_shared<Storage>(Storage{.context = &context,
                                        .dtype = symbol.dtype(),
                                        .whole = {symbol.shape(), denseStrides(symbol.shape())},
                                        .trace = number_,
                                        .symbol = symbol}));
}

Tracer::Input& Tracer::addInput(const Tensor& x) {
  checkReal(*Held::of(x).storage);
  const SiteScope scope(siteOn(contextOf(x)));
  const Tensor symbol = placeholder(x.type());
  return inputs.emplace_back(symbol, hold(contextOf(x), symbol));
}

Tensor Tracer::addArgument(const Tensor& x) {
  Tensor standIn = addInput(x).standIn;
  if (x.requiresGrad()) {
    const auto leaf = leafOf(standIn.requireGrad());
    leaf->trace = 0;  // It stands for one from outside.
    useOf(*leaf).argument = static_cast<int>(arguments_.size());
  }
  arguments_.push_back(x);
  return standIn;
}

void Tracer::watch(const Tensor& x) {
  const Held& held = Held::of(x);
  const Tensor& root = held.base ? held.base : x;
  if (held.storage->trace != 0 || !isFloat(x.dtype()) || !watched_.insert(root.id()).second) return;
  switches.push_back({[root, step = historyOf(root).step] { return historyOf(root).step == step; }, true});
}

Storage& Tracer::storageOf(const Tensor& x) {
  const std::shared_ptr<Storage>& storage = Held::of(x).storage;
  if (storage->trace == number_) return *storage;
  watch(x);
  if (!captured_.contains(storage.get())) {
    const Tensor whole = trestle::hold(storage);
    addInput(whole).captured = whole;
    captured_[storage.get()] = inputs.size() - 1;
  }
  return *Held::of(inputs[captured_[storage.get()]].standIn).storage;
}

Tensor Tracer::symbolOf(const Tensor& x) {
  const Storage& storage = storageOf(x);
  const SiteScope scope(siteOn(*storage.context));
  return applyViews(storage.symbol, Held::of(x).viewsFrom());
}

void Tracer::write(const Tensor& target, const Tensor& symbol) {
  if (isSealed && isInput(target)) throwSealed();
  Storage& storage = storageOf(target);
  storage.symbol = withViewReplaced(storage.symbol, Held::of(target).viewsFrom(), symbol);
  target.touch();
}

bool Tracer::isInput(const Tensor& x) const {
  const std::shared_ptr<Storage>& storage = Held::of(x).storage;
  return storage->trace != number_ || std::ranges::any_of(inputs, [&](const Input& input) {
           return Held::of(input.standIn).storage == storage;
         });
}

Tracer::GradUse& Tracer::useOf(Leaf& leaf) {
  GradUse*& use = uses_[&leaf];
  if (use == nullptr) use = &gradUses.emplace_back(std::static_pointer_cast<Leaf>(leaf.shared_from_this()));
  if (use->argument >= 0 && !leafOf(arguments_[use->argument]))
    throw InputError("argument {} is not a leaf, so backward() inside compile() cannot go on through it",
                     use->argument);
  return *use;
}

Tensor Tracer::gradOf(Leaf& leaf) {
  GradUse& use = useOf(leaf);
  if (use.isSet || use.existed) return use.value;
  Tensor real;
  {
    const Untraced untraced;
    real = use.argument >= 0 ? arguments_[use.argument].grad() : leaf.grad();
  }
  use.existed = static_cast<bool>(real);
  if (!real) return {};
  Input& input = addInput(real);
  input.gradOf = &use;
  return use.value = input.standIn;
}

void Tracer::setGrad(Leaf& leaf, Tensor value) {
  if (isSealed) throwSealed();
  GradUse& use = useOf(leaf);
  use.isSet = true;
  use.value = std::move(value);
}

}  // namespace trestle
