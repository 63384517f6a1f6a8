// Every eager op is a call to a Function, and so is its gradient. Not for users.
#pragma once

#include "engine/executable.h"
#include "tensor/held.h"

namespace trestle {

using Arguments = std::span<const Tensor>;

/// A graph on one engine, planned once for each layout that its arguments come in.
class Function : public std::enable_shared_from_this<Function> {
 public:
  /// The graph's last outputs are not returned: they replace the values of the inputs listed in `changed`.
  Function(Context& context, Subgraph graph, std::vector<size_t> changed = {});

  /// Ignores gradients. While compile() traces, this adds its graph to that one instead.
  Tensors run(Arguments arguments);
  /// Runs, and puts a step on the tape if a gradient may be needed.
  Tensors call(Arguments arguments);

  /// Its operands are numbered: the inputs, the outputs, and then the gradients of the outputs.
  struct Derivative {
    /// Null if there is nothing to compute. It takes the operands in `reads`.
    std::shared_ptr<Function> function;
    std::vector<size_t> reads;
    /// The gradient of an input is some views of an operand, or of an output of `function`, numbered after
    /// them.
    struct Route {
      size_t input;
      size_t source;
      Tensors views;
    };
    std::vector<Route> routes;
  };
  /// `flags` has a letter for each input and then each output: 'y' if its gradient is wanted, or given.
  const Derivative& derivative(const std::string& flags);

 private:
  Executable& executableFor(Arguments arguments);
  Program programFor(Arguments arguments) const;
  Derivative differentiate(const std::string& flags) const;

  std::shared_ptr<Queue> queue_;
  Subgraph graph_;
  std::vector<size_t> changed_;
  /// The order in which an Executable takes the inputs.
  std::vector<size_t> order_;
  // The queue's mutex guards the rest.
  std::vector<std::pair<std::vector<int64_t>, std::unique_ptr<Executable>>> executables_;
  std::map<std::string, Derivative> derivatives_;
  std::vector<int64_t> layouts_;
  std::vector<std::byte*> addresses_;
};

/// This thread's function for a `tag`, on operands of these types and with these settings; null the first
/// time. The reference lasts until the next call. Throws if the operands are on different engines.
std::shared_ptr<Function>& cachedFunction(const void* tag, Arguments inputs, const Attrs& attrs,
                                          std::span<const TensorType> types = {});

/// The values inside `forward` that `backward` reads, and that are better kept than computed again.
Tensors residuals(const Tensors& forward, const Tensors& backward);
/// The graph of `outputs`, cut at the `cuts`: each that is still read becomes an input, and is listed in
/// `reads`.
Subgraph cutAt(const Tensors& outputs, const Tensors& cuts, std::vector<size_t>& reads);
/// Whether writing one may change the other.
bool overlap(const Tensor& a, const Tensor& b);

}  // namespace trestle
