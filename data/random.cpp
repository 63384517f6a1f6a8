#include <cstring>

#include "data/dataset.h"
#include "data/hash.h"

namespace trestle {
namespace {

/// Fills `out` with T values, each made by `draw` from 64 random bits.
template <class T, class Draw>
void fill(std::span<std::byte> out, uint64_t key, const Draw& draw) {
  for (size_t i = 0; i < out.size() / sizeof(T); ++i) {
    const auto value = static_cast<T>(draw(randomBits(key, i)));
    std::memcpy(&out[i * sizeof(T)], &value, sizeof(T));
  }
}

/// Stores nothing: each value is computed from the seed and its position.
class RandomSamples final : public Samples {
 public:
  RandomSamples(int64_t size, const std::vector<Field>& fields, uint64_t seed)
      : Samples(size, columnsFor(fields)), fields_(fields), seed_(seed) {}

 private:
  static std::vector<Column> columnsFor(const std::vector<Field>& fields) {
    std::vector<Column> columns;
    for (const Field& field : fields) {
      const bool ids = field.role == Field::Role::classes && field.shape[-1] > 1;
      columns.push_back(Column::of(field, ids ? Column::Encoding::classIds : Column::Encoding::plain));
    }
    return columns;
  }

  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    const uint64_t key = randomBits(randomBits(seed_, column), index);
    const Field& field = fields_[column];
    if (columns()[column].encoding == Column::Encoding::classIds) {
      fill<int32_t>(out, key, [&](uint64_t bits) { return bits % field.shape[-1]; });
    } else if (field.idCount > 0) {
      fill<float>(out, key, [&](uint64_t bits) { return static_cast<int64_t>(bits % field.idCount); });
    } else if (field.role == Field::Role::binary) {
      fill<float>(out, key, [](uint64_t bits) { return static_cast<int32_t>(bits % 2); });
    } else {
      fill<float>(out, key, [](uint64_t bits) {
        return static_cast<float>(static_cast<int32_t>(bits >> 40U)) * 0x1p-24F;
      });
    }
  }

  std::vector<Field> fields_;
  uint64_t seed_;
};

class RandomDataset final : public Dataset {
 public:
  std::unique_ptr<Samples> open(const std::vector<Field>& fields, uint64_t seed) const override {
    return std::make_unique<RandomSamples>(*samples_, fields, seed);
  }

 private:
  Property<int64_t> samples_{this, "samples", "1024", "The number of samples in an epoch.",
                             kinds::integer(1)};
};

const bool registered = datasetTypes().add<RandomDataset>(
    "random", "Uniform values in 0..1 and random classes, fixed by the seed, for trying or timing a model.");

}  // namespace
}  // namespace trestle
