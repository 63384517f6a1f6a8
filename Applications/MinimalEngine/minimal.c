/* A whole engine: memory, two copies and five kernels. It trains every model. */
#include <math.h>
#include <stdlib.h>
#include <trestle_plugin.h>

/* ---- Memory. A buffer is a disguised pointer, so the host crashes if it ever reads one without a copy. ----
 */

static void* disguise(void* pointer) { return (void*)~(uintptr_t)pointer; } /* NOLINT(*-int-to-ptr) */
static char* bytes_at(TrestleMemory memory) { return (char*)disguise(memory.buffer) + memory.offset; }

static void* allocate(void* device, int64_t bytes) {
  void* memory = malloc(bytes);
  return memory != NULL ? disguise(memory) : NULL;
}

static void release(void* device, void* buffer) { free(disguise(buffer)); }

static TrestleStatus upload(void* stream, TrestleMemory to, const void* host, int64_t bytes,
                            TrestleError* error) {
  memcpy(bytes_at(to), host, bytes);
  return TRESTLE_OK;
}

static TrestleStatus download(void* stream, void* host, TrestleMemory from, int64_t bytes,
                              TrestleError* error) {
  memcpy(host, bytes_at(from), bytes);
  return TRESTLE_OK;
}

/* ---- Elements. A value is a float or an integer, as its type says. ---- */

typedef union {
  double real;
  int64_t integer;
} Value;
typedef union {
  float real;
  uint32_t bits;
} Float;

static int is_float(int dtype) { return dtype <= TRESTLE_BF16; }

static Value load(int dtype, const char* data, int64_t i) {
  switch (dtype) {
    case TRESTLE_F32: return (Value){.real = ((const float*)data)[i]};
    case TRESTLE_F64: return (Value){.real = ((const double*)data)[i]};
    case TRESTLE_BF16:
      return (Value){.real = (Float){.bits = (uint32_t)((const uint16_t*)data)[i] << 16}.real};
    case TRESTLE_I64: return (Value){.integer = ((const int64_t*)data)[i]};
    case TRESTLE_I32: return (Value){.integer = ((const int32_t*)data)[i]};
    case TRESTLE_U32: return (Value){.integer = ((const uint32_t*)data)[i]};
    case TRESTLE_I8: return (Value){.integer = ((const int8_t*)data)[i]};
    default: return (Value){.integer = ((const uint8_t*)data)[i]};
  }
}

static int64_t truncated(double x) {
  if (fabs(x) < 0x1p63) return (int64_t)x;
  if (isnan(x)) return 0;
  return x > 0 ? INT64_MAX : INT64_MIN;
}

static void store(int dtype, char* data, int64_t i, int from, Value value) {
  const double real = is_float(from) ? value.real : (double)value.integer;
  const int64_t integer = is_float(from) ? truncated(real) : value.integer;
  const uint32_t bits = (Float){.real = (float)real}.bits;
  switch (dtype) {
    case TRESTLE_F32: ((float*)data)[i] = (float)real; break;
    case TRESTLE_F64: ((double*)data)[i] = real; break;
    case TRESTLE_BF16:
      ((uint16_t*)data)[i] = isnan(real) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      break;
    case TRESTLE_I64: ((int64_t*)data)[i] = integer; break;
    case TRESTLE_I32:
    case TRESTLE_U32: ((uint32_t*)data)[i] = (uint32_t)integer; break;
    default: ((uint8_t*)data)[i] = (uint8_t)integer;
  }
}

static double real_primitive(int primitive, double a, double b, double c) {
  switch (primitive) {
    case TRESTLE_ADD: return a + b;
    case TRESTLE_SUBTRACT: return a - b;
    case TRESTLE_MULTIPLY: return a * b;
    case TRESTLE_MAXIMUM: return a > b || isnan(a) ? a : b;
    case TRESTLE_MINIMUM: return a < b || isnan(a) ? a : b;
    case TRESTLE_LESS: return a < b;
    case TRESTLE_LESS_EQUAL: return a <= b;
    case TRESTLE_EQUAL: return a == b;
    case TRESTLE_SELECT: return a != 0 ? b : c;
    case TRESTLE_DIVIDE: return a / b;
    case TRESTLE_POW: return pow(a, b);
    case TRESTLE_NEGATE: return -a;
    case TRESTLE_ABS: return fabs(a);
    case TRESTLE_RELU: return a < 0 ? 0 : a;
    case TRESTLE_SQRT: return sqrt(a);
    case TRESTLE_EXP: return exp(a);
    case TRESTLE_EXPM1: return expm1(a);
    case TRESTLE_LOG: return log(a);
    case TRESTLE_LOG1P: return log1p(a);
    case TRESTLE_TANH: return tanh(a);
    case TRESTLE_SIGMOID: return 1 / (1 + exp(-a));
    case TRESTLE_ERF: return erf(a);
    case TRESTLE_SIN: return sin(a);
    default: return cos(a);
  }
}

static int64_t integer_primitive(int primitive, int bits, int64_t a, int64_t b, int64_t c) {
  switch (primitive) {
    case TRESTLE_ADD: return (int64_t)((uint64_t)a + b);
    case TRESTLE_SUBTRACT: return (int64_t)((uint64_t)a - b);
    case TRESTLE_MULTIPLY: return (int64_t)((uint64_t)a * b);
    case TRESTLE_MAXIMUM: return a > b ? a : b;
    case TRESTLE_MINIMUM: return a < b ? a : b;
    case TRESTLE_LESS: return a < b;
    case TRESTLE_LESS_EQUAL: return a <= b;
    case TRESTLE_EQUAL: return a == b;
    case TRESTLE_SELECT: return a != 0 ? b : c;
    case TRESTLE_QUOTIENT: return b > 0 ? a / b : 0;
    case TRESTLE_REMAINDER: return b > 0 ? a % b : 0;
    case TRESTLE_BIT_AND: return a & b;
    case TRESTLE_BIT_OR: return a | b;
    case TRESTLE_BIT_XOR: return a ^ b;
    case TRESTLE_SHIFT_LEFT: return (int64_t)((uint64_t)a << (b & (bits - 1)));
    default: return a >> (b & (bits - 1));
  }
}

static Value apply(int primitive, int type, Value a, Value b, Value c) {
  if (is_float(type)) return (Value){.real = real_primitive(primitive, a.real, b.real, c.real)};
  const int64_t result =
      integer_primitive(primitive, type == TRESTLE_U32 ? 32 : 64, a.integer, b.integer, c.integer);
  return (Value){.integer = type == TRESTLE_U32 ? (uint32_t)result : result};
}

/* ---- Indices. `do { ... } while (next(index, shape));` visits every element. ---- */

static int next(int64_t* index, const TrestleDims* shape) {
  for (int64_t axis = shape->rank - 1; axis >= 0; --axis) {
    if (++index[axis] < shape->at[axis]) return 1;
    index[axis] = 0;
  }
  return 0;
}

static int64_t dot(const int64_t* index, const TrestleDims* strides) {
  int64_t offset = 0;
  for (int64_t axis = 0; axis < strides->rank; ++axis) offset += index[axis] * strides->at[axis];
  return offset;
}

static Value get(const TrestleLaunch* launch, int input, const int64_t* index) {
  const TrestleTensor* tensor = &launch->call->inputs[input];
  return load(tensor->dtype, bytes_at(launch->inputs[input]), dot(index, &tensor->strides));
}

static void put(const TrestleLaunch* launch, const int64_t* index, Value value) {
  const TrestleTensor* tensor = launch->call->outputs;
  store(tensor->dtype, bytes_at(launch->outputs[0]), dot(index, &tensor->strides), tensor->dtype, value);
}

/* ---- The five kernels ---- */

static TrestleStatus map(const TrestleLaunch* launch, TrestleError* error) {
  const TrestleCall* call = launch->call;
  const TrestleLoop* loop = call->loop;
  const TrestleInstruction* code = loop->body.code;
  Value* values = calloc(loop->body.length, sizeof(Value));
  if (values == NULL) return trestle_fail(error, "out of memory");
  int64_t index[TRESTLE_MAX_RANK] = {0};
  do {
    for (int i = 0; i < loop->body.length; ++i) {
      const int* args = code[i].args;
      const int64_t n = code[i].integer;
      if (code[i].primitive == TRESTLE_INPUT) {
        values[i] = load(call->inputs[n].dtype, bytes_at(launch->inputs[n]), dot(index, &loop->inputs[n]));
      } else if (code[i].primitive == TRESTLE_CONSTANT) {
        values[i] = is_float(code[i].type) ? (Value){.real = code[i].real} : (Value){.integer = n};
      } else if (code[i].primitive == TRESTLE_POSITION) {
        values[i].integer = dot(index, &loop->body.positions[n]);
      } else if (code[i].primitive == TRESTLE_CAST) {
        store((int)n, (char*)&values[i], 0, code[args[0]].type, values[args[0]]);
        values[i] = load((int)n, (char*)&values[i], 0);
      } else {
        values[i] = apply(code[i].primitive, code[i].type, values[args[0]], values[args[1]], values[args[2]]);
      }
    }
    const int result = loop->body.results[0];
    store(call->outputs->dtype, bytes_at(launch->outputs[0]), dot(index, loop->outputs), code[result].type,
          values[result]);
  } while (next(index, &loop->shape));
  free(values);
  return TRESTLE_OK;
}

static TrestleStatus reduce(const TrestleLaunch* launch, TrestleError* error) {
  const TrestleTensor* y = launch->call->outputs;
  const int combine = (int)trestle_attribute(launch->call, "combine")->integer;
  TrestleDims part = launch->call->inputs->shape; /* What goes into one result. */
  for (int axis = 0; axis < part.rank; ++axis) part.at[axis] /= y->shape.at[axis];
  int64_t row[TRESTLE_MAX_RANK] = {0};
  do {
    int64_t step[TRESTLE_MAX_RANK] = {0};
    int64_t index[TRESTLE_MAX_RANK] = {0};
    Value total = get(launch, 0, row);
    while (next(step, &part)) {
      for (int axis = 0; axis < part.rank; ++axis) index[axis] = row[axis] + step[axis];
      total = apply(combine, y->dtype, total, get(launch, 0, index), total);
    }
    put(launch, row, total);
  } while (next(row, &y->shape));
  return TRESTLE_OK;
}

static TrestleStatus matmul(const TrestleLaunch* launch, TrestleError* error) {
  const TrestleTensor* a = &launch->call->inputs[0];
  const TrestleTensor* b = &launch->call->inputs[1];
  const int64_t last = a->shape.rank - 1;
  int64_t index[TRESTLE_MAX_RANK] = {0};
  do {
    const int64_t row = dot(index, &a->strides) - index[last] * a->strides.at[last];
    const int64_t column = dot(index, &b->strides) - index[last - 1] * b->strides.at[last - 1];
    Value total = {.real = 0};
    for (int64_t k = 0; k < a->shape.at[last]; ++k) {
      total.real += load(a->dtype, bytes_at(launch->inputs[0]), row + k * a->strides.at[last]).real *
                    load(b->dtype, bytes_at(launch->inputs[1]), column + k * b->strides.at[last - 1]).real;
    }
    put(launch, index, total);
  } while (next(index, &launch->call->outputs->shape));
  return TRESTLE_OK;
}

/* Copies `index` to `moved`, looking its place along the axis up in input 1. False if that is outside
 * `shape`. */
static int look_up(const TrestleLaunch* launch, const int64_t* index, int64_t* moved,
                   const TrestleDims* shape) {
  const int64_t axis = trestle_attribute(launch->call, "axis")->integer;
  memcpy(moved, index, TRESTLE_MAX_RANK * sizeof *index);
  moved[axis] = get(launch, 1, &index[axis]).integer;
  return moved[axis] >= 0 && moved[axis] < shape->at[axis];
}

static TrestleStatus gather(const TrestleLaunch* launch, TrestleError* error) {
  int64_t index[TRESTLE_MAX_RANK] = {0};
  int64_t from[TRESTLE_MAX_RANK];
  do {
    put(launch, index,
        look_up(launch, index, from, &launch->call->inputs->shape) ? get(launch, 0, from) : (Value){0});
  } while (next(index, &launch->call->outputs->shape));
  return TRESTLE_OK;
}

static TrestleStatus scatter_add(const TrestleLaunch* launch, TrestleError* error) {
  const TrestleTensor* y = launch->call->outputs; /* Outputs have no gaps, so one sum per offset will do. */
  int64_t count = 1;
  for (int axis = 0; axis < y->shape.rank; ++axis) count *= y->shape.at[axis];
  Value* sums = calloc(count, sizeof(Value));
  if (sums == NULL) return trestle_fail(error, "out of memory");
  int64_t index[TRESTLE_MAX_RANK] = {0};
  int64_t to[TRESTLE_MAX_RANK];
  do {
    if (!look_up(launch, index, to, &y->shape)) continue;
    Value* sum = &sums[dot(to, &y->strides)];
    *sum = apply(TRESTLE_ADD, y->dtype, *sum, get(launch, 0, index), *sum);
  } while (next(index, &launch->call->inputs->shape));
  for (int64_t i = 0; i < count; ++i) store(y->dtype, bytes_at(launch->outputs[0]), i, y->dtype, sums[i]);
  free(sums);
  return TRESTLE_OK;
}

/* ---- The table ---- */

static TrestleStatus open_device(const TrestleHost* host, int32_t number, TrestleDevice* device,
                                 TrestleError* error) {
  strcpy(device->detail, "five plain C kernels");
  device->lacks = 1 << TRESTLE_F16;
  return TRESTLE_OK;
}

static const TrestleRule rules[] = {
    {"map", map}, {"reduce", reduce}, {"matmul", matmul}, {"gather", gather}, {"scatter_add", scatter_add},
};

const TrestlePlugin* trestle_plugin(void) {
  static const TrestlePlugin table = {TRESTLE_PLUGIN_HEADER, .engine = "minimal", .open = open_device,
                                      .allocate = allocate,  .release = release,  .upload = upload,
                                      .download = download,  TRESTLE_RULES(rules)};
  return &table;
}
