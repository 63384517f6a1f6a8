// A thread takes 4 rows of 8 elements at a time, and a warp a strip. So few warps cannot hide the wait for
// memory from each other, so each loads its next strip first. The lanes of a warp lie in both directions, so
// that it moves whole sectors of memory for a transposed operand too.
#include "contexts/cuda/patch_loop.h"

#include "contexts/codegen/writer.h"
#include "graph/scalar.h"

namespace trestle::cuda {
namespace {

using codegen::Access;

const Dims tile{4, 8};
constexpr int64_t strips = 4;

bool isWhole(const Access& access) { return !access.strides.contains(0); }

/// The reductions that a result reads.
std::vector<int> reductionsBehind(const Expr& body, int result) {
  std::vector<bool> needed(result + 1);
  needed[result] = true;
  std::vector<int> found;
  for (int i = result; i >= 0; --i) {
    const Instr& instr = body.code[i];
    if (needed[i] && instr.prim == Prim::reduce) found.push_back(i);
    for (int a = 0; needed[i] && a < instr.arity(); ++a) needed[instr.args[a]] = true;
  }
  return found;
}

}  // namespace

// The loop starts from a product of 16-bit floats, which has no use for the last two places.
const char* const PatchLoop::functions = R"(
#define exp quickExp
// As words, or the compiler would keep each element in a register of its own.
template <class T> struct ALIGNED(sizeof(T) > 1 ? 16 : 8) Row {
  u32 words[2 * sizeof(T)];
  __device__ T operator[](int k) const {
    T x;
    if constexpr (sizeof(T) < 4) x = (T)(words[k * sizeof(T) / 4] >> k * sizeof(T) % 4 * 8); else memcpy(&x, words + k * sizeof(T) / 4, sizeof(T));
    return x;
  }
};
template <class T> INLINE void loadRows(Row<T>* to, const T* from, i64 pitch) {
#pragma unroll
  for (int k = 0; k < 4; ++k) to[k] = *(const Row<T>*)(from + k * pitch);
}
// Results pass by the first-level cache, which is small beside so much shared memory.
template <class T> struct Bypassing {
  T* p;
  __device__ operator T() const { return *p; }
  __device__ void operator=(T t) const {
    if constexpr (sizeof(T) == 16) {
      uint4 v; memcpy(&v, &t, 16);
      asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" :: "l"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
    } else *p = t;
  }
};
#undef ELEMENTS
#define ELEMENTS(T, p) Bypassing<T>{(T*)(p)}
)";

bool PatchLoop::fits(const Call& loop) {
  const Dims& matrix = loop.attrs.dims("domain");
  const Expr& body = loop.attrs.expr("body");
  // More would not fit in a thread's registers.
  constexpr int64_t mostBytes = 8;
  int64_t bytes = 0;
  for (const Operand& input : loop.inputs) bytes += input.shape == matrix ? byteSize(input.dtype, 1) : 0;
  const auto isNarrow = [](const Instr& instr) {
    return instr.prim == Prim::reduce ? instr.type == DType::f32 : instr.type != DType::f64;
  };
  return matrix[0] % tile[0] == 0 && matrix[1] % tile[1] == 0 && bytes <= mostBytes &&
         std::ranges::all_of(body.code, isNarrow) && std::ranges::all_of(loop.outputs, [&](const Operand& y) {
           return y.shape == matrix || y.shape[0] == 1;
         });
}

PatchLoop::PatchLoop(const Call& loop, std::vector<Access> inputs, int64_t warps, codegen::Routine& routine,
                     codegen::Code& code)
    : routine_(routine), code_(code) {
  nest_.shape = loop.attrs.dims("domain");
  nest_.reduced = {1, 1};
  nest_.body = loop.attrs.expr("body");
  nest_.inputs = std::move(inputs);
  auto argument = static_cast<int>(routine.operands - loop.outputs.size());
  for (const Operand& y : loop.outputs)
    nest_.outputs.push_back(
        {y.dtype, broadcastStrides(y.shape, y.strides, nest_.shape), y.alignment, argument++});
  for (const auto* accesses : {&nest_.inputs, &nest_.outputs}) {
    if (std::ranges::any_of(*accesses, [](const Access& x) { return isWhole(x) && x.strides[0] == 1; }))
      lanesAcross_ = 4;
  }
  for (int input = 0; input < std::ssize(nest_.inputs); ++input) {
    const Access& x = nest_.inputs[input];
    if (isWhole(x) && x.strides[1] == 1 && (x.alignment | byteSize(x.dtype, x.strides[0])) % 16 == 0)
      held_.push_back(input);
  }
  for (int output = 0; output < std::ssize(nest_.outputs); ++output) {
    const Dims shape = nest_.outputs[output].strides[1] == 0
                           ? Dims{warps, 1}
                           : Dims{divideUp(nest_.shape[0], patch()[0]), nest_.shape[1]};
    for (const int instruction : reductionsBehind(nest_.body, nest_.body.results[output]))
      totals_.push_back({output, instruction, shape, routine.reserve(byteSize(DType::f32, shape.count()))});
  }
}

std::string PatchLoop::combined(const Total& total, const std::string& a, const std::string& b) const {
  const auto prim = static_cast<Prim>(nest_.body.code[total.instruction].immediate.integer);
  return codegen::formulaText(prim, DType::f32, {a, b});
}

void PatchLoop::declare(const Total& total) {
  const auto prim = static_cast<Prim>(nest_.body.code[total.instruction].immediate.integer);
  code_.line("f32 {0}[8];\n#pragma unroll\nfor (f32& x : {0}) x = {1};", total.name(),
             codegen::constantText(identity(prim, DType::f32), DType::f32));
}

void PatchLoop::publish(const Total& total, const std::string& condition, const std::string& place) {
  const std::string name = total.name();
  if (!total.isPerColumn())
    code_.line("#pragma unroll\nfor (int k = 1; k < 8; ++k) {0}[0] = {1};", name,
               combined(total, name + "[0]", name + "[k]"));
  const int width = total.isPerColumn() ? 8 : 1;
  code_.line(
      "#pragma unroll\nfor (int mask = {}; mask < 32; mask *= 2)\n#pragma unroll\nfor (int k = 0; k < {}; "
      "++k) {{ const f32 y = SHUFFLE_XOR({}[k], mask); {}[k] = {}; }}",
      total.isPerColumn() ? lanesAcross_ : 1, width, name, name, combined(total, name + "[k]", "y"));
  code_.line("if (f32* const to = (f32*)(ARGUMENT({}) + {}) + {}; {}) {{", routine_.workspaceArgument(),
             total.offset, place, condition);
  code_.text +=
      fmt::format(fmt::runtime(width == 1 ? "*to = {0}[0]; }}\n"
                                          : "for (int k = 0; k < 8; k += 4) *(f32x4*)(to + k) = "
                                            "f32x4{{{{{0}[k], {0}[k + 1], {0}[k + 2], {0}[k + 3]}}}}; }}\n"),
                  name);
}

void PatchLoop::defineUniforms() {
  const codegen::Corner nowhere(2);
  std::vector<bool> isUniform;
  for (const Instr& instr : nest_.body.code) {
    bool uniform = instr.prim != Prim::position && instr.prim != Prim::reduce &&
                   (instr.prim != Prim::input || nest_.inputs[instr.immediate.integer].strides == Dims{0, 0});
    for (int a = 0; a < instr.arity(); ++a) uniform = uniform && isUniform[instr.args[a]];
    if (uniform)
      codegen::Values(nest_, tile, code_).at(static_cast<int>(isUniform.size()), {nowhere, {0, 0}});
    isUniform.push_back(uniform);
  }
}

void PatchLoop::fetch(bool callers, const std::string& row, const std::string& column) {
  for (const int input : held_) {
    const Access& access = nest_.inputs[input];
    if ((access.argument < 0) != callers) continue;
    // Past the edge it reads the last rows or columns again, which saves a branch.
    code_.line(
        "loadRows(next{0}, in{0} + (sidx)({1} * {3} + {2}), {3});", input,
        callers ? "(" + row + ")" : fmt::format("min((idx)({}), (idx){})", row, nest_.shape[0] - tile[0]),
        callers ? column : fmt::format("min((idx)({}), (idx){})", column, nest_.shape[1] - tile[1]),
        access.strides[0]);
  }
}

void PatchLoop::begin(const std::string& first) {
  code_.line("typedef {} idx; typedef {} sidx;", nest_.isHuge() ? "u64" : "u32",
             nest_.isHuge() ? "i64" : "i32");
  for (const auto& [name, accesses] : {std::pair{"in", &nest_.inputs}, {"out", &nest_.outputs}}) {
    for (size_t i = 0; i < accesses->size(); ++i) {
      const Access& access = (*accesses)[i];
      if (access.argument >= 0)
        code_.line("{0}* const {1}{2} = ({0}*)ARGUMENT({3});", toString(access.dtype), name, i,
                   access.argument);
    }
  }
  code_.line("const u32 down = lane / {0} * 4, across = lane % {0} * 8;", lanesAcross_);
  for (const int input : held_)
    code_.line("Row<{0}> held{1}[4], next{1}[4];", toString(nest_.inputs[input].dtype), input);
  fetch(false, first + ".x + down", first + ".y + across");
  defineUniforms();
  for (const Total& total : totals_) {
    if (!total.isPerColumn()) declare(total);
  }
}

void PatchLoop::runStrip() {
  codegen::Values values(nest_, tile, code_);
  values.inPairs = true;
  values.held = held_;
  const codegen::Corner corner{"i", "j"};
  // A row at a time, or its values would outnumber the registers.
  for (int64_t row = 0; row < tile[0]; ++row) {
    for (const Total& total : totals_) {
      for (int64_t k = 0; k < tile[1]; ++k) {
        const std::string own = fmt::format("{}[{}]", total.name(), total.isPerColumn() ? k : k % 2);
        const std::string term = values.at(nest_.body.code[total.instruction].args[0], {corner, {row, k}});
        code_.line("{} = {};", own, combined(total, own, term));
      }
    }
    for (int output = 0; output < std::ssize(nest_.outputs); ++output) {
      if (isWhole(nest_.outputs[output])) values.store(output, corner, "", row);
    }
  }
}

void PatchLoop::run(const std::string& corner, const std::string& next, const std::string& release) {
  const auto [rows, columns] = std::pair(nest_.shape[0], nest_.shape[1]);
  const int64_t height = patch()[0] / strips;
  code_.line(
      "const idx top = {0}.x, j = min({0}.y + across, {1}u);\nconst bool exists = {0}.y + across < {2};",
      corner, columns - tile[1], columns);
  fetch(true, "top + down", corner + ".y + across");
  for (const Total& total : totals_) {
    if (total.isPerColumn()) declare(total);
  }
  const codegen::Corner column{"", "j"};
  for (int i = 0; i < std::ssize(nest_.body.code); ++i) {
    const Instr& instr = nest_.body.code[i];
    if (instr.prim != Prim::input || nest_.inputs[instr.immediate.integer].strides[0] != 0) continue;
    for (int64_t k = 0; k < tile[1]; ++k) codegen::Values(nest_, tile, code_).at(i, {column, {0, k}});
  }

  code_.open(fmt::format("#pragma unroll 1\nfor (u32 strip = 0; strip < {}; ++strip)", strips));
  code_.line("const idx i = top + strip * {} + down;\nconst bool isLast = strip == {};", height, strips - 1);
  for (const int input : held_) {
    const Access& access = nest_.inputs[input];
    code_.line("#pragma unroll\nfor (int k = 0; k < 4; ++k) held{0}[k] = next{0}[k];", input);
    if (access.argument < 0) continue;
    code_.line(
        "if (const idx row = {0}.x + strip * {1} + lane; lane < {1} && row < {2} && {0}.y < {3}) "
        "prefetch(in{4} + row * {5} + {0}.y);",
        next, height, rows, columns, input, access.strides[0]);
  }
  fetch(false, fmt::format("isLast ? {}.x + down : i + {}", next, height),
        fmt::format("isLast ? {}.y + across : j", next));
  code_.line("if (isLast) {{ {} }} else {{", release);
  fetch(true, fmt::format("i + {}", height), corner + ".y + across");
  code_.line("}}");
  code_.open(fmt::format("if (exists && i < {})", rows));
  runStrip();
  code_.close();
  code_.close();
  for (const Total& total : totals_) {
    if (!total.isPerColumn()) continue;
    publish(total, fmt::format("lane < {} && top < {} && exists", lanesAcross_, rows),
            fmt::format("top / {} * {} + j", patch()[0], columns));
  }
}

void PatchLoop::end(const std::string& warp) {
  for (const Total& total : totals_) {
    if (!total.isPerColumn()) publish(total, "lane == 0", warp);
  }
}

void PatchLoop::addTotals(const codegen::Target& target) {
  for (int output = 0; output < std::ssize(nest_.outputs); ++output) {
    if (isWhole(nest_.outputs[output])) continue;
    codegen::Nest nest;
    nest.shape = {1, nest_.outputs[output].strides[1] == 0 ? 1 : nest_.shape[1]};
    nest.reduced = {1, 0};
    nest.outputs = {nest_.outputs[output]};

    // Each reduction becomes an input of the body, and that input a reduction of its parts.
    Expr body = nest_.body;
    std::vector<Access> inputs = nest_.inputs;
    ExprBuilder builder;
    Scalars arguments;
    for (const Access& input : inputs)
      arguments.push_back(builder.input(static_cast<int>(arguments.size()), input.dtype));
    for (const Total& total : totals_) {
      if (total.output != output) continue;
      Instr& instr = body.code[total.instruction];
      const auto number = static_cast<int>(inputs.size());
      arguments.push_back(
          builder.reduce(static_cast<Prim>(instr.immediate.integer), builder.input(number, DType::f32)));
      instr = {.prim = Prim::input, .immediate = {.integer = number}};
      inputs.push_back(
          {DType::f32, {total.shape[1], 1}, bufferAlignment, routine_.workspaceArgument(), total.offset});
      nest.shape = total.shape;
    }
    auto [own, used] = builder.finish({builder.splice(body, arguments)[body.results[output]]});
    nest.body = std::move(own);
    for (const int number : used) nest.inputs.push_back(inputs[number]);
    nest.reorder({0, 1});
    addStep(routine_, nest, target);
  }
}

}  // namespace trestle::cuda
