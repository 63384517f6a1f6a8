#include "contexts/cuda/attention.h"

#include <span>

#include "contexts/codegen/text.h"
#include "contexts/codegen/writer.h"
#include "contexts/cuda/generated.h"
#include "engine/planner/arena.h"
#include "engine/planner/copies.h"
#include "graph/lists.h"
#include "graph/ops/attention.h"
#include "graph/scalar.h"

namespace trestle::cuda {
namespace {

constexpr int64_t tile = 64;

constexpr std::string_view rowsText = R"(
enum { FORWARD, QUERY, KEY, VALUE };
#define UNROLL _Pragma("unroll")
struct Rows {
  Stored* first; i64 stride; int count, width;
  __device__ T at(int row, int column) const { return row < count && column < width ? WIDEN(first[row * stride + column]) : 0; }
};
)";

// A block owns 64 rows, of queries or of keys, and a strip of the result's columns. It goes through the rows
// of the other kind that those can see, 64 at a time. A thread has 4 x 4 of each tile of scores.
constexpr std::string_view functionsText = R"(
#define EACH_SCORE UNROLL for (int i = 0; i < 4; ++i) UNROLL for (int j = 0; j < 4; ++j)
struct ALIGNED(16) Four { T e[4]; };
constexpr int STEP = 64 / sizeof(T);
typedef Four Stage[STEP][34];

INLINE void multiply(T (&sums)[4][4], Stage& stage, Rows a, int firstA, Rows b, int firstB) {
  EACH_SCORE sums[i][j] = 0;
  for (int start = 0; start < a.width; start += STEP) {
    BARRIER();
    UNROLL for (int n = 0; n < STEP / 4; ++n) {
      const int row = THREAD / STEP + n * (THREADS / STEP), k = THREAD % STEP;
      ((T*)stage[k])[row] = a.at(firstA + row, start + k);
      ((T*)stage[k])[64 + row] = b.at(firstB + row, start + k);
    }
    BARRIER();
    UNROLL for (int k = 0; k < STEP; ++k) {
      const Four x = stage[k][THREAD / 16], y = stage[k][16 + THREAD % 16];
      EACH_SCORE sums[i][j] += x.e[i] * y.e[j];
    }
  }
}

// Adds the weights times 64 rows of m.
INLINE void mix(T (&sums)[PARTS][4][4], Stage& stage, const T (&weights)[4][4], Rows m, int firstRow, int firstColumn) {
  SHARED Four table[64][17];
  EACH_SCORE table[THREAD % 16 * 4 + j][THREAD / 16].e[i] = weights[i][j];
  for (int start = 0; start < 64; start += STEP) {
    BARRIER();
    UNROLL for (int n = 0; n < STEP / 4; ++n) UNROLL for (int p = 0; p < PARTS; ++p) {
      const int k = THREAD / 64 + n * 4, column = p * 64 + THREAD % 64;
      ((T*)stage[k])[column] = m.at(firstRow + start + k, firstColumn + column);
    }
    BARRIER();
    UNROLL for (int k = 0; k < STEP; ++k) UNROLL for (int p = 0; p < PARTS; ++p) {
      const Four x = table[start + k][THREAD / 16], y = stage[k][p * 16 + THREAD % 16];
      EACH_SCORE sums[p][i][j] += x.e[i] * y.e[j];
    }
  }
}
)";

constexpr std::string_view bodyText = R"(
constexpr bool ownsKeys = MODE == KEY || MODE == VALUE;
constexpr int SHARERS = ownsKeys ? HEADS / GROUPS : 1, OWNERS = HEADS / SHARERS;
const T minusInfinity = BITS_f32(0xff800000);
SHARED Stage stage;
// Under a causal mask, the blocks with the most to do start first.
const int turn = BLOCK / (STRIPS * OWNERS * SAMPLES), own = (ownsKeys ? turn : TILES - 1 - turn) * 64;
const int firstColumn = BLOCK % STRIPS * PARTS * 64;
const i64 owner = BLOCK / STRIPS % OWNERS, sample = BLOCK / (STRIPS * OWNERS) % SAMPLES;
const int length = LENGTH;
const int first = max(0, ownsKeys ? own - LATEST : own + EARLIEST);
const int end = ownsKeys ? min(QUERIES, own + 64 - EARLIEST) : min(length, own + 64 + LATEST);

T sums[PARTS][4][4] = {}, total[4] = {}, largest[4] = {minusInfinity, minusInfinity, minusInfinity, minusInfinity};
for (i64 head = owner * SHARERS; head < (owner + 1) * SHARERS; ++head) {
  Rows query = QUERY_ROWS(head), key = KEY_ROWS(head / (HEADS / GROUPS)), value = VALUE_ROWS(head / (HEADS / GROUPS));
  key.count = value.count = length;
  const Rows dy = DY_ROWS(head);
  for (int other = first; other < end; other += 64) {
    T weights[4][4], pulls[4][4];
    multiply(weights, stage, ownsKeys ? key : query, own, ownsKeys ? query : key, other);
    if (MODE == QUERY || MODE == KEY) multiply(pulls, stage, ownsKeys ? value : dy, own, ownsKeys ? dy : value, other);
    EACH_SCORE {
      const int mine = own + THREAD / 16 * 4 + i, theirs = other + THREAD % 16 * 4 + j;
      const int q = ownsKeys ? theirs : mine, k = ownsKeys ? mine : theirs;
      const bool seen = q < QUERIES && k < length && k - q >= EARLIEST && k - q <= LATEST;
      const i64 row = (sample * HEADS + head) * QUERIES + min(q, QUERIES - 1);
      T& w = weights[i][j];
      if (MODE == FORWARD) w = seen ? w * SCALE : minusInfinity;
      else w = seen ? exp(w * SCALE - LOG_TOTALS[row]) : 0;
      if (MODE == QUERY || MODE == KEY) w *= (pulls[i][j] - ((T*)WORKSPACE)[row]) * SCALE;
    }
    if (MODE == FORWARD) UNROLL for (int i = 0; i < 4; ++i) {
      T most = largest[i];
      UNROLL for (int j = 0; j < 4; ++j) most = max(most, weights[i][j]);
      UNROLL for (int d = 1; d < 16; d *= 2) most = max(most, SHUFFLE_XOR(most, d));
      const T shift = most == minusInfinity ? 0 : most, kept = exp(largest[i] - shift);
      largest[i] = most;
      total[i] *= kept;
      UNROLL for (int j = 0; j < 4; ++j) {
        total[i] += weights[i][j] = exp(weights[i][j] - shift);
        UNROLL for (int p = 0; p < PARTS; ++p) sums[p][i][j] *= kept;
      }
    }
    mix(sums, stage, weights, MODE == FORWARD ? value : MODE == QUERY ? key : MODE == KEY ? query : dy, other, firstColumn);
  }
}

const Rows result = RESULT_ROWS(owner);
UNROLL for (int i = 0; i < 4; ++i) {
  const int row = own + THREAD / 16 * 4 + i;
  if (MODE == FORWARD) UNROLL for (int d = 1; d < 16; d *= 2) total[i] += SHUFFLE_XOR(total[i], d);
  if (row >= result.count) continue;
  if (MODE == FORWARD && firstColumn == 0 && THREAD % 16 == 0)
    LOG_TOTALS[(sample * HEADS + owner) * QUERIES + row] = total[i] == 0 ? 0 : largest[i] + log(total[i]);
  const T share = total[i] == 0 ? 1 : 1 / total[i];
  UNROLL for (int p = 0; p < PARTS; ++p) UNROLL for (int j = 0; j < 4; ++j) {
    const int column = firstColumn + p * 64 + THREAD % 16 * 4 + j;
    if (column < result.width) result.first[row * result.stride + column] = NARROW(sums[p][i][j] * share);
  }
}
)";

bool hasLengths(const Call& call) { return call.inputs.size() > queryOf(call) + 3; }

/// The launch that writes one of the call's outputs.
codegen::Source tiledStep(const Call& call, size_t output) {
  const Dims& shape = call.outputs[output].shape;
  const int64_t parts = shape[3] > tile ? 2 : 1;
  const int64_t strips = divideUp(shape[3], parts * tile);
  const int64_t tiles = divideUp(shape[2], tile);
  return {.body = std::string(bodyText),
          .blocks = shape[0] * shape[1] * tiles * strips,
          .threads = 256,
          .functions = fmt::format("{}constexpr int PARTS = {}, STRIPS = {}, TILES = {};{}",
                                   attentionText(call, output), parts, strips, tiles, functionsText)};
}

/// From the call's lengths to cuDNN's, which go at the start of the workspace. It makes NaNs of a length of
/// 0.
codegen::Routine narrowLengths(const Call& call) {
  const Dims& shape = call.inputs[queryOf(call)].shape;
  codegen::Routine routine(call);
  routine.steps.push_back(
      {.body = fmt::format("i32* const to = (i32*)ARGUMENT({0});\n"
                           "for (u32 i = THREAD; i < {1}; i += THREADS) {{\nto[i] = {2};\n"
                           "to[{3} + i] = min(max(((i64*)ARGUMENT({4}))[i], 1LL), {5}LL);\n}}\n",
                           routine.workspaceArgument(), shape[0], shape[2],
                           aligned(byteSize(DType::i32, shape[0])) / sizeof(int32_t), call.inputs.size() - 1,
                           call.inputs[queryOf(call) + 1].shape[2]),
       .threads = 256});
  return routine;
}

/// Zeroes the results of the samples that have no keys, a block for each.
codegen::Routine clearEmpty(const Call& call) {
  codegen::Code code;
  code.line("if (((i64*)ARGUMENT({}))[BLOCK] > 0) return;", call.inputs.size() - 1);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const auto& [dtype, shape, strides, alignment, steady] = call.outputs[i];
    code.line(
        "for (i64 i = THREAD; i < {0}; i += THREADS)\n"
        "(({1}*)ARGUMENT({2}))[(i64)BLOCK * {3} + i / {4} / {5} * {6} + i / {4} % {5} * {7} + i % {4}] = 0;",
        shape.with(0, 1).count(), toString(dtype), call.inputs.size() + i, strides[0], shape[3], shape[2],
        strides[1], strides[2]);
  }
  codegen::Routine routine(call);
  routine.steps.push_back({.body = code.text, .blocks = call.inputs[0].shape[0], .threads = 256});
  return routine;
}

/// cuDNN's kernel for a call with lengths, between those two.
class Padded final : public Kernel {
 public:
  Padded(const Call& call, std::unique_ptr<Kernel> attend, CudaStream& stream)
      : lengths_(createGenerated(narrowLengths(call), stream)),
        attend_(std::move(attend)),
        clear_(createGenerated(clearEmpty(call), stream)),
        listBytes_(aligned(byteSize(DType::i32, call.inputs[0].shape[0]))) {
    name = attend_->name;
    workspaceBytes = (2 * listBytes_) + attend_->workspaceBytes;
  }

  void prepare(const Launch& launch) override {
    lengths_->prepare(launch);
    clear_->prepare(launch);
  }
  void run(const Launch& launch) override {
    lengths_->run(launch);
    auto* const lists = static_cast<std::byte*>(launch.workspace);
    Launch rest = launch;
    rest.inputs.back() = lists;
    rest.inputs.push_back(lists + listBytes_);
    rest.workspace = lists + (2 * listBytes_);
    attend_->run(rest);
    clear_->run(launch);
  }

 private:
  std::unique_ptr<Kernel> lengths_;
  std::unique_ptr<Kernel> attend_;
  std::unique_ptr<Kernel> clear_;
  int64_t listBytes_;
};

/// Whether each row is contiguous, and starts on a multiple of 16 bytes if its width allows that.
bool hasPlainRows(const Operand& x) {
  const auto isAligned = [&](int64_t elements) { return byteSize(x.dtype, elements) % 16 == 0; };
  bool plain = x.strides[3] == 1 && (x.alignment % 16 == 0 || !isAligned(x.shape[3]));
  for (int axis = 0; axis < 3; ++axis) {
    if (x.shape[axis] > 1)
      plain = plain && x.strides[axis] > 0 && (isAligned(x.strides[axis]) || !isAligned(x.shape[3]));
  }
  return plain;
}

bool claimAttention(Call& call) {
  const Operand& query = call.inputs[queryOf(call)];
  const int64_t keys = call.inputs[queryOf(call) + 1].shape[2];
  // With so few queries or keys, as when text is generated, the scores are no larger than the operands.
  constexpr int64_t few = 16;
  constexpr int64_t most = int64_t{1} << 28;
  if (std::min(query.shape[2], keys) <= few || std::max({query.shape[2], query.shape[3], keys}) > most)
    return false;

  const bool forward = call.op == &attentionOp;
  const Dims headsInside{0, 2, 1, 3};
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Operand& input = call.inputs[i];
    if (input.shape.size() == 1 || (!forward && i == 2)) {
      input.require(allAxes(input.shape.size()));
    } else if (!hasPlainRows(input) || i < queryOf(call)) {
      input.require(headsInside);
    }
  }
  // The projection that follows reads each position's heads side by side.
  if (!call.attrs.has(spreadsOutputs)) {
    for (Operand& output : std::span(call.outputs).first(forward ? 1 : 3)) output.require(headsInside);
    if (!forward) call.attrs = call.attrs.with(spreadsOutputs, int64_t{1});
    return true;
  }
  return std::ranges::all_of(call.outputs, hasPlainRows);
}

}  // namespace

size_t queryOf(const Call& call) { return call.op == &attentionOp ? 0 : 3; }

std::string attentionText(const Call& call, size_t output) {
  const bool forward = call.op == &attentionOp;
  const size_t query = queryOf(call);
  const Dims& shape = call.inputs[query].shape;
  const Operand& key = call.inputs[query + 1];
  const DType compute = computeType(key.dtype);
  const Attending how = Attending::of(call.attrs);
  const int64_t keys = key.shape[2];
  const int64_t reach = (how.window > 0 ? std::min(how.window, keys + shape[2]) : keys + shape[2]) - 1;

  codegen::Code code;
  code.line("typedef {} T; typedef {} Stored;", toString(compute), toString(key.dtype));
  code.line("#define WIDEN(v) {}\n#define NARROW(v) {}", codegen::widened("(v)", key.dtype),
            codegen::narrowed("(v)", compute, key.dtype));
  code.line("constexpr int MODE = {}, SAMPLES = {}, HEADS = {}, GROUPS = {}, QUERIES = {};",
            forward ? 0 : output + 1, shape[0], shape[1], key.shape[1], shape[2]);
  // The bounds on a key's place less its query's.
  code.line("constexpr int EARLIEST = {}, LATEST = {};", keys - shape[2] - reach,
            keys - shape[2] + (how.causal ? 0 : reach));
  code.line("#define SCALE {}", codegen::constantText({.real = how.scale}, compute));
  code.line("#define LENGTH {}",
            hasLengths(call)
                ? fmt::format("(int)min(max(((i64*)ARGUMENT({}))[sample], 0LL), {}LL)", query + 3, keys)
                : std::to_string(keys));
  code.line("#define LOG_TOTALS ((T*)ARGUMENT({}))\n#define WORKSPACE ARGUMENT({})",
            forward ? call.inputs.size() + 1 : 2, codegen::Routine(call).workspaceArgument());
  const std::vector<Operand> operands = joined(call.inputs, call.outputs);
  for (const auto& [name, argument] :
       std::map<std::string_view, size_t>{{"DY", 0},
                                          {"Y", 1},
                                          {"QUERY", query},
                                          {"KEY", query + 1},
                                          {"VALUE", query + 2},
                                          {"RESULT", call.inputs.size() + output},
                                          {"LAST_RESULT", operands.size() - 1}}) {
    const Operand& x = operands[argument];
    code.line("#define {}_ROWS(head) Rows{{(Stored*)ARGUMENT({}) + sample * {} + (head) * {}, {}, {}, {}}}",
              name, argument, x.strides[0], x.strides[1], x.strides[2], x.shape[2], x.shape[3]);
  }
  return code.text + std::string(rowsText);
}

codegen::Routine generateAttention(const Call& call, const codegen::Target& target) {
  codegen::Routine routine(call);
  routine.name += "_tiled";
  if (call.op == &attentionOp) {
    routine.steps.push_back(tiledStep(call, 0));
    return routine;
  }
  // First each row's sum of dy * y.
  const Operand& dy = call.inputs[0];
  const Operand inners = Operand::dense(call.inputs[2].type());
  ExprBuilder builder;
  const Scalar term = builder.input(0, dy.dtype);
  const Scalar inner = builder.reduce(Prim::add, term * builder.input(1, dy.dtype));
  const Attrs attrs{{"body", std::make_shared<const Expr>(builder.finish({inner}).expr)},
                    {"domain", dy.shape},
                    {"axes", Dims{3}}};
  codegen::Nest nest{Loop({&loopOp, attrs, {dy, call.inputs[1]}, {inners}})};
  nest.outputs[0].argument = routine.workspaceArgument();
  routine.reserve(inners.bytes());
  addStep(routine, nest, target);
  for (size_t output = 0; output < 3; ++output) routine.steps.push_back(tiledStep(call, output));
  return routine;
}

KernelRule attentionRule(const codegen::Target& target) {
  const auto create = [=](const Call& call, Stream& any) -> std::unique_ptr<Kernel> {
    auto& stream = static_cast<CudaStream&>(any);
    const DeviceScope scope(stream.device);
    Candidates candidates =
        generatedCandidates(generateMatrixAttention(call, target, stream.options.tf32), stream);
    candidates.source += fmt::format("cuDNN {}", cudnnGetVersion());
    candidates.list.emplace_back([&]() -> std::unique_ptr<Kernel> {
      std::unique_ptr<Kernel> kernel = createCudnnAttention(call, stream);
      return kernel && hasLengths(call) ? std::make_unique<Padded>(call, std::move(kernel), stream)
                                        : std::move(kernel);
    });
    std::unique_ptr<Kernel> kernel = choose(call, candidates, stream);
    return kernel ? std::move(kernel) : createGenerated(generateAttention(call, target), stream);
  };
  return {claimAttention, create};
}

}  // namespace trestle::cuda
