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

Dims squeeze(const Dims& shape) {
  Dims kept;
  for (const int64_t size : shape) {
    if (size != 1) kept.push_back(size);
  }
  return kept;
}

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

Reading chooseReading(const SharedArray& source, const Field& field, Batching batching) {
  const auto& [dtype, shape] = source.array->type();
  std::optional<Reading> reading;
  if (!shape.empty()) {
    reading = readAs(field, dtype, shape[0], shape == Dims{0} ? field.shape : shape.slice(1, shape.size()));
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
bool isImageTarget(const Array& array, const Field& field, const Array& firstInput) {
  if (array.dtype() != DType::u8 || (field.role != Role::values && field.role != Role::binary)) return false;
  const bool images =
      !isFlat(array.shape().slice(1, array.shape().size())) || array.type() == firstInput.type();
  return images && std::ranges::any_of(array.values<uint8_t>(), [](uint8_t value) { return value > 1; });
}

void checkClassIds(const SharedArray& source, const Field& field) {
  const std::vector<double> ids = source.array->toVector<double>();
  const int64_t classes = field.shape[-1];
  const auto bad = std::ranges::find_if_not(
      ids, [&](double id) { return id >= 0 && id < static_cast<double>(classes) && id == std::floor(id); });
  if (bad == ids.end()) return;
  throw InputError("{}, of shape {}: sample {} has the class {}, but {}, takes whole numbers from 0 to {}",
                   source.name, toString(source.array->shape()),
                   (bad - ids.begin()) / (field.shape.count() / classes), *bad, toString(field), classes - 1);
}

std::shared_ptr<const Array> toColumn(const std::shared_ptr<const Array>& array, const Reading& reading,
                                      const Column& column) {
  if (array->dtype() == column.dtype && !reading.channelsLast) return array;
  const Dims shape{reading.samples, column.shape[0], column.shape[1], column.shape[2]};
  auto result = std::make_shared<Array>(column.dtype, shape);
  copyStrided(shape, column.dtype, result->bytes().data(), denseStrides(shape), array->dtype(),
              array->bytes().data(),
              denseStrides(shape, reading.channelsLast ? Dims{0, 2, 3, 1} : allAxes(4)));
  return result;
}

}  // namespace

void checkProbabilities(const std::string& name, std::span<const float> values, const Field& field,
                        int64_t firstSample) {
  if (field.role != Role::binary && (field.role != Role::classes || field.shape[-1] == 1)) return;
  const auto bad = std::ranges::find_if(values, [](float value) { return value < 0 || value > 1; });
  if (bad == values.end()) return;
  throw InputError("{}: sample {} has the value {}, but {}, takes values from 0 to 1", name,
                   firstSample + ((bad - values.begin()) / field.shape.count()), *bad, toString(field));
}

std::unique_ptr<Samples> fitArrays(const std::vector<SharedArray>& arrays, const std::vector<Field>& fields,
                                   Batching batching) {
  if (arrays.size() != fields.size()) {
    throw InputError("the model needs {} arrays, but {} were given", fields.size(), arrays.size());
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
    } else if (isImageTarget(*source.array, field, *arrays[0].array)) {
      reading.encoding = Encoding::pixels;
    }
    const Column& column = columns.emplace_back(Column::of(field, reading.encoding));
    const std::shared_ptr<const Array> array = toColumn(source.array, reading, column);
    if (column.encoding == Encoding::plain) checkProbabilities(source.name, array->values<float>(), field);
    rows.push_back({{array, array->bytes().data()}, column.sampleBytes()});
  }
  return samplesInMemory(size, std::move(columns), std::move(rows));
}

}  // namespace trestle
