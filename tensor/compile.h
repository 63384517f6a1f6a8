// Turns eager code into one fused plan.
#pragma once

#include "graph/tensor.h"

namespace trestle {

/// Runs the function's C++ only to trace it, once for each set of argument types, and then runs the plan.
/// Tensors that it captures are read and changed in place at every call. All else that it reads stays as it
/// was when it was traced. One thread calls it at a time.
class Compiled {
 public:
  explicit Compiled(std::function<Tensors(const Tensors&)> function);

  Tensors operator()(const Tensors& arguments) const;
  /// How many plans it keeps: at most 64, the most recently used.
  size_t traces() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

namespace detail {

template <class Result, class... Parameters>
auto compile(std::function<Result(Parameters...)> function) {
  const Compiled compiled([function = std::move(function)](const Tensors& arguments) {
    return [&]<size_t... i>(std::index_sequence<i...>) -> Tensors {
      if constexpr (std::is_void_v<Result>) {
        function(arguments[i]...);
        return {};
      } else {
        return {function(arguments[i]...)};
      }
    }(std::index_sequence_for<Parameters...>{});
  });
  return [compiled](const std::conditional_t<true, Tensor, Parameters>&... arguments) {
    Tensors results = compiled({arguments...});
    if constexpr (std::is_base_of_v<Tensor, Result>) {
      return Result(std::move(results[0]));
    } else if constexpr (!std::is_void_v<Result>) {
      return results;
    }
  };
}

}  // namespace detail

/// The same for a function whose parameters are Tensors, and which returns a Tensor, Tensors or nothing.
template <class F>
auto compile(F function) {
  return detail::compile(std::function(std::move(function)));
}

}  // namespace trestle
