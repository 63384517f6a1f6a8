// Status codes and tensors for the C interface. In nntrainer's builds these names come from NNStreamer.
#pragma once
// NOLINTBEGIN(modernize-*): this is C.

#include <errno.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/// What every function returns.
typedef enum {
  ML_ERROR_NONE = 0,
  /// A bad argument, handle, setting or file.
  ML_ERROR_INVALID_PARAMETER = -EINVAL,
  ML_ERROR_OUT_OF_MEMORY = -ENOMEM,
  /// Any other failure: a device, a disk, a generator, a run that diverged.
  ML_ERROR_UNKNOWN = -0x40000000,
  // Never returned.
  ML_ERROR_TIMED_OUT = ML_ERROR_UNKNOWN + 1,
  ML_ERROR_NOT_SUPPORTED = ML_ERROR_UNKNOWN + 2,
  ML_ERROR_PERMISSION_DENIED = -EACCES,
} ml_error_e;

/// Tensors are always FLOAT32, and setting another type is refused.
typedef enum {
  ML_TENSOR_TYPE_INT32,
  ML_TENSOR_TYPE_UINT32,
  ML_TENSOR_TYPE_INT16,
  ML_TENSOR_TYPE_UINT16,
  ML_TENSOR_TYPE_INT8,
  ML_TENSOR_TYPE_UINT8,
  ML_TENSOR_TYPE_FLOAT64,
  ML_TENSOR_TYPE_FLOAT32,
  ML_TENSOR_TYPE_INT64,
  ML_TENSOR_TYPE_UINT64,
  ML_TENSOR_TYPE_FLOAT16,
  ML_TENSOR_TYPE_UNKNOWN,
} ml_tensor_type_e;

#define ML_TENSOR_RANK_LIMIT 4
/// The most tensors in one list.
#define ML_TENSOR_SIZE_LIMIT 65536
/// Batch, channels, height and width. Each is at least 1.
typedef unsigned int ml_tensor_dimension[ML_TENSOR_RANK_LIMIT];

/// The names and shapes of a list of tensors.
typedef void* ml_tensors_info_h;
/// A list of tensors with their values, row-major.
typedef void* ml_tensors_data_h;

int ml_tensors_info_create(ml_tensors_info_h* info);
int ml_tensors_info_destroy(ml_tensors_info_h info);
int ml_tensors_info_set_count(ml_tensors_info_h info, unsigned int count);
int ml_tensors_info_get_count(ml_tensors_info_h info, unsigned int* count);
int ml_tensors_info_set_tensor_name(ml_tensors_info_h info, unsigned int index, const char* name);
/// The caller frees `*name`.
int ml_tensors_info_get_tensor_name(ml_tensors_info_h info, unsigned int index, char** name);
int ml_tensors_info_set_tensor_type(ml_tensors_info_h info, unsigned int index, ml_tensor_type_e type);
int ml_tensors_info_get_tensor_type(ml_tensors_info_h info, unsigned int index, ml_tensor_type_e* type);
int ml_tensors_info_set_tensor_dimension(ml_tensors_info_h info, unsigned int index,
                                         const ml_tensor_dimension dimension);
int ml_tensors_info_get_tensor_dimension(ml_tensors_info_h info, unsigned int index,
                                         ml_tensor_dimension dimension);
/// In bytes. The index -1 means all tensors together.
int ml_tensors_info_get_tensor_size(ml_tensors_info_h info, int index, size_t* size);

/// Zeros. It keeps its own copy of `info`.
int ml_tensors_data_create(ml_tensors_info_h info, ml_tensors_data_h* data);
int ml_tensors_data_destroy(ml_tensors_data_h data);
/// The caller destroys `*info`.
int ml_tensors_data_get_info(ml_tensors_data_h data, ml_tensors_info_h* info);
/// The tensor's own memory, to read or write until `data` is destroyed, and its size in bytes.
int ml_tensors_data_get_tensor_data(ml_tensors_data_h data, unsigned int index, void** values, size_t* size);
/// Copies `size` bytes to the start of the tensor.
int ml_tensors_data_set_tensor_data(ml_tensors_data_h data, unsigned int index, const void* values,
                                    size_t size);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)
