// Just over a third of the processors can keep memory nearly busy. With more, requests queue there, and every
// short kernel that runs meanwhile takes ten times as long. A block fills its processor, so that the others
// stay free.
#include "contexts/cuda/background.h"

#include <fmt/core.h>

#include "contexts/codegen/writer.h"
#include "engine/planner/updates.h"

namespace trestle::cuda {
namespace {

constexpr int threads = 1024;

// What streams through should not push the other kernels' data out of the cache. And much of it need not be
// stored: rows of a table that have had no gradient, or none for long, stay as they are.
constexpr const char* streamingText = R"(
template <class T> struct Streamed {
  T* p;
  __device__ operator T() const {
    if constexpr (sizeof(T) == 16) { const int4 v = __ldcs((int4*)p); T t; memcpy(&t, &v, 16); return t; } else return *p;
  }
  __device__ void operator=(T t) const {
    if constexpr (sizeof(T) == 16) { int4 v; memcpy(&v, &t, 16); __stcs((int4*)p, v); } else *p = t;
  }
};
template <class T> INLINE bool SAME(T a, T b) {
  if constexpr (sizeof(T) == 16) {
    int4 x, y; memcpy(&x, &a, 16); memcpy(&y, &b, 16);
    return ((x.x ^ y.x) | (x.y ^ y.y) | (x.z ^ y.z) | (x.w ^ y.w)) == 0;
  } else return false;
}
#undef ELEMENTS
#define ELEMENTS(T, p) Streamed<T>{(T*)(p)}
#undef THREAD
#undef BLOCK
)";

}  // namespace

codegen::Routine generateInBackground(const Call& call, const codegen::Target& target) {
  std::vector<codegen::Nest> maps;
  size_t inputs = 0;
  size_t outputs = 0;
  for (const Call& part : call.parts.empty() ? std::vector{call} : call.parts) {
    for (codegen::Access& output : maps.emplace_back(Loop(part)).outputs) {
      if (const auto input = replacedInput(call, outputs++))
        output.replaces = static_cast<int>(*input - inputs);
    }
    inputs += part.inputs.size();
  }
  codegen::Routine routine(call);
  addMaps(routine, maps, target);
  codegen::Source& step = routine.steps[0];
  step = {.body = fmt::format("const u32 THREAD = threadIdx.x % {0};\n"
                              "for (u32 BLOCK = blockIdx.x * {1} + threadIdx.x / {0}; BLOCK < {2}; BLOCK += "
                              "gridDim.x * {1}) [&] {{\n{3}}}();\n",
                              step.threads, threads / step.threads, step.blocks, step.body),
          .blocks = divideUp(int64_t{target.processors} * 4, 11),
          .threads = threads,
          .functions = streamingText};
  return routine;
}

}  // namespace trestle::cuda
