// Finds the Function for an op on these operands.
#include <unordered_map>

#include "graph/error.h"
#include "graph/per_thread.h"
#include "tensor/function.h"

namespace trestle {
namespace {

/// All that a Function depends on, as numbers: text would cost more than a small op does.
class Signature {
 public:
  void clear() {
    words_.clear();
    hash_ = 0;
  }
  void add(int64_t word) {
    words_.push_back(word);
    hash_ = (hash_ * 1000003) + word;  // The library's hash of the bytes took a twelfth of a small op's time.
  }
  void add(double real) { add(std::bit_cast<int64_t>(real)); }
  void add(const void* address) { add(static_cast<int64_t>(reinterpret_cast<intptr_t>(address))); }
  void add(const Dims& dims, int64_t tag = 0) {
    add((tag << 4) + dims.size());
    for (const int64_t size : dims) add(size);
  }
  void add(const TensorType& type) { add(type.shape, static_cast<int64_t>(type.dtype)); }
  /// The function keeps the subgraph alive, so its address is not used again.
  void add(const std::shared_ptr<const Subgraph>& graph) { add(graph.get()); }
  void add(const std::shared_ptr<const Expr>& expr) {
    add(std::ssize(expr->code));
    for (const Instr& instr : expr->code) {
      add((int64_t{instr.args[0]} << 16) + (static_cast<int64_t>(instr.prim) << 8) +
          static_cast<int64_t>(instr.type));
      if (instr.prim > Prim::reduce) {
        add((int64_t{instr.args[1]} << 32) + instr.args[2]);
      } else if (instr.prim == Prim::constant && isFloat(instr.type)) {
        add(instr.immediate.real);
      } else {
        add(instr.immediate.integer);
      }
    }
    for (const int result : expr->results) add(int64_t{result});
    for (const Dims& weights : expr->positions) add(weights);
  }

  bool operator==(const Signature&) const = default;
  struct Hash {
    size_t operator()(const Signature& signature) const { return signature.hash_; }
  };

 private:
  std::vector<int64_t> words_;
  size_t hash_ = 0;
};

Context& commonContext(Arguments inputs) {
  if (inputs.empty()) return currentContext();
  Context& context = contextOf(inputs[0]);
  for (const Tensor& x : inputs) {
    if (&contextOf(x) != &context)
      throw InputError("one operand is on '{}' and another on '{}'; move one with on(\"{}\")", context.name,
                       x.engine(), context.name);
  }
  return context;
}

}  // namespace

std::shared_ptr<Function>& cachedFunction(const void* tag, Arguments inputs, const Attrs& attrs,
                                          std::span<const TensorType> types) {
  struct Cache {
    Signature signature;
    std::unordered_map<Signature, std::shared_ptr<Function>, Signature::Hash> functions;
  };
  auto& cache = perThread<Cache>();
  auto& [signature, functions] = cache;
  signature.clear();
  signature.add(tag);
  signature.add(&commonContext(inputs));
  signature.add((std::ssize(inputs) << 8) + static_cast<int64_t>(SiteScope::current()->productType));
  for (const Tensor& x : inputs) signature.add(x.type());
  for (const auto& [name, value] : attrs.entries()) {
    signature.add(static_cast<int64_t>(std::hash<std::string>()(name) + value.index()));
    std::visit([&](const auto& setting) { cache.signature.add(setting); }, value);
  }
  for (const TensorType& type : types) signature.add(type);
  constexpr size_t mostFunctions = 4096;
  if (functions.size() == mostFunctions) functions.clear();
  return functions[signature];
}

Tensors runNow(const Op& op, Arguments inputs, const Attrs& attrs, std::span<const TensorType> types) {
  if (op.view != nullptr && !types.empty()) return {viewNow(op, inputs[0], attrs, types[0].shape)};
  std::shared_ptr<Function> function = cachedFunction(&op, inputs, attrs, types);
  if (!function) {
    Context& context = commonContext(inputs);
    {
      const SiteScope scope(siteOn(context));
      const Tensors standIns = placeholdersFor(inputs);
      const Tensors outputs = types.empty() ? apply(op, standIns, attrs)
                                            : makeNode(op, standIns, attrs, {types.begin(), types.end()});
      function = std::make_shared<Function>(context, Subgraph{standIns, outputs});
    }
    cachedFunction(&op, inputs, attrs, types) = function;
  }
  return function->call(inputs);
}

}  // namespace trestle
