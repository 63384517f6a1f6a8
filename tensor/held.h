// What is behind a tensor that has values: memory, a view of it, and a history. Not for users.
#pragma once

#include "engine/pool.h"
#include "graph/eager.h"

namespace trestle {

class Step;

/// Where elements lie in a Storage, counted in elements.
struct Placement {
  Dims shape;
  Dims strides;
  int64_t offset = 0;
};

/// A tensor as it was made. Its views share it.
struct Storage {
  Context* context = nullptr;
  DType dtype = DType::f32;
  Placement whole;
  std::byte* data = nullptr;
  /// Grows with every change.
  uint64_t version = 0;
  /// What keeps `data` alive: one of these, or the user.
  Pooled memory;
  std::shared_ptr<void> owner;
  /// One that was made while compile() traced has the number of that trace, and a graph instead of memory.
  uint64_t trace = 0;
  Tensor symbol;
};

/// A view op on a Storage or on another view. Kernels need only the placement, but gradients and traces
/// follow the ops.
struct View {
  View(std::shared_ptr<View> parent, const Op* op, Attrs attrs, const Placement& placement)
      : parent(std::move(parent)), op(op), attrs(std::move(attrs)), placement(placement) {}
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View();

  std::shared_ptr<View> parent;
  const Op* op;
  Attrs attrs;
  Placement placement;
  /// Whether a compiled function has taken gradients past it.
  bool wasCaptured = false;

  /// Its step on the tape, while some graph has it: outside a trace, and inside one.
  std::array<std::weak_ptr<Step>, 2> steps;
};
using Views = std::vector<const View*>;

/// One output of a step on the tape. With no step: no gradient is needed.
struct Edge {
  std::shared_ptr<Step> step;
  int output = 0;
};

struct Held : Node {
  /// Throws unless it has values.
  static Held& of(const Tensor& x) {
    if (!x.hasValues()) throwNoValues();
    return const_cast<Held&>(static_cast<const Held&>(*x.node_));  // NOLINT(*-cast*): never made const.
  }
  /// Whether nothing else can see its memory.
  static bool isAlone(const Tensor& x) { return x.node_.use_count() == 1 && of(x).storage.use_count() == 1; }

  Held(std::shared_ptr<Storage> storage, std::shared_ptr<View> view);

  const Placement& placement() const { return view ? view->placement : storage->whole; }
  /// The views that lead to it, outermost first: from its storage, or from one of them.
  Views viewsFrom(const View* start = nullptr) const;

  const std::shared_ptr<Storage> storage;
  /// Null if it is the whole storage.
  const std::shared_ptr<View> view;
  /// For a view that gradients flow through: the tensor that they flow to, which has no base itself.
  Tensor base;
  /// Unused with a base: see historyOf.
  Edge history;

 private:
  [[noreturn]] static void throwNoValues();
};

/// With no history.
Tensor hold(std::shared_ptr<Storage> storage, std::shared_ptr<View> view = nullptr);
/// With unset elements; or with no memory, while tracing.
Tensor allocate(Context& context, const TensorType& type, const Dims& strides);
/// From row-major host memory. It is real even while tracing.
Tensor upload(Context& context, const TensorType& type, const void* values);
/// See numberBeside.
Tensor number(Context& context, Number value, DType dtype);
/// The same as a constant of the graph that is being recorded.
Tensor recordedNumber(Number value, DType dtype);

inline Context& contextOf(const Tensor& x) { return *Held::of(x).storage->context; }
/// That of the current site.
Context& currentContext();
/// The site for recording ops that will run on `context`.
Site siteOn(const Context& context);

/// The same views of another tensor, which may be symbolic.
Tensor applyViews(Tensor x, const Views& views);
/// `whole`, with what the views show of it replaced by `value`.
Tensor withViewReplaced(const Tensor& whole, const Views& views, Tensor value);
/// The gradient of a view's input, whose type this is, from that of its output.
Tensor viewGradient(const View& view, const TensorType& input, const Tensor& upstream);

}  // namespace trestle
