// Every engine against the reference engine, and the reference engine's gradients against finite differences.
#include <random>

#include "conformance/case.h"
#include "engine/plan.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"

namespace trestle::test {
namespace {

using conformance::Case;
using conformance::Variant;

struct Row {
  std::string engine;
  const Case* which;

  friend void PrintTo(const Row& row, std::ostream* out) { *out << row.which->name; }
};

std::vector<Row> rowsOn(const std::vector<std::string>& engines, bool smoothOnly) {
  std::vector<Row> rows;
  for (const std::string& engine : engines) {
    for (const Case& which : conformance::cases()) {
      if (which.smooth || !smoothOnly) rows.push_back({engine, &which});
    }
  }
  return rows;
}

std::string rowName(const ::testing::TestParamInfo<Row>& info) {
  return testName(info.param.engine + "_" + info.param.which->name);
}

class Conformance : public ::testing::TestWithParam<Row> {};
INSTANTIATE_TEST_SUITE_P(Ops, Conformance, ::testing::ValuesIn(rowsOn(engineNames(), false)), rowName);

TEST_P(Conformance, MatchesTheReference) {
  const auto& [engine, which] = GetParam();
  if (const std::string reason = whyUnavailable(engine); !reason.empty()) GTEST_SKIP() << reason;
  std::span<const Variant> variants = conformance::variants;
  if (isSampled(engine)) {
    std::seed_seq seed(which->name.begin(), which->name.end());
    const size_t pick = std::mt19937(seed)() % (2 * variants.size());
    if (pick >= variants.size())
      GTEST_SKIP()
          << "kernels compile slowly here, so half the cases run, in one variant; TRESTLE_FULL=1 runs all";
    variants = variants.subspan(pick, 1);
  }
  for (const Variant variant : variants) {
    if (variant == Variant::f64 && !Engine::Global().getRegisteredContext(engine).stores(DType::f64))
      continue;
    EXPECT_EQ(conformance::check(*which, variant, engine).value_or(""), "") << toString(variant);
  }
}

class Gradient : public ::testing::TestWithParam<Row> {};
INSTANTIATE_TEST_SUITE_P(Ops, Gradient, ::testing::ValuesIn(rowsOn({"reference"}, true)), rowName);

double inner(const Array& a, const std::vector<double>& b) {
  const std::span<const double> values = a.values<double>();
  return std::inner_product(values.begin(), values.end(), b.begin(), 0.0);
}

// Along a random direction in each input, the slope of sum(output * upstream) is gradient . direction.
TEST_P(Gradient, MatchesFiniteDifferences) {
  const Case& which = *GetParam().which;
  const conformance::Instance instance(which, Variant::f64, "reference");
  const Tensors& outputs = instance.program.outputs;
  std::vector<Feed> feeds;
  for (const Tensor& input : instance.program.inputs) feeds.push_back({input, instance.values[feeds.size()]});
  const std::vector<Array> results = evaluate(outputs, feeds);

  std::mt19937_64 random(3);  // NOLINT(cert-msc*)
  size_t gradient = instance.forwardOutputs;
  for (size_t input = 0; input < which.inputs.size(); ++input) {
    if (which.inputs[input].dtype) continue;
    std::vector<double> direction(feeds[input].values.count());
    for (double& entry : direction) entry = std::normal_distribution()(random);
    const auto objective = [&](double distance) {
      std::vector<Feed> moved = feeds;
      const std::span<double> values = moved[input].values.values<double>();
      for (size_t i = 0; i < values.size(); ++i) values[i] += distance * direction[i];
      double total = 0;
      size_t upstream = which.inputs.size();
      for (const Array& output :
           evaluate({outputs.begin(), outputs.begin() + static_cast<int>(instance.forwardOutputs)}, moved)) {
        total += inner(output, feeds[upstream++].values.toVector<double>());
      }
      return total;
    };
    constexpr double h = 1e-7;
    const double expected = (objective(h) - objective(-h)) / (2 * h);
    EXPECT_NEAR(inner(results[gradient++], direction), expected, 1e-5 * (1 + std::abs(expected)))
        << "input " << input;
  }
}

}  // namespace
}  // namespace trestle::test
