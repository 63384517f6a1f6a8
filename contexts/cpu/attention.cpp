// Attention, a block of queries at a time. A block's scores stay in the cache, and only the keys that it sees
// are multiplied.
#include "graph/ops/attention.h"

#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/rules.h"
#include "graph/lists.h"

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

/// Turns products into weights. Returns the log of the sum of exponentials.
HWY_FLATTEN float toWeights(float* row, int64_t count, float scale) {
  Vector largest = splat(-INFINITY);
  transform(row, count, row[0], [&](Vector x, int64_t) HWY_ATTR {
    x = hn::Mul(x, splat(scale));
    largest = hn::Max(largest, x);
    return x;
  });
  largest = hn::MaxOfLanes(floats, largest);
  Vector total = splat(0);
  transform(row, count, -INFINITY, [&](Vector x, int64_t) HWY_ATTR {
    x = math::exp(hn::Sub(x, largest));
    total = hn::Add(total, x);
    return x;
  });
  const float sum = hn::GetLane(hn::SumOfLanes(floats, total));
  transform(row, count, 0, [&](Vector x, int64_t) HWY_ATTR { return hn::Mul(x, splat(1 / sum)); });
  return hn::GetLane(largest) + std::log(sum);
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
        how_(Attending::of(call.attrs)),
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

  Range seenBy(const Place& place, int64_t query) const {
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

  /// Zeroes what the block sees and this query does not, and returns what it does.
  Range hide(const Place& place, int64_t query, float* row, Range all) const {
    const Range own = seenBy(place, query);
    const int64_t first = std::min(own.first, all.last);
    std::fill(row + all.first, row + first, 0);
    std::fill(row + std::clamp(own.last, first, all.last), row + all.last, 0);
    return own;
  }

  void runForward(const Place& place) const {
    const std::vector<void*>& out = place.launch.outputs;
    const Range seen = seenBy(place);
    const int64_t rows = place.queries.size();
    const Matrix scores{scores_.in(place.launch.workspace, place.worker), scoreRows_.data()};
    multiply(scores, rowsOf(query_, place.launch.inputs[0], place), steps_.data(), rows, panels(place, 0),
             {0, key_.width}, seen);
    for (int64_t query = place.queries.first; query < place.queries.last; ++query) {
      float* const row = scores.first + ((query - place.queries.first) * pitch_);
      const Range own = hide(place, query, row, seen);
      *results_[1].at(out[1], place.sample, place.head, query) =
          own.size() == 0
              ? 0
              : HWY_DYNAMIC_DISPATCH(toWeights)(row + own.first, own.size(), static_cast<float>(how_.scale));
    }
    if (seen.size() == 0) {
      clear(results_[0], out[0], place, place.head, place.queries);
      return;
    }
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
      hide(place, query, slopes.first + (i * pitch_), seen);
      const Range own = hide(place, query, weights.first + (i * pitch_), seen);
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
