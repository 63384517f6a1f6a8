// The ptx engine's text against NVIDIA's assembler, with no GPU.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "conformance/case.h"
#include "contexts/ptx/operand.h"
#include "contexts/ptx/routine.h"
#include "engine/engine.h"
#include "engine/planner/collectives.h"
#include "engine/plugin/call_view.h"
#include "graph/error.h"
#include "graph/ops/iterate.h"
#include "test/support/files.h"

namespace trestle::test {
namespace {

/// An engine that claims what `ptx` does.
struct Planning final : Context {
  Planning() {
    for (const ptx::Rule& rule : ptx::rules()) {
      factory.add(rule.op, {[&rule](Call& call) {
                    CallView view(call);
                    if (rule.claim != nullptr && rule.claim(nullptr, view.get()) == 0) return false;
                    call = CallView::callOf(*view.get());
                    return true;
                  }});
    }
  }
  std::string detail() const override { return "for plans only"; }
  bool hasDerivedPrimitives() const override { return false; }
};

/// The modules of the whole conformance table, by the name of their kernel.
std::map<std::string, std::set<std::string>> conformanceModules() {
  Engine::Global().registerContext("ptx_plans", {[] { return std::make_unique<Planning>(); }});
  std::map<std::string, std::set<std::string>> modules;
  for (const conformance::Case& which : conformance::cases()) {
    for (const conformance::Variant variant : conformance::variants) {
      if (variant == conformance::Variant::f64) continue;
      const Schedules schedules = makeSchedules(conformance::Instance(which, variant, "ptx_plans").program);
      for (const Schedule* schedule : {&schedules.step, &schedules.prologue}) {
        for (const Task& task : schedule->tasks) {
          if (task.call.op == &iterateOp || runsOnHost(task.call)) continue;  // The executor runs these.
          const auto rule = std::ranges::find(ptx::rules(), task.call.op->name, &ptx::Rule::op);
          const ptx::Routine routine =
              rule->write(*CallView(task.call).get(), variant == conformance::Variant::f16);
          for (const ptx::Step& step : routine.steps) modules[step.name].insert(routine.text(step));
        }
      }
    }
  }
  return modules;
}

TEST(PtxText, TheConformanceTableReachesEveryKernelAndAllAssemble) {
  if (std::string_view(TRESTLE_PTXAS).empty()) GTEST_SKIP() << "ptxas, from the CUDA toolkit, was not found";
  const char* full = std::getenv("TRESTLE_FULL");
  const size_t most = full != nullptr && std::string_view(full) == "1" ? SIZE_MAX : 25;
  const TempDir folder;
  const std::string file = folder.path() / "kernel.ptx";
  const std::string command =
      fmt::format("'{0}' -arch=sm_75 --warning-as-error -o '{1}.cubin' '{1}'", TRESTLE_PTXAS, file);
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  std::vector<std::string> names;
  for (const auto& [name, texts] : conformanceModules()) {
    names.push_back(name);
    std::vector<std::string> chosen;
    std::ranges::sample(texts, std::back_inserter(chosen), std::min(most, texts.size()), random);
    for (const std::string& text : chosen) {
      folder.write(file, text);
      // NOLINTNEXTLINE(bugprone-command-processor)
      ASSERT_EQ(std::system(command.c_str()), 0) << text;
    }
  }
  EXPECT_EQ(join(names, " "),
            "column_reduction cross_entropy gather map row_reduction scatter_add simple_matmul tiled_matmul");
}

TEST(PtxText, DividesByAReciprocalOnlyWhileThatIsExact) {
  EXPECT_EQ(ptx::coordinates({1000003, 1000003}).find("div.u64"), std::string::npos);
  EXPECT_NE(ptx::coordinates({5000000011, 3}).find("div.u64"), std::string::npos);
}

TEST(PtxText, AnUnfilledHoleIsAnError) {
  EXPECT_EQ(ptx::expand("negate", {{"d", "%y"}, {"a", "%x"}}), "  neg.f32 %y, %x;\n");
  EXPECT_THROW(ptx::expand("negate", {{"d", "%y"}}), std::logic_error);
}

}  // namespace
}  // namespace trestle::test
