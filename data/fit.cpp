#include "data/fit.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "graph/error.h"

namespace trestle {
namespace {

using Encoding = Column::Encoding;
using Role = Field::Role;

/// How an array is read as a field.
struct Reading {
  int64_t samples;
  Encoding encoding;
  bool channelsLast = false;
};

bool isFlat(const Dims& shape) { return squeeze(shape).size() <= 1; }

/// Whether the values of one shape can be taken, in order, as the other without scrambling an axis.
bool fits(const Dims& sample, const Dims& wanted) {
  return squeeze(sample) == squeeze(wanted) ||
         (sample.count() == wanted.count() && (isFlat(sample) || isFlat(wanted)));
}

std::optional<Reading> readAs(const Field& field, DType dtype, int64_t samples, const Dims& sample) {
  const Dims& shape = field.shape;
  const Encoding dense = field.role == Role::input && field.idCount == 0 && dtype == DType::u8
                             ? Encoding::pixels
                             : Encoding::plain;
  if (sample != shape && shape[0] > 1 && sample == Dims{shape[1], shape[2], shape[0]})
    return Reading{samples, dense, true};
  if (fits(sample, shape)) return Reading{samples, dense};
  // One float for several outputs is far likelier a wrong regression target than a class.
  const bool takesIds = field.role == Role::classes || (field.role != Role::input && !isFloat(dtype));
  if (takesIds && fits(sample, shape.with(-1, 1))) return Reading{samples, Encoding::classIds};
  return std::nullopt;
}

/// Volumes in the shape C:D:H:W, as a model holds them: with the first axes merged.
Dims withThreeAxes(const Dims& sample, const Field& field) {
  if (sample.size() <= 3) return sample;
  const Dims merged{sample.slice(0, sample.size() - 2).count(), sample[-2], sample[-1]};
  return merged == field.shape ? merged : sample;
}

Reading chooseReading(const SharedArray& source, const Field& field, Batching batching) {
  const auto& [dtype, shape] = source.type;
  std::optional<Reading> reading;
  if (!shape.empty()) {
    const Dims sample = shape == Dims{0} ? field.shape : withThreeAxes(shape.slice(1, shape.size()), field);
    reading = readAs(field, dtype, shape[0], sample);
  }
  // For a flat input of 6, floats in the shape [2, 3] are two samples of the wrong size, not one image.
  const bool couldBeOne = dtype == DType::u8 || !isFlat(field.shape) || isFlat(shape);
  if (!reading && batching == Batching::optional && couldBeOne) reading = readAs(field, dtype, 1, shape);
  if (!reading) {
    throw InputError("{} has the shape {}, so its samples of {} do not fit {}", source.name, toString(shape),
                     shape.size() > 1 ? toColonString(shape.slice(1, shape.size())) : "1 value",
                     toString(field));
  }
  if (reading->samples == 0 && batching == Batching::required)
    throw InputError("{} holds no samples", source.name);
  return *reading;
}

/// Whether a target is 8-bit images, as an autoencoder's is, rather than small numbers or a mask of 0 and 1.
bool isImageTarget(const SharedArray& source, const Field& field, const SharedArray& firstInput) {
  const auto& [dtype, shape] = source.type;
  if (dtype != DType::u8 || (field.role != Role::values && field.role != Role::binary)) return false;
  const bool images = !isFlat(shape.slice(1, shape.size())) || source.type == firstInput.type;
  return images && std::any_of(source.values.get(), source.values.get() + shape.count(),
                               [](std::byte value) { return value > std::byte{1}; });
}

void checkClassIds(const SharedArray& source, const Field& field) {
  std::vector<double> ids(source.type.shape.count());
  copyStrided({std::ssize(ids)}, DType::f64, ids.data(), {1}, source.type.dtype, source.values.get(), {1});
  const int64_t classes = field.shape[-1];
  const auto bad = std::ranges::find_if_not(ids, [&](double id) {
    return id >= (field.skipsNegatives ? INT32_MIN : 0) && id < static_cast<double>(classes) &&
           id == std::floor(id);
  });
  if (bad == ids.end()) return;
  throw InputError("{}, of shape {}: sample {} has the class {}, but {}, takes whole numbers from 0 to {}",
                   source.name, toString(source.type.shape),
                   (bad - ids.begin()) / (field.shape.count() / classes), *bad, toString(field), classes - 1);
}

Rows toRows(const SharedArray& source, const Reading& reading, const Column& column, bool lazily) {
  const DType stored = source.type.dtype;
  if (stored == column.dtype && !reading.channelsLast) return {source.values, column.sampleBytes()};
  const Dims order = reading.channelsLast ? Dims{0, 2, 3, 1} : allAxes(4);
  const auto convert = [=](const std::byte* from, std::byte* to, int64_t samples = 1) {
    const Dims shape{samples, column.shape[0], column.shape[1], column.shape[2]};
    copyStrided(shape, column.dtype, to, denseStrides(shape), stored, from, denseStrides(shape, order));
  };
  if (lazily) return {source.values, byteSize(stored, column.shape.count()), convert};
  Array all(column.dtype, {reading.samples, column.shape.count()});
  convert(source.values.get(), all.bytes().data(), reading.samples);
  return {share(source.name, std::move(all)).values, column.sampleBytes()};
}

}  // namespace

SharedArray share(std::string name, Array array) {
  const auto held = std::make_shared<const Array>(std::move(array));
  return {std::move(name), held->type(), {held, held->bytes().data()}};
}

bool takesProbabilities(const Field& field) {
  return field.role == Role::binary || (field.role == Role::classes && field.shape[-1] > 1);
}

void checkProbabilities(const std::string& name, std::span<const float> values, const Field& field,
                        int64_t firstSample) {
  if (!takesProbabilities(field)) return;
  const auto bad = std::ranges::find_if(values, [](float value) { return value < 0 || value > 1; });
  if (bad == values.end()) return;
  throw InputError("{}: sample {} has the value {}, but {}, takes values from 0 to 1", name,
                   firstSample + ((bad - values.begin()) / field.shape.count()), *bad, toString(field));
}

std::unique_ptr<Samples> fitArrays(const std::vector<SharedArray>& arrays, const std::vector<Field>& fields,
                                   Batching batching) {
  if (arrays.size() != fields.size()) {
    std::vector<std::string> needed(fields.size());
    std::ranges::transform(fields, needed.begin(), [](const Field& field) { return toString(field); });
    throw InputError("{} arrays were given, but the model needs {}: {}", arrays.size(), fields.size(),
                     join(needed, "; "));
  }
  int64_t size = 0;
  std::vector<Column> columns;
  std::vector<Rows> rows;
  for (size_t i = 0; i < fields.size(); ++i) {
    const SharedArray& source = arrays[i];
    const Field& field = fields[i];
    Reading reading = chooseReading(source, field, batching);
    if (i == 0) size = reading.samples;
    if (reading.samples != size) {
      throw InputError("{} has {} samples, but {} has {}", arrays[0].name, size, source.name,
                       reading.samples);
    }
    if (reading.encoding == Encoding::classIds) {
      checkClassIds(source, field);
    } else if (isImageTarget(source, field, arrays[0])) {
      reading.encoding = Encoding::pixels;
    }
    const Column& column = columns.emplace_back(Column::of(field, reading.encoding));
    const bool checked = column.encoding == Encoding::plain && takesProbabilities(field);
    rows.push_back(toRows(source, reading, column, source.onDisk && !checked));
    if (checked) {
      const auto* values = reinterpret_cast<const float*>(rows.back().first.get());
      checkProbabilities(source.name, {values, values + (size * field.shape.count())}, field);
    }
  }
  return samplesInMemory(size, std::move(columns), std::move(rows));
}

}  // namespace trestle
