// A library fetches each pixel once for every tap, and with few channels that takes longer than the products.
// Here a tile of the image is fetched once, with its border, and a tap is just an offset into it. A block
// keeps the filters of 64 results in shared memory, and each of its warpgroups works through tiles of its
// own.
#include "contexts/cuda/tiled_convolution.h"

#include "contexts/codegen/text.h"
#include "contexts/common/epilogue.h"
#include "contexts/cuda/wgmma.h"
#include "graph/error.h"
#include "graph/ops/conv.h"

namespace trestle::cuda {
namespace {

constexpr int64_t blockResults = 64;
constexpr int64_t tileWidth = 8;

// Shared memory counts in units of 8 channels, or 16 bytes. A pixel or a filter's tap is a line of 8 units,
// whose order depends on the line's address so as to spread them over the banks. The matrix units take runs
// of 8 lines from any address, and so a tile is 8 pixels wide.
constexpr std::string_view kernelText = R"(
extern __shared__ ALIGNED(1024) u32x4 memory[];
const u32 group = THREAD / 128, thread = THREAD % 128;
const int first = BLOCK % PARTS * 64, stride = gridDim.x / PARTS * GROUPS;
u32x4* const buffers = memory + FILTER_UNITS + group * 2 * BUFFER;
const auto shared = [](const void* p) { return (u32)__cvta_generic_to_shared(p); };
const auto fetch = [&](u32x4* to, int argument, i64 from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared(to)), "l"((T*)ARGUMENT(argument) + (exists ? from : 0)), "r"(exists ? 16 : 0) : "memory");
};
const auto awaitFetches = [] { asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory"); };
const auto meet = [&] { asm volatile("bar.sync %0, 128;" :: "r"(group + 1) : "memory"); };
const auto at = [](u32x4* lines, u32 line, u32 unit) { return lines + line * 8 + (unit ^ line % 8); };
// Where a matrix starts, the lines from one run to the next, and that their units are reordered.
const auto describe = [&](const u32x4* p, u64 pitch) { return shared(p) / 16 | 1 << 16 | pitch * 8 << 32 | 1ull << 62; };
const auto fetchTile = [&](u32 tile, u32x4* to) {
  const int top = tile / ACROSS % DOWN * ROWS - PAD_TOP, left = tile % ACROSS * 8 - PAD_LEFT;
  const i64 image = (i64)(tile / (ACROSS * DOWN)) * IN_H;
#pragma unroll
  for (int n = 0; n < BORDERED * (DEPTH / 8); n += 128) {
    const int unit = (n + thread) % (DEPTH / 8), pixel = (n + thread) / (DEPTH / 8), y = top + pixel / PITCH, x = left + pixel % PITCH;
    if (pixel < BORDERED) fetch(at(to, pixel, unit), 0, ((image + y) * IN_W + x) * DEPTH + unit * 8, (u32)y < IN_H && (u32)x < IN_W);
  }
};

// The filter is [F, taps, C] either way. Going back, the sum runs over F and the taps are reversed.
constexpr int UNITS = BACK ? 8 : DEPTH / 8, FILTERS = BACK ? DEPTH : 64;
for (u32 n = THREAD; n < FILTERS * TAPS * UNITS; n += THREADS) {
  const int f = n / (TAPS * UNITS) + (BACK ? 0 : first), c = n % UNITS * 8 + (BACK ? first : 0);
  fetch(at(memory, n / UNITS % TAPS * FILTERS + n / (TAPS * UNITS), n % UNITS), 1,
        ((i64)f * TAPS + n / UNITS % TAPS) * (BACK ? RESULTS : DEPTH) + c, (BACK ? c : f) < RESULTS);
}
u32 tile = BLOCK / PARTS + group * (stride / GROUPS);
if (tile < TILES) fetchTile(tile, buffers);
awaitFetches();
BARRIER();

const int result = first + thread % 8 * 8;
f32 bias[8];
#pragma unroll
for (int k = 0; k < 8; ++k) bias[k] = result < RESULTS ? BIAS(result + k) : 0;
f32 d[ROWS * 4] = {};
for (int half = 0; tile < TILES; tile += stride, half ^= 1) {
  u32x4* const own = buffers + half * BUFFER;
  if (tile + stride < TILES) fetchTile(tile + stride, buffers + (half ^ 1) * BUFFER);
  const u64 filters = describe(memory, 8), pixels = describe(own, PITCH);
  asm volatile("wgmma.fence.sync.aligned;" : SUMS :: "memory");
#pragma unroll
  for (int n = 0; n < TAPS * (DEPTH / 16); ++n) {
    const int tap = n / (DEPTH / 16), k = n % (DEPTH / 16);
    MULTIPLY(filters + (BACK ? TAPS - 1 - tap : tap) * FILTERS * 8 + k * (BACK ? 128 : 2),
             pixels + (tap / TAPS_W * GAP_H * PITCH + tap % TAPS_W * GAP_W) * 8 + k * 2, n);
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory");

  // A thread has a few results of many pixels. They turn round in the buffer, so that whole pixels are stored.
  meet();
#pragma unroll
  for (int row = 0; row < ROWS; row += 2) {
    u32 pairs[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pairs[k]) : "f"(d[row * 4 + k * 2 + 1]), "f"(d[row * 4 + k * 2]));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared(at(own, (row + thread / 16 % 2) * 8 + thread % 8, thread / 32 * 2 + thread / 8 % 2))),
                    "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  }
  meet();
#pragma unroll
  for (int row = 0; row < ROWS; row += 2) {
    const int y = tile / ACROSS % DOWN * ROWS + row + thread / 64, x = tile % ACROSS * 8 + thread / 8 % 8;
    if (y >= OUT_H || x >= OUT_W || result >= RESULTS) continue;
    const i64 place = (((i64)(tile / (ACROSS * DOWN)) * OUT_H + y) * OUT_W + x) * RESULTS + result;
    Unit sums = *(Unit*)at(own, row * 8 + thread / 8, thread % 8);
    FINISH
    *(Unit*)((T*)ARGUMENT(OUTPUT) + place) = sums;
  }
  awaitFetches();
  meet();
}
)";

void defineEpilogue(codegen::Code& code, const Call& call, const Epilogue& epilogue) {
  const DType dtype = call.outputs[0].dtype;
  std::string bias = "0";
  if (epilogue.bias) {
    const DType own = call.inputs[*epilogue.bias].dtype;
    bias = codegen::widened(fmt::format("(({}*)ARGUMENT({}))[i]", toString(own), *epilogue.bias), own);
  }
  code.line("#define BIAS(i) {}", bias);
  if (call.epilogue() == nullptr) {
    code.line("#define FINISH");
    return;
  }
  code.line(
      "#define FINISH const Unit more = {}; _Pragma(\"unroll\") for (int k = 0; k < 8; ++k) {{ const f32 y = "
      "{} + bias[k] + {}; sums.e[k] = {}; }}",
      epilogue.addend ? fmt::format("*(Unit*)((T*)ARGUMENT({}) + place)", *epilogue.addend) : "{}",
      codegen::widened("sums.e[k]", dtype), codegen::widened("more.e[k]", dtype),
      codegen::narrowed(
          "(" + (epilogue.activation ? codegen::formulaText(*epilogue.activation, DType::f32, {"y"}) : "y") +
              ")",
          DType::f32, dtype));
}

/// With tiles of up to `mostRows`, and this many warpgroups in a block.
std::optional<codegen::Routine> generate(const Call& call, const Epilogue& epilogue,
                                         const codegen::Target& target, int64_t mostRows, int groups) {
  const Window window = Window::from(call.attrs);
  const bool back = call.op == &conv2dGradInputOp;
  const Dims& in = call.inputs[0].shape;
  const Dims& out = call.outputs[0].shape;
  const int64_t down = divideUp(out[2], mostRows);
  const int64_t rows = 2 * divideUp(out[2], 2 * down);
  const int64_t across = divideUp(out[3], tileWidth);
  const int64_t tiles = out[0] * down * across;
  const int64_t pitch = tileWidth + window.extent(1) - 1;
  const int64_t bordered = (rows + window.extent(0) - 1) * pitch;
  const int64_t buffer = divideUp(bordered, 8) * 64;
  const int64_t filterUnits = window.size.count() * (back ? in[1] : blockResults) * 8;
  const int64_t sharedBytes = (filterUnits + (2 * buffer * groups)) * 16;
  const int64_t parts = divideUp(out[1], blockResults);
  if (sharedBytes > target.largestShared || parts > target.processors || tiles > INT32_MAX / 2)
    return std::nullopt;

  const auto padding = [&](int axis) {
    return back ? window.extent(axis) - 1 - window.padBefore[axis] : window.padBefore[axis];
  };
  const DType dtype = call.outputs[0].dtype;
  codegen::Code code;
  code.line("typedef {0} T; typedef {0}x8 Unit;\n#define TYPE \"{0}\"", toString(dtype));
  for (const auto& [name, value] :
       std::initializer_list<std::pair<const char*, int64_t>>{{"BACK", back},
                                                              {"DEPTH", in[1]},
                                                              {"IN_H", in[2]},
                                                              {"IN_W", in[3]},
                                                              {"RESULTS", out[1]},
                                                              {"OUT_H", out[2]},
                                                              {"OUT_W", out[3]},
                                                              {"TAPS", window.size.count()},
                                                              {"TAPS_W", window.size[1]},
                                                              {"GAP_H", window.dilation[0]},
                                                              {"GAP_W", window.dilation[1]},
                                                              {"PAD_TOP", padding(0)},
                                                              {"PAD_LEFT", padding(1)},
                                                              {"ROWS", rows},
                                                              {"DOWN", down},
                                                              {"ACROSS", across},
                                                              {"TILES", tiles},
                                                              {"PITCH", pitch},
                                                              {"BORDERED", bordered},
                                                              {"BUFFER", buffer},
                                                              {"FILTER_UNITS", filterUnits},
                                                              {"PARTS", parts},
                                                              {"GROUPS", groups},
                                                              {"OUTPUT", call.inputs.size()}}) {
    code.line("constexpr int {} = {};", name, value);
  }
  defineWgmma(code, rows * tileWidth, fmt::format("k16.f32.{0}.{0}", toString(dtype)),
              back ? ", 1, 0" : ", 0, 0");
  defineEpilogue(code, call, epilogue);
  codegen::Routine routine(call);
  routine.name += "_tiled";
  routine.steps.push_back({.body = code.text.append(kernelText),
                           .blocks = std::min(target.processors / parts, tiles) * parts,
                           .threads = 128 * groups,
                           .sharedBytes = sharedBytes});
  return routine;
}

}  // namespace

std::vector<codegen::Routine> generateTiledConvolutions(const Call& call, const codegen::Target& target) {
  std::vector<codegen::Routine> routines;
  if (!target.warpgroups || (call.op != &conv2dOp && call.op != &conv2dGradInputOp)) return routines;
  const Window window = Window::from(call.attrs);
  const Operand& result = call.outputs[0];
  const std::optional<Epilogue> epilogue = Epilogue::of(call, 1);
  if (!epilogue || byteSize(result.dtype, 1) != 2 || window.stride != Dims{1, 1} ||
      window.size.count() == 1 || call.inputs[0].shape[1] % 16 != 0 || call.inputs[0].shape[1] > 64 ||
      result.shape[1] % 8 != 0 || result.shape[2] < tileWidth ||
      std::max(std::ranges::max(result.shape), std::ranges::max(call.inputs[0].shape)) > INT32_MAX / 2) {
    return routines;
  }
  for (const auto& [rows, groups] : {std::pair{16, 3}, {16, 2}, {8, 4}}) {
    if (auto routine = generate(call, *epilogue, target, rows, groups))
      routines.push_back(*std::move(routine));
  }
  return routines;
}

}  // namespace trestle::cuda
