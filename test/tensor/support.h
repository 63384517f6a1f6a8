#pragma once

#include <gmock/gmock.h>

#include "tensor/tensor.h"
#include "test/support/engines.h"
#include "test/support/expect.h"

namespace trestle::test {

/// Passes if x has these values, row-major, to a relative `tolerance`.
inline ::testing::AssertionResult holds(const Tensor& x, const std::vector<double>& expected,
                                        double tolerance = 1e-6) {
  const auto isNear = [&](double got, double want) {
    return got == want || std::abs(got - want) <= tolerance * std::abs(want);
  };
  if (std::ranges::equal(x.toVector<double>(), expected, isNear)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << x << " is not " << ::testing::PrintToString(expected);
}

/// Makes each engine the current one in turn. Where kernels take long to compile, that needs --full.
class Eagerly : public OnEveryEngine {
 protected:
  void SetUp() override {
    OnEveryEngine::SetUp();
    if (IsSkipped()) return;
    if (isSampled(engine())) GTEST_SKIP() << "runs on this engine with scripts/test --full";
    scope_.emplace(engine());
  }
  static bool hasDoubles() { return Engine::Global().getRegisteredContext(engine()).stores(DType::f64); }

 private:
  std::optional<EngineScope> scope_;
};

// NOLINTBEGIN(bugprone-macro-parentheses): Suite names a class.
#define TRESTLE_EAGERLY(Suite)                                            \
  class Suite : public Eagerly {};                                        \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(engineNames()), \
                           [](const auto& info) { return testName(info.param); })
// NOLINTEND(bugprone-macro-parentheses)

/// 0, 1, 2, ... as f32.
inline Tensor counting(const Dims& shape) { return reshape(arange(0, shape.count(), 1, DType::f32), shape); }

}  // namespace trestle::test
