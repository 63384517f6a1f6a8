#include "data/view.h"

#include <cfloat>
#include <cmath>

#include "data/hash.h"
#include "data/loader.h"
#include "graph/error.h"

namespace trestle {
namespace {

constexpr int64_t mostMeasured = 100'000;

class View final : public Samples {
 public:
  View(std::shared_ptr<const Samples> base, std::vector<Column> columns, const Split& split)
      : Samples(split.takesHeldOut ? split.heldOut : base->size() - split.heldOut, std::move(columns)),
        base_(std::move(base)),
        split_(split) {
    names = base_->names;
  }

  std::unique_ptr<Batches> inOwnOrder(const LoaderOptions& options) const override {
    return base_->inOwnOrder(options);
  }
  bool isSlow() const override { return base_->isSlow(); }
  std::string placeOf(int64_t index) const override { return base_->placeOf(inBase(index)); }

 private:
  using Wide = __int128_t;

  int64_t startOf(int64_t stretch) const {
    return static_cast<int64_t>(Wide{stretch} * base_->size() / split_.heldOut);
  }

  int64_t heldOutOf(int64_t stretch) const {
    const int64_t start = startOf(stretch);
    return start + static_cast<int64_t>(randomBits(split_.seed, stretch) % (startOf(stretch + 1) - start));
  }

  int64_t inBase(int64_t index) const {
    if (split_.heldOut == 0) return index;
    if (split_.takesHeldOut) return heldOutOf(index);
    // Each earlier stretch has lost one sample, so this is the last whose start, less its number, is in
    // reach.
    const auto stretch = static_cast<int64_t>(((Wide{index + 1} * split_.heldOut) - 1) / size());
    return index + stretch + (index + stretch >= heldOutOf(stretch) ? 1 : 0);
  }

  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    index = inBase(index);
    base_->gather({&index, 1}, column, out.data());
  }

  std::shared_ptr<const Samples> base_;
  Split split_;
};

/// Sums are taken from each group's first value, so that a large mean does not drown a small spread.
class Moments {
 public:
  explicit Moments(const Column& column) : pixels_(column.encoding == Column::Encoding::pixels) {
    const bool flat = column.shape.count() == column.shape[2];
    groups_.resize(flat && !pixels_ ? column.shape[2] : column.shape[0]);
    run_ = column.shape.count() / std::ssize(groups_);
  }

  void add(std::span<const std::byte> bytes) { pixels_ ? addAs<uint8_t>(bytes) : addAs<float>(bytes); }

  Scaling scaling() const {
    Scaling scaling;
    const double unit = pixels_ ? 255 : 1;
    for (const Group& group : groups_) {
      const double shift = group.sum / group.count;
      const double deviation =
          std::sqrt(std::max((group.squares / group.count) - (shift * shift), 0.0)) / unit;
      if (!std::isfinite(shift)) throw InputError("the data holds NaN or infinite values");
      scaling.mean.push_back(static_cast<float>((group.origin + shift) / unit));
      scaling.deviation.push_back(deviation >= FLT_MIN ? static_cast<float>(deviation) : 1);
    }
    return scaling;
  }

 private:
  struct Group {
    double origin = 0;
    double count = 0;
    double sum = 0;
    double squares = 0;
  };

  template <class T>
  void addAs(std::span<const std::byte> bytes) {
    const std::span values(reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T));
    for (size_t run = 0; run * run_ < values.size(); ++run) {
      Group group = groups_[run % groups_.size()];
      if (group.count == 0) group.origin = values[run * run_];
      for (const T value : values.subspan(run * run_, run_)) {
        group.sum += value - group.origin;
        group.squares += (value - group.origin) * (value - group.origin);
      }
      group.count += static_cast<double>(run_);
      groups_[run % groups_.size()] = group;
    }
  }

  bool pixels_;
  std::vector<Group> groups_;
  /// How many values in a row belong to one group.
  size_t run_;
};

}  // namespace

std::unique_ptr<Samples> viewOf(std::shared_ptr<const Samples> samples,
                                const std::vector<Transform>& transforms, const Split& split) {
  std::vector<Column> columns = samples->columns();
  for (size_t i = 0; i < transforms.size(); ++i) columns.at(i).transform = transforms[i];
  return std::make_unique<View>(std::move(samples), std::move(columns), split);
}

std::vector<Scaling> measureScaling(const Samples& samples, const std::vector<size_t>& columns) {
  std::vector<Moments> moments;
  for (const size_t column : columns) moments.emplace_back(samples.columns()[column]);
  Loader loader(samples, {.batchSize = 16, .shuffle = samples.size() > mostMeasured});
  for (int64_t count = 0; count < std::min(samples.size(), mostMeasured);) {
    const Batch& batch = *loader.next();
    for (size_t i = 0; i < columns.size(); ++i) moments[i].add(batch.columns[columns[i]]);
    count += batch.size;
  }
  std::vector<Scaling> scalings;
  for (const Moments& each : moments) scalings.push_back(each.scaling());
  return scalings;
}

}  // namespace trestle
