#include "data/images.h"

#include <atomic>
#include <cstring>

#include "data/classes.h"
#include "formats/image.h"
#include "graph/error.h"

namespace trestle {
namespace {

class Images final : public Samples {
 public:
  Images(std::vector<std::string> files, std::vector<Column> columns, int64_t cacheBytes,
         std::vector<int32_t> classes)
      : Samples(std::ssize(files), std::move(columns)),
        files_(std::move(files)),
        classes_(std::move(classes)),
        slots_(std::min(size(), cacheBytes / this->columns()[0].sampleBytes())),
        cache_(
            std::make_unique_for_overwrite<std::byte[]>(slots_.size() * this->columns()[0].sampleBytes())) {}

  bool isSlow() const override { return cached_ < size(); }
  std::string placeOf(int64_t index) const override { return files_[index]; }

 private:
  enum class Slot : uint8_t { empty, filling, full };

  void copySample(int64_t index, size_t column, std::span<std::byte> out) const override {
    if (column > 0) {
      writeClass(classes_[index], columns()[column], out);
      return;
    }
    const bool hasSlot = index < std::ssize(slots_);
    if (hasSlot && slots_[index] == Slot::full) {
      std::memcpy(out.data(), &cache_[index * out.size()], out.size());
      return;
    }
    readImage(files_[index], columns()[0].shape, out);
    if (Slot empty = Slot::empty; hasSlot && slots_[index].compare_exchange_strong(empty, Slot::filling)) {
      std::memcpy(&cache_[index * out.size()], out.data(), out.size());
      slots_[index] = Slot::full;
      ++cached_;
    }
  }

  std::vector<std::string> files_;
  std::vector<int32_t> classes_;
  /// The first samples have a slot each. Every epoch reads them all, so evicting would gain nothing.
  mutable std::vector<std::atomic<Slot>> slots_;
  std::unique_ptr<std::byte[]> cache_;
  mutable std::atomic<int64_t> cached_ = 0;
};

}  // namespace

std::unique_ptr<Samples> samplesFromImages(std::vector<std::string> files, const std::vector<Field>& fields,
                                           int64_t cacheBytes, std::vector<int32_t> classes) {
  checkImageFields(fields);
  std::vector<Column> columns{Column::of(fields[0], Column::Encoding::pixels)};
  if (fields.size() > 1) columns.push_back(classColumn(fields[1]));
  return std::make_unique<Images>(std::move(files), std::move(columns), cacheBytes, std::move(classes));
}

void checkImageFields(const std::vector<Field>& fields) {
  const auto inputs = std::ranges::count(fields, Field::Role::input, &Field::role);
  if (inputs != 1 || fields.size() > 2) {
    throw InputError("images give one input and one label, but the model needs {} and {}", inputs,
                     std::ssize(fields) - inputs);
  }
  if (fields[0].idCount > 0) throw InputError("{}, takes ids, not images", toString(fields[0]));
  if (fields.size() == 2 && fields[1].shape.count() != fields[1].shape[-1])
    throw InputError("an image has one class, which does not fit {}; is a flatten missing?",
                     toString(fields[1]));
}

}  // namespace trestle
