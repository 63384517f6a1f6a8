/* An OpenCL driver that only describes itself: four platforms, in the worst order, with at most a device
 * each. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl_icd.h>
#include <string.h>

/* It stands for a platform, its device and their context alike. */
typedef struct Object {
  const cl_icd_dispatch* dispatch;
  const char* name;
  cl_device_type type;
  cl_bool unified;
} Object;

static cl_int answer(const void* value, size_t size, void* to, size_t* size_to) {
  if (to != NULL) memcpy(to, value, size);
  if (size_to != NULL) *size_to = size;
  return CL_SUCCESS;
}

static cl_int platform_info(cl_platform_id id, cl_platform_info name, size_t room, void* to, size_t* size) {
  const char* text = name == CL_PLATFORM_EXTENSIONS ? "cl_khr_icd" : "Mock";
  return answer(text, strlen(text) + 1, to, size);
}

static cl_int device_ids(cl_platform_id id, cl_device_type type, cl_uint room, cl_device_id* to,
                         cl_uint* count) {
  if ((((const Object*)id)->type & type) == 0) return CL_DEVICE_NOT_FOUND;
  if (to != NULL) *to = (cl_device_id)id;
  if (count != NULL) *count = 1;
  return CL_SUCCESS;
}

static cl_int device_info(cl_device_id id, cl_device_info name, size_t room, void* to, size_t* size) {
  const Object* device = (const Object*)id;
  const cl_ulong limit = name == CL_DEVICE_DOUBLE_FP_CONFIG ? 0 : 1024;
  switch (name) {
    case CL_DEVICE_NAME: return answer(device->name, strlen(device->name) + 1, to, size);
    case CL_DEVICE_TYPE: return answer(&device->type, room, to, size);
    case CL_DEVICE_HOST_UNIFIED_MEMORY: return answer(&device->unified, room, to, size);
    case CL_DEVICE_PLATFORM: return answer((const void*)&id, room, to, size);
    default: return answer(&limit, room, to, size);
  }
}

static cl_context create_context(const cl_context_properties* properties, cl_uint count,
                                 const cl_device_id* ids,
                                 void (*notify)(const char*, const void*, size_t, void*), void* user,
                                 cl_int* status) {
  *status = CL_SUCCESS;
  return (cl_context)ids[0];
}

static cl_command_queue create_queue(cl_context context, cl_device_id id,
                                     cl_command_queue_properties properties, cl_int* status) {
  *status = CL_OUT_OF_RESOURCES;
  return NULL;
}

static const cl_icd_dispatch dispatch = {.clGetPlatformInfo = platform_info,
                                         .clGetDeviceIDs = device_ids,
                                         .clGetDeviceInfo = device_info,
                                         .clCreateContext = create_context,
                                         .clCreateCommandQueue = create_queue};
static Object platforms[] = {{&dispatch, "absent", 0, CL_FALSE},
                             {&dispatch, "processor", CL_DEVICE_TYPE_CPU, CL_TRUE},
                             {&dispatch, "integrated", CL_DEVICE_TYPE_GPU, CL_TRUE},
                             {&dispatch, "discrete", CL_DEVICE_TYPE_GPU, CL_FALSE}};

static cl_int platform_ids(cl_uint room, cl_platform_id* to, cl_uint* count) {
  for (cl_uint i = 0; i < room && i < 4; ++i) to[i] = (cl_platform_id)&platforms[i];
  if (count != NULL) *count = 4;
  return CL_SUCCESS;
}

void* clGetExtensionFunctionAddress(const char* func_name) {
  if (strcmp(func_name, "clIcdGetPlatformIDsKHR") == 0) return (void*)platform_ids;
  return strcmp(func_name, "clGetPlatformInfo") == 0 ? (void*)platform_info : NULL;
}
