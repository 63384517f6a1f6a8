#include "api/c/tensors.h"

#include <climits>
#include <cstring>

namespace trestle::c {
namespace {

/// Valid until the list's handle is destroyed.
template <class List>
auto& tensorOf(void* handle, int64_t index) {
  auto& tensors = find<List>(handle)->tensors;
  if (index < 0 || index >= std::ssize(tensors))
    throw InputError("there is no tensor {} in a list of {}; they count from 0", index, tensors.size());
  return tensors[index];
}

const Dims& shapeOf(const TensorsInfo::Entry& tensor) {
  if (tensor.shape.empty()) throw InputError("a tensor's dimension has not been set");
  return tensor.shape;
}

}  // namespace

void* publishInfo(std::vector<TensorsInfo::Entry> tensors) {
  auto info = std::make_shared<TensorsInfo>();
  info->tensors = std::move(tensors);
  return publish(info);
}

void* publishData(std::vector<NamedArray> tensors) {
  auto data = std::make_shared<TensorsData>();
  data->tensors = std::move(tensors);
  return publish(data);
}

}  // namespace trestle::c

using namespace trestle;
using namespace trestle::c;

int ml_tensors_info_create(ml_tensors_info_h* info) {
  return guarded([&] {
    nonNull(info, "info");
    *info = publishInfo({});
  });
}

int ml_tensors_info_destroy(ml_tensors_info_h info) {
  return guarded([&] { destroy(*find<TensorsInfo>(info)); });
}

int ml_tensors_info_set_count(ml_tensors_info_h info, unsigned int count) {
  return guarded([&] {
    if (count > ML_TENSOR_SIZE_LIMIT)
      throw InputError("a list has at most {} tensors, not {}", ML_TENSOR_SIZE_LIMIT, count);
    find<TensorsInfo>(info)->tensors.resize(count);
  });
}

int ml_tensors_info_get_count(ml_tensors_info_h info, unsigned int* count) {
  return guarded([&] { *nonNull(count, "count") = find<TensorsInfo>(info)->tensors.size(); });
}

int ml_tensors_info_set_tensor_name(ml_tensors_info_h info, unsigned int index, const char* name) {
  return guarded([&] { tensorOf<TensorsInfo>(info, index).name = name == nullptr ? "" : name; });
}

int ml_tensors_info_get_tensor_name(ml_tensors_info_h info, unsigned int index, char** name) {
  return guarded([&] {
    nonNull(name, "name");
    *name = copyForCaller(tensorOf<TensorsInfo>(info, index).name);
  });
}

int ml_tensors_info_set_tensor_type(ml_tensors_info_h info, unsigned int index, ml_tensor_type_e type) {
  return guarded([&] {
    tensorOf<TensorsInfo>(info, index);
    if (type != ML_TENSOR_TYPE_FLOAT32) throw InputError("the only tensor type is ML_TENSOR_TYPE_FLOAT32");
  });
}

int ml_tensors_info_get_tensor_type(ml_tensors_info_h info, unsigned int index, ml_tensor_type_e* type) {
  return guarded([&] {
    tensorOf<TensorsInfo>(info, index);
    *nonNull(type, "type") = ML_TENSOR_TYPE_FLOAT32;
  });
}

int ml_tensors_info_set_tensor_dimension(ml_tensors_info_h info, unsigned int index,
                                         const ml_tensor_dimension dimension) {
  return guarded([&] {
    nonNull(dimension, "dimension");
    const Dims shape{dimension[0], dimension[1], dimension[2], dimension[3]};
    if (shape.count() == 0)
      throw InputError("a dimension is batch, channels, height and width, each at least 1, not {}",
                       toColonString(shape));
    tensorOf<TensorsInfo>(info, index).shape = shape;
  });
}

int ml_tensors_info_get_tensor_dimension(ml_tensors_info_h info, unsigned int index,
                                         ml_tensor_dimension dimension) {
  return guarded([&] {
    const Dims& shape = shapeOf(tensorOf<TensorsInfo>(info, index));
    if (std::ranges::max(shape) > UINT_MAX)
      throw InputError("{} does not fit an ml_tensor_dimension", toColonString(shape));
    std::ranges::copy(shape, nonNull(dimension, "dimension"));
  });
}

int ml_tensors_info_get_tensor_size(ml_tensors_info_h info, int index, size_t* size) {
  return guarded([&] {
    const auto tensors =
        index == -1 ? find<TensorsInfo>(info)->tensors : std::vector{tensorOf<TensorsInfo>(info, index)};
    int64_t count = 0;
    for (const auto& tensor : tensors)
      count = Dims{count + shapeOf(tensor).count()}.count();  // Checks the sum.
    *nonNull(size, "size") = count * sizeof(float);
  });
}

int ml_tensors_data_create(ml_tensors_info_h info, ml_tensors_data_h* data) {
  return guarded([&] {
    nonNull(data, "data");
    const auto list = find<TensorsInfo>(info);
    std::vector<NamedArray> tensors;
    for (const auto& tensor : list->tensors)
      tensors.push_back({tensor.name, Array(DType::f32, shapeOf(tensor))});
    *data = publishData(std::move(tensors));
  });
}

int ml_tensors_data_destroy(ml_tensors_data_h data) {
  return guarded([&] { destroy(*find<TensorsData>(data)); });
}

int ml_tensors_data_get_info(ml_tensors_data_h data, ml_tensors_info_h* info) {
  return guarded([&] {
    nonNull(info, "info");
    const auto list = find<TensorsData>(data);
    std::vector<TensorsInfo::Entry> tensors;
    for (const NamedArray& tensor : list->tensors) tensors.push_back({tensor.name, tensor.array.shape()});
    *info = publishInfo(std::move(tensors));
  });
}

int ml_tensors_data_get_tensor_data(ml_tensors_data_h data, unsigned int index, void** values, size_t* size) {
  return guarded([&] {
    const std::span<std::byte> bytes = tensorOf<TensorsData>(data, index).array.bytes();
    *nonNull(size, "size") = bytes.size();
    *nonNull(values, "values") = bytes.data();
  });
}

int ml_tensors_data_set_tensor_data(ml_tensors_data_h data, unsigned int index, const void* values,
                                    size_t size) {
  return guarded([&] {
    const std::span<std::byte> bytes = tensorOf<TensorsData>(data, index).array.bytes();
    if (size > bytes.size())
      throw InputError("tensor {} has {} bytes, too few for {}", index, bytes.size(), size);
    std::memmove(bytes.data(), nonNull(values, "values"), size);
  });
}
