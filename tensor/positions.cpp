#include "tensor/positions.h"

#include "engine/queue.h"
#include "graph/error.h"
#include "graph/ops/math.h"
#include "graph/ops/shape.h"
#include "graph/per_thread.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

/// Attribute: `sizes`.
const Op flattenPositionsOp{
    .name = "flatten_positions",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      return {mapAll({DType::i64, commonType(in).shape}, in, [&](const Scalars& positions) {
        Scalar flat = Scalar(0).to(DType::i64);
        for (int i = 0; i < std::ssize(positions); ++i) {
          const auto size = static_cast<double>(attrs.dims("sizes")[i]);
          const Scalar place = positions[i].to(DType::i64);
          flat = flat * size + select(place < 0, place + size, place);
        }
        return flat;
      })};
    },
};

/// After the indices it takes a fault, and after the positions it gives one: the earlier, or else one of
/// these. A fault is an index and one more than the size of its axis, which is 0 if there is none. All is one
/// loop.
const Op watchedPositionsOp{
    .name = "watched_positions",
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      const auto integer = [](int64_t value) {
        return ExprBuilder::current().constant({.integer = value}, DType::i64);
      };
      const Tensors indices(in.begin(), in.end() - 2);
      Tensors out{apply(flattenPositionsOp, indices, attrs)[0], in[indices.size()], in.back()};
      for (int i = 0; i < std::ssize(indices); ++i) {
        const int64_t size = attrs.dims("sizes")[i];
        const auto ifOutside = [&](Scalar index) {
          const Scalar place = index.to(DType::i64);
          return select((place >= integer(-size)) & (place < integer(size)), integer(INT64_MIN),
                        maximum(place, integer(INT64_MIN + 1)));
        };
        const auto sizeIfAny = [&](Scalar earlier, Scalar found) {
          return select(earlier, earlier, select(equal(found, integer(INT64_MIN)), 0, integer(size + 1)));
        };
        if (indices[i].count() == 0) continue;
        const Tensor worst = mapAs({DType::i64, indices[i].shape()}, ifOutside, indices[i]).max(Axes(), true);
        out[1] = where(out[2], out[1], worst);
        out[2] = map(sizeIfAny, out[2], worst);
      }
      return {out[0], reshape(out[1], {}), reshape(out[2], {})};
    },
};

/// A queue's `check`. Threads share a device's queue, so a fault goes to whichever finds it, and to all that
/// have indexed since they last read: any of those may hold the wrong values.
class Watch {
 public:
  explicit Watch(Queue& queue) : queue_(&queue) {}

  Tensor flatten(Tensors arguments, const Attrs& attrs) {
    if (fault_.empty()) fault_.assign(2, number(queue_->context, {}, DType::i64));
    arguments.insert(arguments.end(), fault_.begin(), fault_.end());
    const Tensors results = runNow(watchedPositionsOp, arguments, attrs, {});
    fault_.assign(results.begin() + 1, results.end());
    cleared() = std::min(cleared(), faults_);
    return results[0];
  }

  void operator()() {
    const Tensors fault = std::exchange(fault_, {});
    if (const int64_t size = fault.empty() ? -1 : read(fault[1]) - 1; size >= 0) {
      message_ = fmt::format("an index is {}, but must be from {} to {}", read(fault[0]), -size, size - 1);
      cleared() = faults_++;
    }
    if (std::exchange(cleared(), INT64_MAX) < faults_) throw InputError("{}", message_);
  }

 private:
  int64_t read(const Tensor& x) const {
    int64_t value = 0;
    queue_->stream->download(&value, Held::of(x).storage->data, sizeof value);
    return value;
  }
  /// How many faults are none of this thread's business.
  int64_t& cleared() const {
    struct Counts : std::map<const Queue*, int64_t> {};
    return perThread<Counts>().try_emplace(queue_, INT64_MAX).first->second;
  }

  Queue* queue_;
  /// On the device. Empty if nothing has been indexed since the last check.
  Tensors fault_;
  int64_t faults_ = 0;
  std::string message_;
};

}  // namespace

Tensor flattenPositions(Tensors indices, const Dims& sizes, Report report) {
  const Attrs attrs{{"sizes", sizes}};
  if (report == Report::now || !runsNow(indices) || Tracer::current() != nullptr ||
      contextOf(indices[0]).isHost()) {
    for (int i = 0; i < sizes.size(); ++i) {
      if (indices[i].hasValues() && indices[i].count() > 0)
        RangeCheck::of(indices[i], -sizes[i], sizes[i] - 1, "an index").runOrDefer();
    }
    return apply(flattenPositionsOp, indices, attrs)[0];
  }
  Queue& queue = *Queue::of(contextOf(indices[0]));
  const std::scoped_lock lock(queue.mutex);
  if (!queue.check) queue.check = Watch(queue);
  return queue.check.target<Watch>()->flatten(std::move(indices), attrs);
}

}  // namespace trestle
