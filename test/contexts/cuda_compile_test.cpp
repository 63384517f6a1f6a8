// The kernel generator against NVRTC, with no GPU.
#include "conformance/case.h"
#include "engine/loop.h"
#include "engine/planner/arena.h"
#include "engine/planner/stretches.h"
#include "graph/lists.h"
#include "graph/ops/attention.h"
#include "graph/ops/collective.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/softmax.h"
#include "model/model.h"
#include "model/replicas.h"
#include "model/step.h"
#include "test/contexts/cuda_plans.h"
#include "test/support/expect.h"

namespace trestle::test {
namespace {

TEST(CudaCompile, TheConformanceTableReachesEveryKindOfKernelAndAllCompile) {
  Programs programs;
  for (const conformance::Case& which : conformance::cases()) {
    for (const conformance::Variant variant : conformance::variants) {
      collect(conformance::Instance(which, variant, planningEngine()).program,
              variant == conformance::Variant::f16, programs);
    }
  }
  for (const char* name : {"map",
                           "row_loop",
                           "column_loop",
                           "together",
                           "gather",
                           "scatter_add",
                           "nonzero",
                           "cached_attention",
                           "dequantize",
                           "thin_product",
                           "sort_network",
                           "sort_selection",
                           "sort_radix",
                           "max_pool",
                           "max_pool_grad",
                           "average_pool",
                           "average_pool_grad",
                           "rms_norm",
                           "rms_norm_grad",
                           "tallied_loop",
                           "long_row_loop",
                           "attention_warpgroups",
                           "attention_grad_warpgroups",
                           "attention_warps",
                           "attention_grad_warps",
                           "attention_tiled",
                           "attention_grad_tiled",
                           "matmul_direct",
                           "conv2d_direct",
                           "conv2d_grad_input_direct",
                           "conv2d_grad_filter_direct",
                           "recurrence_on_chip",
                           "staged_recurrence_on_chip",
                           "stretch",
                           "winograd",
                           "unfold",
                           "conv2d_tiled",
                           "conv2d_grad_input_tiled"}) {
    EXPECT_TRUE(programs.contains(name)) << name;
  }
  expectToCompile(programs, isFullRun() ? SIZE_MAX : 14);
}

TEST(CudaCompile, TheConformanceTableHasAPathOnOtherCards) {
  for (const Card& card : otherCards) {
    SCOPED_TRACE(card.name);
    std::vector<Program> programs;
    for (const conformance::Case& which : conformance::cases()) {
      for (const conformance::Variant variant : conformance::variants) {
        if (isFullRun() || variant == conformance::Variant::bf16)
          programs.push_back(conformance::Instance(which, variant, planningEngine(card)).program);
      }
    }
    const std::set<std::string> names = expectToFit(programs, card);
    EXPECT_TRUE(names.contains("attention_grad_tiled"));
    EXPECT_EQ(names.contains("thin_product"), card.architecture >= 80);
    EXPECT_EQ(names.contains("recurrence_on_chip"), card.architecture >= 90);
  }
}

TEST(CudaCompile, ACardStandsInForAnOlderOne) {
  for (const auto& [capability, card] :
       {std::pair{"7.5", otherCards[0]}, {"8.0", otherCards[1]}, {"8.9", otherCards[2]}, {"9.0", h100}}) {
    const auto features = [](const cudaDeviceProp& properties) {
      const codegen::Target own = cuda::targetOf(properties);
      return std::tuple(properties.major, properties.minor, properties.sharedMemPerBlockOptin, own.cluster,
                        own.warpgroups, own.fp8);
    };
    EXPECT_EQ(features(cuda::imitating(h100.properties(), capability)), features(card.properties()));
  }
  EXPECT_TRUE(refuses([] { cuda::imitating(h100.properties(), "75"); }, {"'75'", "7.5, 8.0"}));
  EXPECT_TRUE(refuses([] { cuda::imitating(otherCards[0].properties(), "8.0"); }, {"only 7.5"}));

  const std::string text =
      "extern \"C\" __global__ void run(int* p) { __shared__ int s[300]; s[*p] = 1; *p = s[p[1]]; }";
  EXPECT_EQ(declaredShared(cuda::compileCached(text, 75)), 1200);
  EXPECT_NE(cuda::compileCached(text, 75, cuda::Form::ptx).find(".target sm_75"), std::string::npos);
}

TEST(CudaCompile, IndicesAreWideOnlyWhenTheyMustBe) {
  const SiteScope scope(Site{"softmax", planningEngine()});
  for (const auto& [rows, type] : {std::pair{1000, "typedef u32 idx"}, {2097153, "typedef u64 idx"}}) {
    const Tensor x = placeholder({DType::f32, {rows, 1024}});
    Programs programs;
    collect({{x}, {softmax(x)}}, false, programs);
    ASSERT_EQ(programs.size(), 1);
    ASSERT_EQ(programs["row_loop"].size(), 1);
    EXPECT_NE(programs["row_loop"].begin()->find(type), std::string::npos);
    expectToCompile(programs, 1);
  }
}

TEST(CudaCompile, AMapCompilesForTheBackground) {
  const Operand x = Operand::dense({DType::f32, {1 << 22}});
  Call call = copyCall(x, x);
  call.attrs = call.attrs.with("background", int64_t{1}).with("replaces0", int64_t{0});
  const codegen::Routine routine = cuda::routinesFor(call, target, false).at(0);
  EXPECT_LT(routine.steps[0].blocks, target.processors / 2);
  EXPECT_NE(routine.steps[0].body.find("SAME"), std::string::npos);
  expectToCompile({{"map", {programText(codegen::cudaPrelude, routine, routine.steps[0])}}}, 1);
}

TEST(CudaCompile, TheSmallMapsThatOpenAStepAreOneLaunch) {
  const SiteScope scope(Site{"opening", planningEngine()});
  const Tensors x{placeholder({DType::f32, {3, 5}}), placeholder({DType::f32, {5, 2}})};
  const Schedule schedule = makeSchedules({x, {matmul(map(sin, x[0]), map(cos, x[1]))}}).step;
  ASSERT_EQ(schedule.tasks.size(), 2);
  EXPECT_EQ(schedule.tasks[0].call.parts.size(), 2);
}

/// The training step of an INI file of the benchmarks; with `ranks`, that of the first.
Schedule stepOf(const std::string& name, std::vector<std::string> settings = {}, int64_t ranks = 0) {
  settings.insert(settings.end(), {"model.engine=" + planningEngine(), "model.precision=bf16"});
  const std::unique_ptr<Model> model = createModel();
  model->loadFromConfig(fmt::format("{}/benchmarks/ini/{}.ini", TRESTLE_SOURCE_DIR, name), settings);
  Runner& runner = model->runner();
  const auto samples = createDataset("random", {fmt::format("samples={}", *model->batchSize)})
                           ->open(joined(runner.network.inputFields(), runner.network.labelFields()), 1);
  BatchType batch{samples->size(), samples->columns()};
  if (ranks > 0) {
    batch.share = Share{0, ranks, batch.size};
    agreeOnLayouts(runner, *model->optimizer(), batch, nullptr);
  }
  return makeSchedules(trainingStep(runner.network, runner.state, *model->optimizer(), batch, {})).step;
}

int64_t callsTo(const Schedule& schedule, const Op& op) {
  return std::ranges::count(schedule.tasks, &op, [](const Task& task) { return task.call.op; });
}

TEST(CudaCompile, AllTablesAreUpdatedInOneLaunchInTheBackground) {
  const Schedule step = stepOf("recommender");
  const auto inBackground = [](const Task& task) { return task.call.attrs.has("background"); };
  ASSERT_EQ(std::ranges::count_if(step.tasks, inBackground), 1);
  const Call& update = std::ranges::find_if(step.tasks, inBackground)->call;
  // Each of the two tables, and Adam's two moments of it.
  EXPECT_EQ(std::ranges::count_if(update.outputs, [](const Operand& y) { return y.shape.count() > 1; }), 6);
}

TEST(CudaCompile, SharingABatchAddsLittleTraffic) {
  const auto traffic = [](const Schedule& schedule) {
    int64_t bytes = 0;
    for (const Task& task : schedule.tasks) bytes += runsOnHost(task.call) ? 0 : bytesMoved(task.call);
    return static_cast<double>(bytes);
  };
  // Copying the gradients into buckets, or passing over the logits again, would exceed these.
  for (const auto& [name, most] : {std::pair("resnet18", 1.08), {"gpt2", 1.04}})
    EXPECT_LT(traffic(stepOf(name, {}, 1)), most * traffic(stepOf(name))) << name;
}

TEST(CudaCompile, ABucketsGradientsAreWidenedInOneLaunch) {
  const Schedule shared = stepOf("resnet18", {}, 1);
  // A bucket adds a few tasks, however many of the 21 filters and matrices it holds.
  EXPECT_LE(std::ssize(shared.tasks),
            std::ssize(stepOf("resnet18").tasks) + (4 * callsTo(shared, allReduceOp)));
}

TEST(CudaCompile, ATransformerCopiesNoGradientOfAttentionAndHoldsOneChunkOfLogits) {
  const Schedule schedule = stepOf("gpt2", {"block.repeat=1"});
  EXPECT_GE(callsTo(schedule, talliedLoopOp), 3);
  EXPECT_EQ(callsTo(schedule, attentionGradOp), 1);
  for (const Task& task : schedule.tasks) {
    if (task.call.op != &attentionGradOp) continue;
    EXPECT_EQ(std::ranges::count(task.outputs, task.outputs[0].buffer, &Place::buffer), 3);
  }
  const int64_t logits = byteSize(DType::bf16, int64_t{16} * 1024 * 50304);
  EXPECT_LT(packArenas(schedule, 0).sizes.begin()->second, logits * 2 / 3);
}

TEST(CudaCompile, ATallyKeepsAllOfARowsAxesOrNone) {
  const SiteScope scope(Site{"sums", planningEngine()});
  const Tensor x = placeholder({DType::f32, {270, 8, 128}});
  for (const auto& [axes, loops] : {std::pair{Dims{0}, 1}, {{0, 1, 2}, 1}, {{0, 1}, 0}})
    EXPECT_EQ(callsTo(makeSchedules({{x}, {sum(x, {1, 2}), sum(x, axes)}}).step, talliedLoopOp), loops);
}

TEST(CudaCompile, OnlyRowsOfBf16GetCoarseFunctions) {
  const SiteScope scope(Site{"sums", planningEngine()});
  const Tensor column = placeholder({DType::f32, {512, 1}});
  for (const TensorType& type :
       {TensorType{DType::bf16, {512, 1024}}, {DType::f32, {512, 1024}}, {DType::f32, {1, 1024}}}) {
    const Tensor x = placeholder(type);
    const Tensor y = map([](Scalar a, Scalar b) { return tanh(a * b); }, column, x);
    Programs programs;
    collect({{column, x}, {sum(y, {0}), sum(y, {1})}}, false, programs);
    const auto isCoarse = [](const std::string& text) {
      return text.find("coarseTanh") != std::string::npos;
    };
    EXPECT_EQ(std::ranges::any_of(programs.at("tallied_loop"), isCoarse), type.dtype == DType::bf16);
  }
}

TEST(CudaCompile, ANarrowNetworkIsOneStretch) { EXPECT_EQ(callsTo(stepOf("narrow_mlp"), stretchOp), 1); }

TEST(CudaCompile, ReportsTheCompilersLog) {
  try {
    cuda::compile("int x = nonsense;", 75);
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("nonsense"), std::string::npos);
  }
}

}  // namespace
}  // namespace trestle::test
