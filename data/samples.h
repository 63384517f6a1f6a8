// Samples as a model asks for them, and as they arrive.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/dtype.h"

namespace trestle {

/// One input or label of a model.
struct Field {
  enum class Role : uint8_t {
    input,
    values,   ///< A regression target.
    classes,  ///< The label of a softmax over W.
    binary,   ///< The label of a sigmoid.
  };

  std::string name;  ///< The layer's, for messages.
  Dims shape;        ///< C:H:W of one sample.
  Role role = Role::input;
  /// If not 0, the input holds ids below this, and so its bytes are not pixels.
  int64_t idCount = 0;
};

/// "the input of [in], 1:28:28" or "the label of [out], 1:1:10".
std::string toString(const Field& field);

/// How a field arrives. The model decodes it on the device, so that fewer bytes are moved.
struct Column {
  enum class Encoding : uint8_t {
    plain,     ///< f32 in the field's shape.
    pixels,    ///< u8 in the field's shape, to be scaled by 1/255.
    classIds,  ///< i32 in the shape C:H:1, each in 0 to W-1, to be expanded one-hot over W.
  };

  DType dtype = DType::f32;
  Dims shape;  ///< Of one sample.
  Encoding encoding = Encoding::plain;

  static Column of(const Field& field, Encoding encoding);
  int64_t sampleBytes() const { return byteSize(dtype, shape.count()); }
  bool operator==(const Column&) const = default;
};

class Batches;
struct LoaderOptions;

/// An opened data set: a column for each field, and samples in any order.
class Samples {
 public:
  Samples(int64_t size, std::vector<Column> columns) : size_(size), columns_(std::move(columns)) {}
  Samples(const Samples&) = delete;
  Samples& operator=(const Samples&) = delete;
  virtual ~Samples() = default;

  /// 0 if it is not known before the end of an epoch.
  int64_t size() const { return size_; }
  const std::vector<Column>& columns() const { return columns_; }
  /// Writes one column of the given samples to `out`, one after another. Safe to call from many threads.
  void gather(std::span<const int64_t> indices, size_t column, std::byte* out) const;
  /// Samples that come only in their own order, and cannot be gathered, read an epoch themselves. Else null.
  virtual std::unique_ptr<Batches> inOwnOrder(const LoaderOptions& options) const;

 private:
  /// Called with `index` and `column` in range.
  virtual void copySample(int64_t index, size_t column, std::span<std::byte> out) const = 0;

  int64_t size_;
  std::vector<Column> columns_;
};

/// Where a column lies in memory: sample i starts `i * stride` bytes after `first`.
struct Rows {
  std::shared_ptr<const std::byte> first;
  int64_t stride;
};

std::unique_ptr<Samples> samplesInMemory(int64_t size, std::vector<Column> columns, std::vector<Rows> rows);

}  // namespace trestle
