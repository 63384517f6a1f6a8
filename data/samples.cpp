#include "data/samples.h"

#include <cstring>

#include "data/loader.h"
#include "graph/error.h"

namespace trestle {
namespace {

class SamplesInMemory final : public Samples {
 public:
  SamplesInMemory(int64_t size, std::vector<Column> columns, std::vector<Rows> rows)
      : Samples(size, std::move(columns)), rows_(std::move(rows)) {}

  bool isSlow() const override {
    return std::ranges::any_of(rows_, [](const Rows& rows) { return rows.convert != nullptr; });
  }

 private:
  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    const Rows& rows = rows_[column];
    const std::byte* sample = rows.first.get() + (index * rows.stride);
    if (rows.convert) {
      rows.convert(sample, out.data());
    } else {
      std::memcpy(out.data(), sample, out.size());
    }
  }

  std::vector<Rows> rows_;
};

}  // namespace

std::string toString(const Field& field) {
  return fmt::format("the {} of [{}], {}", field.role == Field::Role::input ? "input" : "label", field.name,
                     toColonString(field.shape));
}

Column Column::of(const Field& field, Encoding encoding) {
  if (encoding == Encoding::classIds) return {DType::i32, field.shape.with(-1, 1), encoding};
  return {encoding == Encoding::pixels ? DType::u8 : DType::f32, field.shape, encoding};
}

void Samples::gather(std::span<const int64_t> indices, size_t column, std::byte* out) const {
  if (column >= columns_.size()) throw InputError("there is no column {}, only {}", column, columns_.size());
  const size_t bytes = columns_[column].sampleBytes();
  for (const int64_t index : indices) {
    if (index < 0 || index >= size_) throw InputError("there is no sample {} among {}", index, size_);
    copySample(index, column, {out, bytes});
    out += bytes;
  }
}

std::unique_ptr<Batches> Samples::inOwnOrder(const LoaderOptions& /*options*/) const { return nullptr; }

std::unique_ptr<Samples> samplesInMemory(int64_t size, std::vector<Column> columns, std::vector<Rows> rows) {
  return std::make_unique<SamplesInMemory>(size, std::move(columns), std::move(rows));
}

}  // namespace trestle
