// Samples as a model asks for them, and as they arrive.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/dtype.h"
#include "graph/error.h"

namespace trestle {

/// What a data set calls the parts of a field. Any of them may be empty.
struct Names {
  /// The columns of a table.
  std::vector<std::string> columns;
  /// By their numbers. For an input of ids, the words that stand for them.
  std::vector<std::string> classes;
  /// For an input of tokens, the text of a tokenizer.json.
  std::string tokenizer;
};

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
  /// Whether that is known of only a part of it, as when it is split. The rest may hold anything.
  bool partlyIds = false;
  /// Whether the ids only tell things apart, as lengths and positions do not, so that words can stand for
  /// them.
  bool takesWords = true;
  /// Whether a label's class id may be negative, for a row that does not count.
  bool skipsNegatives = false;
  /// From the data that the model was trained on. A data set follows them where it can, and must if they are
  /// kept.
  Names known;
  bool keepsColumns = false;
  bool keepsClasses = false;
};

/// "the input of [in], 1:28:28" or "the label of [out], 1:1:10".
std::string toString(const Field& field);

/// x becomes (x - mean) / deviation. Each has one value, one for each channel, or with a single channel one
/// for each place along W. Both are empty if x stays as it is.
struct Scaling {
  std::vector<float> mean;
  std::vector<float> deviation;

  bool fits(const Dims& shape) const {
    return mean.size() <= 1 || std::ssize(mean) == shape[shape[0] > 1 ? 0 : 2];
  }
  bool operator==(const Scaling&) const = default;
};

/// What the model does to an input on the device. Only training shifts and flips, and before it scales.
struct Transform {
  Scaling scaling;
  /// The largest shift in pixels along H and along W. Zeros move in.
  int64_t shift = 0;
  bool flip = false;
  uint64_t seed = 0;

  bool operator==(const Transform&) const = default;
};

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
  Transform transform;

  static Column of(const Field& field, Encoding encoding);
  int64_t sampleBytes() const { return byteSize(dtype, shape.count()); }
  bool operator==(const Column&) const = default;
};

class Batches;
struct LoaderOptions;

/// An opened data set: a column for each field, and samples in any order.
class Samples {
 public:
  Samples(int64_t size, std::vector<Column> columns)
      : names(columns.size()), size_(size), columns_(std::move(columns)) {}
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
  /// Whether reading takes so much work that several threads should share it.
  virtual bool isSlow() const { return false; }
  /// Where a sample comes from, such as its file.
  virtual std::string placeOf(int64_t index) const { return fmt::format("sample {}", index); }

  /// For each column.
  std::vector<Names> names;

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
  /// If set, turns a stored sample into the column's form.
  std::function<void(const std::byte* from, std::byte* to)> convert;
};

std::unique_ptr<Samples> samplesInMemory(int64_t size, std::vector<Column> columns, std::vector<Rows> rows);

}  // namespace trestle
