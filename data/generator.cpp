// Samples from a program's own function.
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "data/dataset.h"
#include "data/fit.h"
#include "data/loader.h"

namespace trestle {
namespace {

struct Sample {
  std::vector<std::vector<float>> fields;
  bool last = false;
};

/// A generator cannot be rewound, so its place outlives a pass, and so does what was read ahead: a run that
/// stops within an epoch goes on with the very next sample.
struct Cursor {
  Generator generator;
  std::vector<Column> columns;
  std::deque<Sample> ahead;
  /// How many samples of this epoch have come from the generator, and how many of those have left `ahead`.
  int64_t drawn = 0;
  int64_t taken = 0;
  bool hasSaidLast = false;
  std::atomic<bool> inUse = false;
};

/// `limit` is the most samples that an epoch has.
struct Source {
  std::shared_ptr<Cursor> cursor;
  std::vector<Field> fields;
  int64_t limit;
};

class Pass final : public Batches {
 public:
  Pass(const Source& source, const std::vector<Column>& columns, const LoaderOptions& options)
      : source_(source),
        cursor_(*source.cursor),
        batchSize_(std::min(options.batchSize, kinds::largest)),
        start_(options.firstBatch * batchSize_),
        buffers_(columns.size()) {
    int64_t bytes = sizeof(Sample);
    for (const Column& column : columns) bytes += column.sampleBytes();
    const int64_t batches = std::min(options.prefetch, prefetchLimit / bytes / batchSize_);
    capacity_ = std::max(std::max<int64_t>(batches, 2) * batchSize_, chunkBytes / bytes);

    if (cursor_.inUse.exchange(true)) throw Error("a generator cannot serve two passes at the same time");
    if (std::exchange(cursor_.columns, columns) != columns) {
      cursor_.ahead.clear();  // They were made for another model.
      cursor_.taken = cursor_.drawn;
    }
    thread_ = std::thread([this] { produce(); });
  }
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  ~Pass() override {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    thread_.join();
    cursor_.inUse = false;
  }

  const Batch* next() override {
    if (batch_.last) return nullptr;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return hasBatch() || failure_; });
    if (!hasBatch()) std::rethrow_exception(failure_);
    for (std::vector<float>& buffer : buffers_) buffer.clear();
    for (batch_.size = 0; batch_.size < batchSize_ && !batch_.last; ++batch_.size) {
      const Sample sample = take();
      for (size_t i = 0; i < buffers_.size(); ++i)
        buffers_[i].insert(buffers_[i].end(), sample.fields[i].begin(), sample.fields[i].end());
      batch_.last = sample.last;
    }
    if (hasRoom()) changed_.notify_one();
    batch_.columns.clear();
    for (const std::vector<float>& buffer : buffers_)
      batch_.columns.push_back(std::as_bytes(std::span(buffer)));
    return &batch_;
  }

 private:
  bool holdsLast() const { return !cursor_.ahead.empty() && cursor_.ahead.back().last; }
  bool hasBatch() const { return placed_ && (std::ssize(cursor_.ahead) >= batchSize_ || holdsLast()); }
  bool hasRoom() const { return std::ssize(cursor_.ahead) <= capacity_ / 2; }

  Sample draw() {
    Sample sample;
    std::vector<float*> inputs;
    std::vector<float*> labels;
    for (const Field& field : source_.fields) {
      float* buffer = sample.fields.emplace_back(field.shape.count()).data();
      (field.role == Field::Role::input ? inputs : labels).push_back(buffer);
    }
    const int64_t index = cursor_.drawn;
    if (const int status = cursor_.generator(inputs.data(), labels.data(), &sample.last); status != 0)
      throw Error("the generator returned {} for sample {}", status, index);
    cursor_.hasSaidLast = cursor_.hasSaidLast || sample.last;
    sample.last = sample.last || index + 1 >= source_.limit;
    cursor_.drawn = sample.last ? 0 : index + 1;
    for (size_t i = 0; i < sample.fields.size(); ++i)
      checkProbabilities("the generator", sample.fields[i], source_.fields[i], index);
    return sample;
  }

  Sample take() {
    if (cursor_.ahead.empty()) cursor_.ahead.push_back(draw());
    Sample sample = std::move(cursor_.ahead.front());
    cursor_.ahead.pop_front();
    cursor_.taken = sample.last ? 0 : cursor_.taken + 1;
    return sample;
  }

  /// Drops samples until the pass's first one is next.
  void seek() {
    if (cursor_.taken > start_ && !cursor_.hasSaidLast && !holdsLast() && source_.limit == INT64_MAX) {
      warn(fmt::format("the generator was left at sample {} and may have no end, so it goes on from there",
                       cursor_.taken));
      cursor_.taken = start_;
    }
    while (cursor_.taken > start_ && !stopping_) take();
    while (cursor_.taken < start_ && !stopping_) {
      if (take().last)
        throw InputError("the run stopped at sample {}, but the generator ends sooner", start_);
    }
  }

  void produce() {
    std::unique_lock lock(mutex_, std::defer_lock);
    try {
      seek();
      lock.lock();
      placed_ = true;
      while (!stopping_ && !holdsLast()) {
        if (hasBatch()) changed_.notify_one();
        if (std::ssize(cursor_.ahead) >= capacity_) {
          changed_.wait(lock, [&] { return stopping_ || hasRoom(); });
          continue;
        }
        lock.unlock();
        Sample sample = draw();
        lock.lock();
        cursor_.ahead.push_back(std::move(sample));
      }
    } catch (...) {
      if (!lock) lock.lock();
      failure_ = std::current_exception();
    }
    changed_.notify_one();
  }

  const Source& source_;
  Cursor& cursor_;
  int64_t batchSize_;
  int64_t start_;
  int64_t capacity_ = 0;

  // The caller's.
  std::vector<std::vector<float>> buffers_;
  Batch batch_;

  // The mutex guards these, and the cursor's `ahead` and `taken` once `placed_` is set.
  std::mutex mutex_;
  std::condition_variable changed_;
  bool placed_ = false;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr failure_;

  std::thread thread_;
};

class GeneratedSamples final : public Samples {
 public:
  GeneratedSamples(Source source, std::vector<Column> columns)
      : Samples(0, std::move(columns)), source_(std::move(source)) {}

  std::unique_ptr<Batches> inOwnOrder(const LoaderOptions& options) const override {
    return std::make_unique<Pass>(source_, columns(), options);
  }

 private:
  void copySample(int64_t /*index*/, size_t /*column*/, std::span<std::byte> /*out*/) const override {
    throw Error("a generator's samples come only in order");
  }

  Source source_;
};

class GeneratorDataset final : public Dataset {
 public:
  explicit GeneratorDataset(Generator generator) { cursor_->generator = std::move(generator); }

  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t /*seed*/) const override {
    if (shuffle.valueOr(false)) throw shuffle.error("a generator chooses its own order");
    std::vector<Column> columns;
    columns.reserve(fields.size());
    for (const Field& field : fields) columns.push_back(Column::of(field, Column::Encoding::plain));
    return std::make_unique<GeneratedSamples>(Source{cursor_, fields, samples_.valueOr(INT64_MAX)}, columns);
  }

  std::string label() const override { return "the generator's data set"; }

 private:
  Property<int64_t> samples_{this, "samples", unset, "An epoch ends after this many samples at the latest.",
                             kinds::integer(1)};
  std::shared_ptr<Cursor> cursor_ = std::make_shared<Cursor>();
};

}  // namespace

std::unique_ptr<Dataset> createDataset(Generator generator, const std::vector<std::string>& properties) {
  if (!generator) throw InputError("createDataset was given no generator");
  auto dataset = std::make_unique<GeneratorDataset>(std::move(generator));
  dataset->setProperty(properties);
  return dataset;
}

}  // namespace trestle
