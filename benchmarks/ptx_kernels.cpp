// Times each kernel of the ptx engine beside the same op on cuda. Usage: ptx_kernels [PART_OF_A_NAME]
#include <fmt/format.h>

#include <random>

#include "engine/engine.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/softmax.h"
#include "layers/activation.h"
#include "model/inspect.h"

namespace trestle {
namespace {

struct Row {
  std::string name;
  std::vector<TensorType> inputs;
  std::function<Tensors(const Tensors&)> build;
  /// If 0, the rate is in bytes: each input read once and each output written once.
  double operations = 0;
};

/// 512 MiB, ten times an H100's cache.
constexpr int64_t rows = 32768;
constexpr int64_t columns = 4096;

Row product(int64_t m, int64_t k, int64_t n, const std::string& turned = "") {
  const bool a = turned == "A";
  const bool b = turned == "B";
  return {fmt::format("matmul {}x{}x{}{}", m, k, n, a || b ? ", " + turned + " transposed" : ""),
          {{DType::f32, a ? Dims{k, m} : Dims{m, k}}, {DType::f32, b ? Dims{n, k} : Dims{k, n}}},
          [=](const Tensors& x) -> Tensors {
            return {matmul(a ? transpose(x[0]) : x[0], b ? transpose(x[1]) : x[1])};
          },
          2.0 * static_cast<double>(m * k * n)};
}

std::vector<Row> table() {
  const TensorType large{DType::f32, {rows, columns}};
  const TensorType index{DType::i64, {rows}};
  const TensorType logits{DType::f32, {4 * rows, columns / 4}};
  std::vector<Row> all{
      {"add", {large, large}, [](const Tensors& x) -> Tensors { return {x[0] + x[1]}; }},
      {"a x + y", {large, large}, [](const Tensors& x) -> Tensors { return {x[0] * 3 + x[1]}; }},
      {"add a bias",
       {large, {DType::f32, {columns}}},
       [](const Tensors& x) -> Tensors { return {x[0] + x[1]}; }},
      {"add, odd length",
       {{DType::f32, {rows * columns - 1}}, {DType::f32, {rows * columns - 1}}},
       [](const Tensors& x) -> Tensors { return {x[0] + x[1]}; }},
      {"add, bf16",
       {{DType::bf16, large.shape}, {DType::bf16, large.shape}},
       [](const Tensors& x) -> Tensors { return {x[0] + x[1]}; }},
      {"transpose", {large}, [](const Tensors& x) -> Tensors { return {transpose(x[0])}; }},
      {"sum of all", {large}, [](const Tensors& x) -> Tensors { return {sumAll(x[0])}; }},
      {"dot product", {large, large}, [](const Tensors& x) -> Tensors { return {sumAll(x[0] * x[1])}; }},
      {"sum of rows", {large}, [](const Tensors& x) -> Tensors { return {sum(x[0], {1})}; }},
      {"maximum of rows", {large}, [](const Tensors& x) -> Tensors { return {max(x[0], {1})}; }},
      {"sum of columns", {large}, [](const Tensors& x) -> Tensors { return {sum(x[0], {0})}; }},
      {"softmax", {logits}, [](const Tensors& x) -> Tensors { return {softmax(x[0])}; }},
      {"cross-entropy", {logits, logits}, [](const Tensors& x) { return apply(crossEntropyOp, x); }},
      {"cross-entropy and gradient",
       {logits, logits, {DType::f32, {4 * rows, 1}}},
       [](const Tensors& x) { return gradients({crossEntropy(x[0], x[1])}, {x[2]}, {x[0]}); }},
      {"squared error and gradient",
       {large, large},
       [](const Tensors& x) -> Tensors {
         const Tensor loss = mean((x[0] - x[1]) * (x[0] - x[1]), {1});
         return {loss, gradients({loss}, {full(loss.type(), 1)}, {x[0]})[0]};
       }},
      {"gather", {large, index}, [](const Tensors& x) -> Tensors { return {gather(x[0], x[1], 0)}; }},
      {"scatter_add",
       {large, index},
       [](const Tensors& x) -> Tensors { return {scatterAdd(x[0], x[1], 0, rows)}; }},
      product(4096, 4096, 4096),
      product(4096, 4096, 4096, "A"),
      product(4096, 4096, 4096, "B"),
      product(4095, 4095, 4095),
      product(1024, 1024, 1024),
      product(8, 4096, 4096),
  };
  for (const std::string name : {"relu", "sigmoid", "tanh", "gelu"}) {
    all.push_back({name, {large}, [=](const Tensors& x) -> Tensors { return {activate(name, x[0])}; }});
    all.push_back({name + " gradient", {large, large}, [=](const Tensors& x) {
                     return gradients({activate(name, x[0])}, {x[1]}, {x[0]});
                   }});
  }
  return all;
}

/// Random values, since zeros draw less power and so run faster. An index visits each row once.
std::span<const std::byte> valuesFor(const TensorType& type) {
  static std::map<DType, Array> drawn;
  if (!drawn.contains(type.dtype)) {
    std::minstd_rand random;  // NOLINT(cert-msc*)
    std::vector<float> some(rows);
    for (int64_t i = 0; i < rows; ++i)
      some[i] = isFloat(type.dtype) ? std::uniform_real_distribution<float>(-1, 1)(random) : i * 12345 % rows;
    const Array pattern = Array({rows}, some).to(type.dtype);
    Array& all = drawn[type.dtype] = Array(type.dtype, {isFloat(type.dtype) ? rows * columns : rows});
    for (size_t at = 0; at < all.bytes().size(); at += pattern.bytes().size())
      std::ranges::copy(pattern.bytes(), &all.bytes()[at]);
  }
  return drawn[type.dtype].bytes().first(type.bytes());
}

/// The time and the rate, as cells of a table.
std::string measure(const Row& row, const std::string& engine) {
  const SiteScope scope(Site{row.name, engine});
  Program program;
  for (const TensorType& type : row.inputs) program.inputs.push_back(placeholder(type));
  program.outputs = row.build(program.inputs);
  Runtime runtime;
  Plan plan(runtime, program);
  double bytes = 0;
  for (size_t i = 0; i < row.inputs.size(); ++i) {
    plan.feed(i, valuesFor(row.inputs[i]));
    bytes += row.inputs[i].bytes();
  }
  for (const Tensor& output : program.outputs) bytes += output.type().bytes();
  const double seconds = secondsPerRun(plan, runtime, 0.01);
  if (row.operations > 0)
    return fmt::format("{:.0f} | {:.1f} TFLOP/s", seconds * 1e6, row.operations / seconds / 1e12);
  return fmt::format("{:.0f} | {:.2f} TB/s", seconds * 1e6, bytes / seconds / 1e12);
}

}  // namespace
}  // namespace trestle

int main(int argc, char** argv) try {
  using namespace trestle;
  Engine::Global().getRegisteredContext("ptx");
  const bool withCuda = std::ranges::any_of(Engine::Global().list(), [](const Engine::Status& status) {
    return status.name == "cuda" && status.available;
  });
  fmt::print("| Op | ptx µs | ptx rate | cuda µs | cuda rate |\n|---|--:|--:|--:|--:|\n");
  for (const Row& row : table()) {
    if (argc > 1 && row.name.find(argv[1]) == std::string::npos) continue;
    fmt::print("| {} | {} | {} |\n", row.name, measure(row, "ptx"),
               withCuda ? measure(row, "cuda") : "- | -");
    std::fflush(stdout);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
