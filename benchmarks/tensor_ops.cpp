// Trestle's side of tensor_ops.py. Each line in, "OP DTYPE LAYOUT ROWS COLUMNS SECONDS", gets one out: the
// seconds that a call takes, and the bytes of its result.
#include <chrono>
#include <cstring>
#include <iostream>

#include "engine/engine.h"
#include "graph/ops/sort.h"
#include "tensor/tensor.h"

namespace trestle {
namespace {

struct Inputs {
  Inputs(const std::string& precision, const std::string& layout, int64_t rows, int64_t columns) {
    const DType dtype =
        std::map<std::string, DType>{{"fp32", DType::f32}, {"fp64", DType::f64}, {"bf16", DType::bf16}}.at(
            precision);
    const auto draw = [&] {
      if (layout == "transposed") return transpose(random.uniform({columns, rows}, dtype));
      if (layout == "stepped") return slice(random.uniform({rows, 2 * columns}, dtype), 1, 0, 2 * columns, 2);
      return random.uniform({rows, columns}, dtype);
    };
    x = draw();
    y = layout == "stepped" ? draw() : random.uniform({rows, columns}, dtype);
    row = random.uniform({columns}, dtype);
    square = random.uniform({columns, std::min<int64_t>(columns, 1000)}, dtype);
    mask = y > 0.5;
    picks = random.integers(0, rows, {rows});
    columnPicks = random.integers(0, columns, {columns});
    slabs = reshape(x, {10, rows / 10, columns});
    tens = reshape(x, {rows, columns / 10, 10});
    if (layout == "transposed") return;
    flat = reshape(x, {-1});
    otherFlat = reshape(y, {-1});
  }

  Random random{1};
  Tensor x, y, row, square, mask, picks, columnPicks, slabs, tens, flat,
      otherFlat;  // NOLINT(*-isolate-declaration)
};

Tensor chain(const Tensor& x, const Tensor& y) { return (relu(x * y - 0.25) * 2 + x).sum(); }

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define OP(name, ...) {name, []([[maybe_unused]] const Inputs& in) -> Tensor { return __VA_ARGS__; }}

const std::map<std::string, Tensor (*)(const Inputs&)>& ops() {
  static const auto compiledChain = compile(chain);
  static const std::map<std::string, Tensor (*)(const Inputs&)> table{
      OP("add", in.x + in.y),
      OP("subtract", in.x - in.y),
      OP("multiply", in.x * in.y),
      OP("divide", in.x / in.y),
      OP("add_row", in.x + in.row),
      OP("add_number", in.x + 2),
      OP("number_less", 2 - in.x),
      OP("times_number", in.x * 3),
      OP("over_number", in.x / 3),
      OP("number_over", 3 / in.x),
      OP("negate", -in.x),
      OP("square", square(in.x)),
      OP("cube", cube(in.x)),
      OP("abs", abs(in.x)),
      OP("sign", sign(in.x)),
      OP("clip", clip(in.x, 0.25, 0.75)),
      OP("pow", pow(in.x, in.y)),
      OP("pow_number", pow(in.x, 1.7)),
      OP("number_pow", pow(1.7, in.x)),
      OP("sqrt", sqrt(in.x)),
      OP("cbrt", cbrt(in.x)),
      OP("exp", exp(in.x)),
      OP("log", log(in.x)),
      OP("log2", log2(in.x)),
      OP("log10", log10(in.x)),
      OP("sin", sin(in.x)),
      OP("cos", cos(in.x)),
      OP("tan", tan(in.x)),
      OP("cot", cot(in.x)),
      OP("asin", asin(in.x)),
      OP("acos", acos(in.x)),
      OP("atan", atan(in.x)),
      OP("acot", acot(in.x)),
      OP("tanh", tanh(in.x)),
      OP("sigmoid", sigmoid(in.x)),
      OP("less", in.x < in.y),
      OP("equal_number", in.x == 0.5),
      OP("where", where(in.mask, in.x, in.y)),
      OP("to_fp16", cast(in.x, DType::f16)),
      OP("to_fp64", cast(in.x, DType::f64)),
      OP("to_int32", cast(in.x, DType::i32)),
      OP("to_fp8", cast(in.x, DType::f8e4m3)),
      OP("from_bool", cast(in.mask, DType::f32)),
      OP("zeros", zerosLike(in.y)),
      OP("full", full(in.x.shape(), 2.5)),
      OP("arange", arange(in.x.count())),
      OP("uniform", in.random.uniform(in.x.shape())),
      OP("normal", in.random.normal(in.x.shape())),
      OP("sum", in.x.sum()),
      OP("sum_rows", in.x.sum(1)),
      OP("sum_columns", in.x.sum(0)),
      OP("sum_middle", in.slabs.sum(1)),
      OP("sum_outer", in.slabs.sum({0, 2})),
      OP("sum_slabs", in.slabs.sum(0)),
      OP("sum_tens", in.tens.sum(2)),
      OP("sum_to_ten", in.tens.sum({0, 1})),
      OP("mean_rows", in.x.mean(1)),
      OP("max", in.x.max()),
      OP("max_rows", in.x.max(1)),
      OP("min_columns", in.x.min(0)),
      OP("var", in.x.var()),
      OP("var_rows", in.x.var(1)),
      OP("var_columns", in.x.var(0)),
      OP("argmax", argmax(in.flat)),
      OP("argmax_rows", argmax(in.x, 1)),
      OP("argmin_columns", argmin(in.x, 0)),
      OP("matmul", matmul(in.x, in.square)),
      OP("matmul_batched", matmul(in.slabs, transpose(slice(in.slabs, 1, 0, 10)))),
      OP("matvec", matmul(in.x, in.row)),
      OP("dot", dot(in.flat, in.otherFlat)),
      OP("cumsum", cumsum(in.flat, 0)),
      OP("cumsum_rows", cumsum(in.x, 1)),
      OP("cumsum_columns", cumsum(in.x, 0)),
      OP("sort", sort(in.flat).values),
      OP("sort_rows", sort(in.x).values),
      OP("sort_columns", sort(in.x, 0).values),
      OP("sort_tens", sort(in.tens).values),
      OP("top_100", topK(in.flat, 100).values),
      OP("top_5_rows", topK(in.x, 5).values),
      OP("copy", copy(in.x)),
      OP("assign", (in.y.assign(in.x), in.y)),
      OP("concat_rows", concat({in.x, in.y}, 0)),
      OP("concat_columns", concat({in.x, in.y}, 1)),
      OP("stack", stack({in.x, in.y})),
      OP("gather_rows", gather(in.x, in.picks, 0)),
      OP("gather_columns", gather(in.x, in.columnPicks, 1)),
      OP("index_rows", in.x[in.picks]),
      OP("index_mask", in.x[in.mask]),
      OP("add_in_place", (in.y += in.x, in.y)),
      OP("scale_in_place", (in.x *= 1, in.x)),
      OP("fill_in_place", (in.y.assign(0.5), in.y)),
      OP("slice", in.x[{Slice{1}, Slice{.step = 2}}]),
      OP("row", in.x[1]),
      OP("transpose", transpose(in.x)),
      OP("reshape", reshape(in.y, {10, -1})),
      OP("expand", expand(in.row, in.x.shape())),
      OP("chain", compiledChain(in.x, in.y)),
  };
  return table;
}

/// Stands in for a device so that its kernels compile side by side, into its cache. It runs and holds
/// nothing.
class Rehearsal final : public Context {
 public:
  explicit Rehearsal(Context& device) : stream_(device.createStream({})) {
    for (const std::string_view op : {"map", "reduce", "loop", "together", "gather", "scatter_add", "sort",
                                      "arg_extreme", "cumsum", "nonzero", "var", "matmul"}) {
      factory.add(op, {[&device](Call& call) { return device.factory.claim(call); },
                       [this, &device, op](const Call& call, Stream&) {
                         // Products are timed as they are made, which needs the device to themselves.
                         if (op != "matmul") kernels.push_back(device.factory.create(call, *stream_));
                         return std::make_unique<Idle>();
                       }});
    }
  }

  std::string detail() const override { return "only compiles"; }
  bool isHost() const override { return false; }
  void* allocate(int64_t /*bytes*/) override { return nowhere_; }
  void release(void* /*memory*/) noexcept override {}
  std::unique_ptr<Stream> createStream(const RunOptions& options) override {
    return std::make_unique<Mute>(options);
  }

  /// Each waits for its compiler when it is destroyed.
  static inline std::vector<std::unique_ptr<Kernel>> kernels;

 private:
  struct Idle final : Kernel {
    void run(const Launch& /*launch*/) override {}
  };
  struct Mute final : Stream {
    using Stream::Stream;
    void upload(void* /*device*/, const void* /*host*/, int64_t /*bytes*/) override {}
    void download(void* host, const void* /*device*/, int64_t bytes) override { std::memset(host, 0, bytes); }
  };

  std::unique_ptr<Stream> stream_;
  alignas(bufferAlignment) std::byte nowhere_[1]{};
};

/// As in tensor_ops.py.
double secondsPerCall(const std::function<double(int64_t calls)>& run, double budget) {
  double best = run(1);
  const int64_t calls = std::clamp<int64_t>(std::llround(budget / 5 / best), 1, 2000);
  for (double spent = best; spent < budget;) {
    const double seconds = run(calls);
    best = std::min(best, seconds / static_cast<double>(calls));
    spent += seconds;
  }
  return best;
}

void serve(const std::string& engine) {
  const EngineScope scope(engine);
  std::optional<Inputs> inputs;
  std::tuple<std::string, std::string, int64_t, int64_t> held;
  auto [precision, layout, rows, columns] = held;
  double budget = 0;
  for (std::string name; std::cin >> name >> precision >> layout >> rows >> columns >> budget;) {
    if (std::exchange(held, {precision, layout, rows, columns}) != held) {
      inputs.reset();
      releaseUnusedMemory(engine);
      inputs.emplace(precision, layout, rows, columns);
    }
    const auto op = ops().at(name);
    const int64_t bytes = op(*inputs).type().bytes();
    synchronize(engine);
    const auto run = [&](int64_t calls) {
      const auto began = std::chrono::steady_clock::now();
      for (int64_t call = 0; call < calls; ++call) op(*inputs);
      synchronize(engine);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    };
    const double seconds = budget > 0 ? secondsPerCall(run, budget) : 0;
    constexpr int64_t mostIdleBytes = int64_t{6} << 30;
    if (const MemoryStats stats = memoryStats(engine); stats.reserved - stats.inUse > mostIdleBytes)
      releaseUnusedMemory(engine);
    std::cout << seconds << ' ' << bytes << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace trestle

int main(int count, char** arguments) {
  using namespace trestle;
  try {
    if (count < 2) throw InputError("usage: tensor_ops ENGINE [rehearse]; benchmarks/tensor_ops.py runs it");
    if (count > 2) {
      Context& device = Engine::Global().getRegisteredContext(arguments[1]);
      Engine::Global().registerContext("rehearsal", {[&] { return std::make_unique<Rehearsal>(device); }});
    }
    serve(count > 2 ? "rehearsal" : arguments[1]);
    Rehearsal::kernels.clear();
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << '\n';
    return 1;
  }
}
