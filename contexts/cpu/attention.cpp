// Attention, a block of queries at a time. A block's scores stay in the cache, and only the keys that it sees
// are multiplied.
#include "graph/ops/attention.h"

#include <cfloat>
#include <span>

#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/rules.h"
#include "graph/lists.h"
#include "graph/ops/biased_attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "contexts/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "contexts/cpu/loop/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trestle::cpu::HWY_NAMESPACE {
namespace {

/// Calls change(x, i) for the vector at each place i of the row, and stores what it gives. Lanes past the end
/// hold `padding`.
template <class Change>
HWY_INLINE void transform(float* row, int64_t count, float padding, const Change& change) {
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) store(change(load(row + i), i), row + i);
  if (i == count) return;
  const Vector last = hn::IfThenElse(hn::FirstN(floats, count - i), load(row + i, count - i), splat(padding));
  store(change(last, i), row + i, count - i);
}

/// Turns a block's products into weights that are still to be divided by their row's total. Each stage goes
/// through all rows, so that one's sums across lanes do not hold up the next. Each row also fetches a run of
/// the `upcoming` regions.
HWY_FLATTEN void toWeights(float* scores, int64_t pitch, int64_t rows, const Range* seen, float scale,
                           const float* bias, int64_t biasPitch, float* largest, float* totals,
                           std::span<const Lookahead::Region> upcoming) {
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t count = seen[r].size();
    float* const row = scores + (r * pitch) + seen[r].first;
    const float* const own = bias != nullptr ? bias + (r * biasPitch) + seen[r].first : nullptr;
    Vector top = splat(-FLT_MAX);  // Finite, so that a row of minus infinities gives zeros.
    const auto score = [&](int64_t i, int64_t left) HWY_ATTR {
      const Vector x =
          hn::MulAdd(load(row + i, left), splat(scale), own != nullptr ? load(own + i, left) : splat(0));
      store(x, row + i, left);
      return x;
    };
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) top = hn::Max(top, score(i, lanes));
    if (i < count)
      top = hn::IfThenElse(hn::FirstN(floats, count - i), hn::Max(top, score(i, count - i)), top);
    largest[r] = hn::GetLane(hn::MaxOfLanes(floats, top));
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (const Lookahead::Region& region : upcoming) {
      for (int64_t i = 0; r < region.runs && i < region.length; i += lineFloats)
        __builtin_prefetch(region.first + (r * region.stride) + i, 0, 2);
    }
    const Vector top = splat(largest[r]);
    Vector total = splat(0);
    transform(scores + (r * pitch) + seen[r].first, seen[r].size(), -INFINITY,
              [&](Vector x, int64_t) HWY_ATTR {
                x = math::exp(hn::Sub(x, top));
                total = hn::Add(total, x);
                return x;
              });
    totals[r] = hn::GetLane(hn::SumOfLanes(floats, total));
  }
}

HWY_FLATTEN void divideRows(float* first, const int64_t* starts, int64_t rows, int64_t width,
                            const float* totals) {
  for (int64_t r = 0; r < rows; ++r) {
    const Vector share = splat(totals[r] == 0 ? 0 : 1 / totals[r]);
    transform(first + starts[r], width, 0, [&](Vector x, int64_t) HWY_ATTR { return hn::Mul(x, share); });
  }
}

/// Turns products into weights again, and `pulls`, which are dy x value, into the gradients of the products.
HWY_FLATTEN void toSlopes(float* row, float* pulls, int64_t count, float scale, float logTotal, float inner) {
  transform(row, count, 0, [&](Vector x, int64_t i) HWY_ATTR {
    const Vector p = math::exp(hn::MulSub(x, splat(scale), splat(logTotal)));
    store(hn::Mul(hn::Mul(p, splat(scale)), hn::Sub(load(pulls + i, count - i), splat(inner))), pulls + i,
          count - i);
    return p;
  });
}

float innerProduct(const float* a, const float* b, int64_t count) {
  Vector total = splat(0);
  for (int64_t i = 0; i < count; i += lanes)
    total = hn::MulAdd(load(a + i, count - i), load(b + i, count - i), total);
  return hn::GetLane(hn::SumOfLanes(floats, total));
}

}  // namespace
}  // namespace trestle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trestle::cpu {
namespace {

HWY_EXPORT(toWeights);
HWY_EXPORT(divideRows);
HWY_EXPORT(toSlopes);
HWY_EXPORT(innerProduct);

constexpr int64_t blockRows = 64;
/// Heads side by side, as the products before and after want them.
const Dims timeMajor{0, 2, 1, 3};

/// 0, stride, 2 * stride, ...: a table for the microkernel.
std::vector<int64_t> multiples(int64_t count, int64_t stride) {
  std::vector<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

/// An operand [B, heads, T, width] with rows that have no gaps.
struct Heads {
  explicit Heads(const Operand& operand)
      : strides(operand.strides), width(operand.shape[3]), rows(multiples(operand.shape[2], strides[2])) {}
  float* at(void* tensor, int64_t sample, int64_t head, int64_t row = 0) const {
    return static_cast<float*>(tensor) + (sample * strides[0]) + (head * strides[1]) + (row * strides[2]);
  }

  Dims strides;
  int64_t width;
  std::vector<int64_t> rows;
};

/// A left operand or a result, by the offsets of its rows.
struct Matrix {
  float* first;
  const int64_t* rows;
};

/// A right operand in the microkernel's panels.
struct Panels {
  float* first;
  int64_t depth;
  int64_t columns;
};

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Call& call, int threads)
      : backward_(call.op == &attentionGradOp),
        first_(backward_ ? 3 : 0),
        isBiased_(call.op == &biasedAttentionOp),
        how_(isBiased_ ? Attending{call.attrs.real("scale")} : Attending::of(call.attrs)),
        query_(call.inputs[first_]),
        key_(call.inputs[first_ + 1]),
        value_(call.inputs[first_ + 2]),
        shape_(call.inputs[first_].shape),
        groups_(call.inputs[first_ + 1].shape[1]),
        keys_(call.inputs[first_ + 1].shape[2]),
        pitch_(roundUp(keys_, kernel_.panelWidth) + lineFloats),
        scoreRows_(multiples(blockRows, pitch_)),
        steps_(multiples(std::max({keys_, key_.width, value_.width, blockRows}), 1)) {
    for (const Operand& operand : backward_ ? part(call.inputs, 0, 3) : call.outputs)
      results_.emplace_back(operand);
    for (const Operand& operand : backward_ ? call.outputs : std::vector<Operand>{})
      gradients_.emplace_back(operand);
    for (int axis = 0; isBiased_ && axis < 3; ++axis)
      biasStrides_.push_back(call.inputs[3].shape[axis] > 1 ? call.inputs[3].strides[axis] : 0);
    workers_ = workersFor(threads, static_cast<double>(shape_.count()) * static_cast<double>(keys_) / 8);
    const int64_t widest = roundUp(std::max(key_.width, value_.width), kernel_.lanes);
    for (size_t i = 0; i < (backward_ ? 3U : 2U); ++i)
      packed_.emplace_back(workspaceBytes, widest * roundUp(keys_, kernel_.lanes), workers_);
    block_ = {workspaceBytes, widest * blockRows, workers_};
    scores_ = {workspaceBytes, blockRows * pitch_ * (backward_ ? 2 : 1), workers_};
  }

  void run(const Launch& launch) override {
    // Backward, the blocks of a group all add to its gradients, so they stay with one worker.
    const int64_t blocks = shape_[1] / groups_ * divideUp(shape_[2], blockRows);
    parallel(workers_, [&](int worker) {
      const Range share =
          Range{0, shape_[0] * groups_ * blocks}.share(worker, workers_, backward_ ? blocks : 1);
      for (int64_t unit = share.first; unit < share.last; ++unit) {
        const int64_t heads = shape_[1] / groups_;
        const int64_t block = unit % blocks;
        const Place place{launch,
                          worker,
                          unit / blocks / groups_,
                          unit / blocks % groups_,
                          (unit / blocks % groups_ * heads) + (block % heads),
                          Range{0, shape_[2]}.piece(block / heads * blockRows, blockRows)};
        if (unit == share.first || block == 0) begin(place);
        backward_ ? runBackward(place) : runForward(place);
      }
    });
  }

 private:
  /// One block of one head.
  struct Place {
    const Launch& launch;
    int worker;
    int64_t sample;
    int64_t group;
    int64_t head;
    Range queries;
  };

  const float* biasOf(const Place& place, int64_t query) const {
    return static_cast<const float*>(place.launch.inputs[3]) +
           dot({place.sample, place.head, query}, biasStrides_);
  }

  /// Keys at the end with a bias so low have no weight, unless all keys have it.
  Range unmasked(const float* bias) const {
    constexpr float hidden = -1e30F;
    int64_t last = keys_;
    while (last > 0 && bias[last - 1] <= hidden) --last;
    return {0, last > 0 ? last : keys_};
  }

  Range seenBy(const Place& place, int64_t query) const {
    if (isBiased_) return unmasked(biasOf(place, query));
    const int64_t own = query + keys_ - shape_[2];
    Range seen{0, how_.causal ? std::min(own + 1, keys_) : keys_};
    if (how_.window > 0 && how_.window < keys_ + shape_[2])
      seen = {std::max<int64_t>(own - how_.window + 1, 0), std::min(seen.last, own + how_.window)};
    if (place.launch.inputs.size() > first_ + 3)
      seen.last =
          std::min(seen.last, static_cast<const int64_t*>(place.launch.inputs[first_ + 3])[place.sample]);
    return {seen.first, std::max(seen.first, seen.last)};
  }

  /// What any query of the block sees.
  Range seenBy(const Place& place) const {
    return {seenBy(place, place.queries.first).first, seenBy(place, place.queries.last - 1).last};
  }

  /// The group's keys and values, packed: transposed keys, then values forward; and backward keys and
  /// transposed values.
  Panels panels(const Place& place, size_t number) const {
    float* const first = packed_[number].in(place.launch.workspace, place.worker);
    if (number == 1) return {first, keys_, backward_ ? key_.width : value_.width};
    return {first, number == 0 ? key_.width : value_.width, keys_};
  }

  void begin(const Place& place) const {
    const auto pack = [&](size_t number, const Heads& source, size_t input) {
      const Panels to = panels(place, number);
      const float* from = source.at(place.launch.inputs[first_ + input], place.sample, place.group);
      kernel_.pack(to.first, from, number == 1 ? source.strides[2] : 1, number == 1 ? 1 : source.strides[2],
                   to.depth, to.columns);
    };
    pack(0, key_, 1);
    pack(backward_ ? 2 : 1, value_, 2);
    if (!backward_) return;
    pack(1, key_, 1);
    for (const size_t output : {1, 2})
      clear(gradients_[output], place.launch.outputs[output], place, place.group, {0, keys_});
  }

  static void clear(const Heads& heads, void* tensor, const Place& place, int64_t head, Range rows) {
    for (int64_t row = rows.first; row < rows.last; ++row)
      std::fill_n(heads.at(tensor, place.sample, head, row), heads.width, 0);
  }

  /// c[:, columns] = a x b[depth, columns], where the columns are widened to whole panels.
  void multiply(Matrix c, Matrix a, const int64_t* aDepth, int64_t rows, const Panels& b, Range depth,
                Range columns, bool adds = false) const {
    for (int64_t j = columns.first / kernel_.panelWidth * kernel_.panelWidth; j < columns.last;
         j += kernel_.panelWidth) {
      const int64_t width = std::min(kernel_.panelWidth, b.columns - j);
      kernel_.multiply({.a = a.first,
                        .aRows = a.rows,
                        .aDepth = aDepth + depth.first,
                        .b = b.first + (j * b.depth) + (depth.first * roundUp(width, kernel_.lanes)),
                        .c = c.first + j,
                        .cRows = c.rows,
                        .rows = rows,
                        .depth = depth.size(),
                        .columns = width,
                        .accumulate = adds});
    }
  }

  /// The block's rows of a tensor like the query.
  static Matrix rowsOf(const Heads& heads, void* tensor, const Place& place) {
    return {heads.at(tensor, place.sample, place.head, place.queries.first), heads.rows.data()};
  }

  /// Zeroes what the block sees and one query does not.
  static void hide(float* row, Range own, Range all) {
    const int64_t first = std::min(own.first, all.last);
    std::fill(row + all.first, row + first, 0);
    std::fill(row + std::clamp(own.last, first, all.last), row + all.last, 0);
  }

  /// The next head's rows of the operands and the result, as far as this block's go. A head's rows are short
  /// and far apart, so the processor does not fetch them by itself.
  std::array<Lookahead::Region, 4> upcoming(const Place& place) const {
    if (groups_ != shape_[1]) return {};
    const int64_t next = std::min((place.sample * groups_) + place.head + 1, (shape_[0] * groups_) - 1);
    const auto region = [&](const Heads& heads, void* tensor) -> Lookahead::Region {
      const Range rows = Range{0, std::ssize(heads.rows)}.piece(place.queries.first, blockRows);
      if (rows.size() <= 0) return {};
      return {heads.at(tensor, next / groups_, next % groups_, rows.first), heads.width, rows.size(),
              heads.strides[2]};
    };
    const std::vector<void*>& in = place.launch.inputs;
    return {region(query_, in[0]), region(key_, in[1]), region(value_, in[2]),
            region(results_[0], place.launch.outputs[0])};
  }

  void runForward(const Place& place) const {
    const std::vector<void*>& out = place.launch.outputs;
    const int64_t rows = place.queries.size();
    const int64_t biasPitch = isBiased_ ? biasStrides_[2] : 0;
    std::array<Range, blockRows> own;
    Range seen = own[0] = seenBy(place, place.queries.first);
    for (int64_t i = 1; i < rows; ++i) {
      own[i] = isBiased_ && biasPitch == 0 ? own[0] : seenBy(place, place.queries.first + i);
      seen.last = std::max(seen.last, own[i].last);
    }
    const Matrix scores{scores_.in(place.launch.workspace, place.worker), scoreRows_.data()};
    multiply(scores, rowsOf(query_, place.launch.inputs[0], place), steps_.data(), rows, panels(place, 0),
             {0, key_.width}, seen);
    std::array<float, blockRows> largest{};
    std::array<float, blockRows> totals{};
    HWY_DYNAMIC_DISPATCH(toWeights)(scores.first, pitch_, rows, own.data(), static_cast<float>(how_.scale),
                                    isBiased_ ? biasOf(place, place.queries.first) : nullptr, biasPitch,
                                    largest.data(), totals.data(), upcoming(place));
    for (int64_t i = 0; i < rows; ++i) {
      if (own[i].size() < seen.size()) hide(scores.first + (i * pitch_), own[i], seen);
      if (!isBiased_) {
        *results_[1].at(out[1], place.sample, place.head, place.queries.first + i) =
            totals[i] == 0 ? 0 : largest[i] + std::log(totals[i]);
      }
    }
    if (seen.size() == 0) {
      clear(results_[0], out[0], place, place.head, place.queries);
      return;
    }
    // Dividing the results instead is less work, but moves GPT-2's logits three times as far from PyTorch's.
    HWY_DYNAMIC_DISPATCH(divideRows)(scores.first + seen.first, scores.rows, rows, seen.size(),
                                     totals.data());
    multiply(rowsOf(results_[0], out[0], place), scores, steps_.data(), rows, panels(place, 1), seen,
             {0, value_.width});
  }

  void runBackward(const Place& place) const {
    const std::vector<void*>& in = place.launch.inputs;
    const std::vector<void*>& out = place.launch.outputs;
    const Range seen = seenBy(place);
    if (seen.size() == 0) {
      clear(gradients_[0], out[0], place, place.head, place.queries);
      return;
    }
    const int64_t rows = place.queries.size();
    const Matrix weights{scores_.in(place.launch.workspace, place.worker), scoreRows_.data()};
    const Matrix slopes{weights.first + (blockRows * pitch_), scoreRows_.data()};
    const Matrix queries = rowsOf(query_, in[3], place);
    const Matrix dy = rowsOf(results_[0], in[0], place);
    multiply(weights, queries, steps_.data(), rows, panels(place, 0), {0, key_.width}, seen);
    multiply(slopes, dy, steps_.data(), rows, panels(place, 2), {0, value_.width}, seen);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t query = place.queries.first + i;
      const Range own = seenBy(place, query);
      hide(slopes.first + (i * pitch_), own, seen);
      hide(weights.first + (i * pitch_), own, seen);
      const float inner = HWY_DYNAMIC_DISPATCH(innerProduct)(
          dy.first + dy.rows[i], results_[1].at(in[1], place.sample, place.head, query), value_.width);
      HWY_DYNAMIC_DISPATCH(toSlopes)(
          weights.first + (i * pitch_) + own.first, slopes.first + (i * pitch_) + own.first, own.size(),
          static_cast<float>(how_.scale), *results_[2].at(in[2], place.sample, place.head, query), inner);
    }
    multiply(rowsOf(gradients_[0], out[0], place), slopes, steps_.data(), rows, panels(place, 1), seen,
             {0, key_.width});

    // The scores' transpose times the block's rows: the same tables, the other way round.
    const auto addTo = [&](size_t output, Matrix scores, Matrix source, int64_t stride) {
      const Heads& sums = gradients_[output];
      const Panels block{block_.in(place.launch.workspace, place.worker), rows, sums.width};
      kernel_.pack(block.first, source.first, stride, 1, rows, sums.width);
      multiply({sums.at(out[output], place.sample, place.group, seen.first), sums.rows.data()},
               {scores.first + seen.first, steps_.data()}, scoreRows_.data(), seen.size(), block, {0, rows},
               {0, sums.width}, true);
    };
    addTo(1, slopes, queries, query_.strides[2]);
    addTo(2, weights, dy, results_[0].strides[2]);
  }

  const Microkernel& kernel_ = microkernel();
  bool backward_;
  /// Where the query is among the inputs.
  size_t first_;
  bool isBiased_;
  /// 0 along the axes that it is broadcast over.
  Dims biasStrides_;
  Attending how_;
  Heads query_;
  Heads key_;
  Heads value_;
  /// Forward: y and the log. Backward: dy, y and the log.
  std::vector<Heads> results_;
  std::vector<Heads> gradients_;
  /// The query's.
  Dims shape_;
  int64_t groups_;
  int64_t keys_;
  /// From one row of scores to the next.
  int64_t pitch_;
  std::vector<int64_t> scoreRows_;
  std::vector<int64_t> steps_;
  int workers_ = 1;
  std::vector<Scratch<float>> packed_;
  Scratch<float> block_;
  Scratch<float> scores_;
};

bool claim(Call& call) {
  if (call.inputs[0].dtype == DType::f64) return false;
  for (Operand& input : call.inputs) {
    if (input.strides[-1] != 1 && input.shape[-1] > 1) input.require(allAxes(input.shape.size()));
  }
  for (Operand& output : call.outputs) output.require(timeMajor);
  return true;
}

}  // namespace

KernelRule attentionRule() {
  return widening({claim, [](const Call& call, Stream& stream) {
                     return std::make_unique<AttentionKernel>(call, threadsOf(stream));
                   }});
}

}  // namespace trestle::cpu
#endif
