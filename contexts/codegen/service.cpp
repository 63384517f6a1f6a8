// The generator behind the C table of trestle_codegen.h.
#include <bit>

#include "contexts/codegen/cache.h"
#include "contexts/codegen/dialect.h"
#include "contexts/codegen/generator.h"
#include "engine/plugin/call_view.h"
#include "engine/plugin/plugin_context.h"
#include "engine/plugin/trestle_plugin.hpp"
#include "graph/ops/conv.h"
#include "graph/ops/matmul.h"

// Last, since it knows trestle_plugin.h only by its installed name.
#include "contexts/codegen/trestle_codegen.h"

namespace trestle::codegen {
namespace {

/// Images are channels-last, and a filter's innermost axis is that of the result.
bool claimProduct(Call& call, const Target& /*target*/) {
  if (call.op == &matmulOp) return true;
  const Dims channelsLast{0, 2, 3, 1};
  const Dims filtersLast{2, 3, 1, 0};
  call.outputs[0].require(call.op == &conv2dGradFilterOp ? filtersLast : channelsLast);
  if (call.op == &conv2dOp) call.inputs[1].require(filtersLast);
  if (call.op == &conv2dGradInputOp) call.inputs[1].require({2, 3, 0, 1});
  return true;
}

Routine generateLikeliest(const Call& call, const Target& target, bool /*deterministic*/) {
  return generateProduct(call, target, boldnesses[0]);
}

const std::vector<Generator>& offered() {
  static const std::vector<Generator> list = [] {
    std::vector<Generator> all = generators();
    for (const Op* op : {&matmulOp, &conv2dOp, &conv2dGradInputOp, &conv2dGradFilterOp})
      all.push_back({op, claimProduct, generateLikeliest, true});
    return all;
  }();
  return list;
}

const Generator& generatorOf(const Call& call) {
  const auto found = std::ranges::find(offered(), call.op, &Generator::op);
  if (found == offered().end()) throw Error("the generator has no kernel for {}", call.op->name);
  return *found;
}

Target targetOf(const TrestleTarget& given) {
  const int threads = given.threads < 256 ? 1 : static_cast<int>(std::bit_floor<uint32_t>(given.threads));
  return {.processors = std::max(given.processors, 1),
          .warp = std::clamp(given.warp, 1, threads),
          .sharedBytes = given.shared_bytes,
          .arguments = static_cast<size_t>(given.arguments),
          .threads = threads,
          .coherent = given.coherent != 0};
}

/// Owns what the view points into.
struct RoutineView : TrestleRoutine {
  explicit RoutineView(const Routine& routine) : TrestleRoutine{}, title(routine.name) {
    texts.reserve(routine.steps.size());
    for (const Source& step : routine.steps)
      list.push_back({texts.emplace_back(kernelText(routine, step)).c_str(), step.blocks, step.threads});
    static_cast<TrestleRoutine&>(*this) = {sizeof(TrestleRoutine), title.c_str(),          list.data(),
                                           std::ssize(list),       routine.workspaceBytes, routine.counters};
  }

  std::string title;
  std::vector<std::string> texts;
  std::vector<TrestleStep> list;
};

/// For the entries that have no way to report a failure.
template <class Action>
void quietly(const Action& action) {
  TrestleError ignored;
  plugin::guarded(&ignored, action);
}

int32_t claim(const TrestleTarget* target, TrestleCall* view) {
  int32_t claimed = 0;
  quietly([&] {
    Call call = CallView::callOf(*view);
    if (Routine(call).arguments() > target->arguments || !generatorOf(call).claim(call, targetOf(*target)))
      return;
    CallView::setLayouts(*view, call);
    claimed = 1;
  });
  return claimed;
}

TrestleStatus generate(const TrestleTarget* target, const TrestleOptions* options, const TrestleCall* view,
                       const TrestleRoutine** routine, TrestleError* error) {
  return plugin::guarded(error, [&] {
    const Call call = CallView::callOf(*view);
    // Deterministic kernels use no atomics.
    const bool deterministic = options->deterministic != 0 || target->coherent == 0;
    *routine = new RoutineView(generatorOf(call).generate(call, targetOf(*target), deterministic));
  });
}

void destroy(const TrestleRoutine* routine) { delete static_cast<const RoutineView*>(routine); }

void load(const char* key, void (*found)(void* user, const void* value, int64_t bytes), void* user) {
  quietly([&] {
    if (const auto value = loadCached(key)) found(user, value->data(), std::ssize(*value));
  });
}

void store(const char* key, const void* value, int64_t bytes) {
  quietly([&] { storeCached(key, std::string(static_cast<const char*>(value), bytes)); });
}

const void* table() {
  static const std::vector<TrestleGenerated> ops = [] {
    std::vector<TrestleGenerated> all;
    for (const Generator& generator : offered()) {
      // An op's name is a literal, so it ends in a null.
      all.push_back({generator.op->name.data(),  // NOLINT(bugprone-suspicious-stringview-data-usage)
                     (generator.epilogues ? uint64_t{TRESTLE_TAKES_EPILOGUES} : 0) |
                         (generator.anyLayout ? uint64_t{TRESTLE_ANY_OUTPUT_LAYOUT} : 0)});
    }
    return all;
  }();
  static const TrestleCodegen made{
      sizeof made, ops.data(), std::ssize(ops), commonText, claim, generate, destroy, load, store};
  return &made;
}

const bool added = addPluginService("codegen", table);

}  // namespace
}  // namespace trestle::codegen
