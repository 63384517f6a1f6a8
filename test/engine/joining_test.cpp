// Random programs on an engine that takes every group that the planner offers, and runs launches as far out
// of order as their dependencies allow. Real engines take most groups only at sizes too large to test many.
#include <gtest/gtest.h>

#include <random>

#include "engine/engine.h"
#include "engine/loop.h"
#include "engine/plan.h"
#include "engine/planner/copies.h"
#include "engine/planner/product_loops.h"
#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "tensor/evaluate.h"

namespace trestle::test {
namespace {

/// A value at each point of a domain, row-major.
using Grid = std::vector<Number>;

Grid tabulate(const Dims& domain, const std::function<Number(const Dims&)>& valueAt) {
  Grid grid;
  Dims index = Dims::filled(domain.size(), 0);
  for (bool more = true; more; more = advance(index, domain)) grid.push_back(valueAt(index));
  return grid;
}

Grid offsets(const Dims& domain, const Dims& shape, const Dims& strides) {
  const Dims steps = broadcastStrides(shape, strides, domain);
  return tabulate(domain, [&](const Dims& index) { return Number{.integer = dot(index, steps)}; });
}

/// Each point gets the total of those that share its place in `kept`.
Grid reduced(Prim combine, Grid grid, const Dims& domain, const Dims& kept) {
  const Grid places = offsets(domain, kept, denseStrides(kept));
  Grid totals(kept.count(), identity(combine, DType::f32));
  for (size_t i = 0; i < grid.size(); ++i)
    totals[places[i].integer] = evaluate({combine}, DType::f32, totals[places[i].integer], grid[i]);
  for (size_t i = 0; i < grid.size(); ++i) grid[i] = totals[places[i].integer];
  return grid;
}

Grid resultOf(const Call& loop, size_t output, const std::vector<void*>& inputs, bool followsProduct) {
  const Dims& domain = loop.attrs.dims("domain");
  const Dims& shape = loop.outputs[output].shape;
  const Expr& body = loop.attrs.expr("body");
  Dims kept = followsProduct ? shape : domain;
  for (const int64_t axis : loop.attrs.dims("axes")) kept[axis] = 1;
  std::vector<Grid> grids;
  for (const Instr& instr : body.code) {
    const auto [a, b, c] = instr.args;
    const int64_t number = instr.immediate.integer;
    Grid grid(domain.count(), instr.immediate);
    if (instr.prim == Prim::input) {
      grid = offsets(domain, loop.inputs[number].shape, loop.inputs[number].strides);
      for (Number& x : grid) x = {.real = static_cast<const float*>(inputs[number])[x.integer]};
    } else if (instr.prim == Prim::position) {
      grid = offsets(domain, Dims::filled(body.positions[number].size(), 0), body.positions[number]);
    } else if (instr.prim == Prim::reduce) {
      grid = reduced(static_cast<Prim>(number), grids[a], domain, kept);
    } else if (instr.prim != Prim::constant) {
      for (size_t i = 0; i < grid.size(); ++i)
        grid[i] = evaluate(instr, body.code[a].type, grids[a][i], grids[b][i], grids[c][i]);
    }
    grids.push_back(std::move(grid));
  }
  const std::optional<Prim> tally = tallyOf(loop, output);
  return tally ? reduced(*tally, grids[body.results[output]], domain, shape) : grids[body.results[output]];
}

const KernelFactory& reference() { return Engine::Global().getRegisteredContext("reference").factory; }

/// For loops in f32, alone or behind a product.
class GroupKernel final : public Kernel {
 public:
  GroupKernel(const Call& call, Stream& stream) : loop_(call.parts.empty() ? call : call.parts[1]) {
    if (call.parts.empty()) return;
    product_ = reference().create(call.parts[0], stream);
    number_ = call.attrs.integer("product");
    workspaceBytes = call.parts[0].outputs[0].bytes();
  }

  void run(const Launch& launch) override {
    std::vector<void*> inputs = launch.inputs;
    if (product_) {
      product_->run({.inputs = {inputs[0], inputs[1]}, .outputs = {launch.workspace}});
      inputs.erase(inputs.begin(), inputs.begin() + 2);
      inputs.insert(inputs.begin() + number_, launch.workspace);
    }
    std::vector<Grid> results;
    while (results.size() < loop_.outputs.size())
      results.push_back(resultOf(loop_, results.size(), inputs, product_ != nullptr));
    for (size_t o = 0; o < results.size(); ++o) {
      const Grid places =
          offsets(loop_.attrs.dims("domain"), loop_.outputs[o].shape, loop_.outputs[o].strides);
      for (size_t i = 0; i < places.size(); ++i)
        static_cast<float*>(launch.outputs[o])[places[i].integer] = static_cast<float>(results[o][i].real);
    }
  }

 private:
  Call loop_;
  std::unique_ptr<Kernel> product_;
  int64_t number_ = 0;
};

struct UnorderedStream final : Stream {
  using Stream::Stream;

  std::unique_ptr<Replay> record(std::vector<Launch> launches) override {
    std::vector<Launch> order;
    std::vector<bool> isDone(launches.size());
    const std::function<void(int)> visit = [&](int number) {
      if (isDone[number]) return;
      isDone[number] = true;
      std::for_each(launches[number].after.rbegin(), launches[number].after.rend(), visit);
      order.push_back(launches[number]);
    };
    for (auto number = static_cast<int>(launches.size()); number-- > 0;) visit(number);
    return Stream::record(std::move(order));
  }
};

struct Joining final : Context {
  Joining() {
    for (const Op* op : {&mapOp, &reduceOp, &matmulOp})
      factory.add(
          *op, {.create = [](const Call& call, Stream& stream) { return reference().create(call, stream); }});
    const auto claim = [](Call& call) {
      if (call.op == &loopOp) call.attrs = call.attrs.with(overwritesInputs, int64_t{1});
      return true;
    };
    for (const Op* op : {&loopOp, &talliedLoopOp, &productLoopOp})
      factory.add(*op, {claim, [](const Call& call, Stream& stream) {
                          return std::make_unique<GroupKernel>(call, stream);
                        }});
  }
  std::string detail() const override { return "for the planner's tests"; }
  bool isConcurrent() const override { return true; }
  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    return std::make_unique<UnorderedStream>(options);
  }
};

/// Every value has three axes.
class RandomProgram {
 public:
  RandomProgram(unsigned seed, const std::string& engine) : random_(seed) {
    const SiteScope scope(Site{"random", engine});
    const int64_t width = pick(4) + 1;
    values_ = {variable({pick(3) + 1, pick(4) + 1, width})};
    for (int64_t count = 4 + pick(24); count > 0; --count) values_.push_back(next());
    for (int64_t count = 1 + pick(3); count > 0; --count) program.outputs.push_back(any());
    for (const auto& variable : variables_) {
      std::ranges::shuffle(values_, random_);
      const auto other = std::ranges::find(values_, variable->type, &Tensor::type);
      if (other != values_.end() && pick(2) == 0)
        program.updates.push_back(
            {variable, map([](Scalar a, Scalar b) { return a - b * 0.5; }, variable->tensor(), *other)});
    }
  }

  Program program;

 private:
  int64_t pick(int64_t count) { return static_cast<int64_t>(random_() % count); }
  /// Most often a recent one.
  Tensor any() {
    const int64_t count = std::ssize(values_);
    return values_[count - 1 - pick(pick(3) == 0 ? count : std::min<int64_t>(count, 2))];
  }

  Tensor variable(const Dims& shape) {
    std::vector<float> numbers(shape.count());
    for (float& number : numbers) number = static_cast<float>(pick(200) - 100) / 100;
    const auto initialize = [=](std::byte* to) { std::ranges::copy(std::as_bytes(std::span(numbers)), to); };
    return variables_
        .emplace_back(std::make_shared<Variable>("v", TensorType{DType::f32, shape}, initialize))
        ->tensor();
  }

  /// Any value that broadcasts to this shape, or a new one.
  Tensor fitting(const Dims& shape, const Dims& otherwise) {
    for (int tries = 0; tries < 4; ++tries) {
      Tensor x = values_[pick(std::ssize(values_))];
      const auto fits = [&](int64_t axis) {
        return x.size(axis) == shape[axis] || x.size(axis) == otherwise[axis];
      };
      if (std::ranges::all_of(allAxes(3), fits)) return x;
    }
    return values_.emplace_back(variable(otherwise));
  }

  Tensor next() {
    const Tensor x = any();
    const Dims& shape = x.shape();
    const int axis = static_cast<int>(pick(3));
    const Dims axes = std::array<Dims, 7>{{{0}, {1}, {2}, {0, 1}, {0, 2}, {1, 2}, {0, 1, 2}}}[pick(7)];
    switch (pick(14)) {
      case 0:
      case 1: {
        const Dims matrix{1, shape[2], pick(2) == 0 ? shape[2] : pick(4) + 1};
        return matmul(x, fitting(matrix, matrix));
      }
      case 2: {
        const Tensor rows = reshape(fitting(shape, shape), {1, -1, shape[2]});
        return matmul(transpose(reshape(x, rows.shape())), rows) * 0.1;
      }
      case 3: return sum(x, axes);
      case 4: return map([](Scalar x, Scalar most) { return x - most; }, x, max(x, axes));
      case 5: return permute(x, pick(2) == 0 ? Dims{0, 2, 1} : Dims{1, 0, 2});
      case 6: return reshape(x, pick(2) == 0 ? Dims{1, -1, shape[2]} : Dims{shape[0], shape[2], shape[1]});
      case 7: return slice(x, axis, pick(shape[axis]), shape[axis]);
      case 8: return shape.count() > 50 ? x : concat({x, fitting(shape, shape)}, axis);
      case 9: return map([&](Scalar x) { return sin(x + indexAlong(axis - 3).to(DType::f32)); }, x);
      default: {
        const Tensor other =
            fitting(shape, pick(2) == 0 ? shape : shape.with(axis, 1).with(static_cast<int>(pick(3)), 1));
        return map([](Scalar a, Scalar b) { return tanh(a + b * 0.7); }, x, other);
      }
    }
  }

  std::mt19937 random_;
  Tensors values_;
  std::vector<std::shared_ptr<Variable>> variables_;
};

TEST(Joining, KeepsTheValuesOfRandomPrograms) {
  Engine::Global().registerContext("joining", {[] { return std::make_unique<Joining>(); }});
  std::map<std::string_view, int> groups;
  const auto run = [&](unsigned seed, const std::string& engine) {
    const Program program = RandomProgram(seed, engine).program;
    Runtime runtime({.threads = 1});
    Plan plan(runtime, program);
    for (const Task& task : plan.schedule().tasks) ++groups[task.call.op->name];
    plan.run();
    plan.run();
    std::vector<float> numbers;
    for (size_t i = 0; i < program.outputs.size(); ++i)
      std::ranges::copy(fetch(plan, i, program.outputs[i].type()).toVector<float>(),
                        std::back_inserter(numbers));
    for (const Update& update : program.updates)
      std::ranges::copy(read(runtime, *update.variable).toVector<float>(), std::back_inserter(numbers));
    return numbers;
  };
  const auto isNear = [](float a, float b) { return std::abs(a - b) <= 1e-3 * (1 + std::abs(b)); };
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<float> expected = run(seed, "reference");
    for (const char* engine : {"joining", "cpu"})
      EXPECT_TRUE(std::ranges::equal(run(seed, engine), expected, isNear)) << engine;
  }
  EXPECT_GT(groups["product_loop"], 100);
  EXPECT_GT(groups["tallied_loop"], 5);
}

}  // namespace
}  // namespace trestle::test
