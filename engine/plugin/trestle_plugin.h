/* Trestle's plugin interface, in C99. A plugin is a shared library that defines trestle_plugin(). It need
 * not link to Trestle. docs/add-a-device.md walks through one.
 *
 * Within one major version nothing here moves or changes meaning. Structs that start with a size grow at
 * the end, and each side reads only as much as the other has; all other structs are final. */
#ifndef TRESTLE_PLUGIN_H
#define TRESTLE_PLUGIN_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRESTLE_ABI_MAJOR 1
/* Grows with each addition. A plugin is never given a dtype or a primitive newer than its own minor version.
 */
#define TRESTLE_ABI_MINOR 0
#define TRESTLE_MAX_RANK 8

/* ---- Errors ---- */

typedef int32_t TrestleStatus;
enum { TRESTLE_OK = 0, TRESTLE_FAILED = 1 };

/* Filled in by a function that fails. The user sees it, after the name of the layer. */
typedef struct TrestleError {
  char message[4096];
} TrestleError;

static inline TrestleStatus trestle_fail(TrestleError* error, const char* message) {
  snprintf(error->message, sizeof error->message, "%s", message);
  return TRESTLE_FAILED;
}

/* ---- Tensors ---- */

/* Arithmetic is done in four types: F32 for F32, F16 and BF16; F64; U32; and I64 for the other integers. */
enum {
  TRESTLE_F32 = 0,
  TRESTLE_F64 = 1,
  TRESTLE_F16 = 2,
  TRESTLE_BF16 = 3,
  TRESTLE_I64 = 4,
  TRESTLE_I32 = 5,
  TRESTLE_U32 = 6,
  TRESTLE_I8 = 7,
  TRESTLE_U8 = 8
};

typedef struct TrestleDims {
  int64_t rank;
  int64_t at[TRESTLE_MAX_RANK];
} TrestleDims;

/* A tensor without its memory. It is never empty. */
typedef struct TrestleTensor {
  int32_t dtype;
  /* Not 0 for a weight that this plan does not change; see `prepare`. */
  int32_t steady;
  TrestleDims shape;
  /* In elements. That of an axis of size 1 is 0, so broadcasting needs no special case. */
  TrestleDims strides;
  /* Its offset in its buffer is a multiple of this many bytes, at most 256. */
  int64_t alignment;
} TrestleTensor;

/* A place in a buffer from `allocate`. The host never follows the pointer, so it can be a handle. */
typedef struct TrestleMemory {
  void* buffer;
  int64_t offset; /* In bytes. */
} TrestleMemory;

/* For `claim`: asks for a gapless layout with the axes in this order, outermost first. NULL is row-major. */
static inline void trestle_require(TrestleTensor* tensor, const int* order) {
  int64_t stride = 1;
  for (int i = (int)tensor->shape.rank - 1; i >= 0; --i) {
    const int axis = order != NULL ? order[i] : i;
    tensor->strides.at[axis] = tensor->shape.at[axis] == 1 ? 0 : stride;
    stride *= tensor->shape.at[axis];
  }
  tensor->alignment = 256;
}

/* ---- Scalar expressions: the body of a map ---- */

/* The arguments a, b and c have the instruction's type, except a cast's. NaNs propagate. */
enum {
  TRESTLE_INPUT = 0,    /* The element of input number `integer`. */
  TRESTLE_CONSTANT = 1, /* `real` or `integer`, by type. */
  TRESTLE_POSITION = 2, /* I64: the element's index, dotted with positions[integer]. */
  /* a, as if stored as the dtype `integer` and loaded again. Floats round to nearest even and integers wrap.
   * A float becomes an integer by truncating, saturating at the ends of I64, with 0 for a NaN. */
  TRESTLE_CAST = 3,
  TRESTLE_REDUCE = 4, /* a, combined over the reduced axes with `integer`: ADD, MAXIMUM or MINIMUM. */

  /* Any type. Comparisons give 0 or 1, and SELECT is a != 0 ? b : c. */
  TRESTLE_ADD = 16,
  TRESTLE_SUBTRACT = 17,
  TRESTLE_MULTIPLY = 18,
  TRESTLE_MAXIMUM = 19,
  TRESTLE_MINIMUM = 20,
  TRESTLE_LESS = 21,
  TRESTLE_LESS_EQUAL = 22,
  TRESTLE_EQUAL = 23,
  TRESTLE_SELECT = 24,

  /* Floats. RELU is a < 0 ? 0 : a. */
  TRESTLE_DIVIDE = 64,
  TRESTLE_POW = 65,
  TRESTLE_NEGATE = 66,
  TRESTLE_ABS = 67,
  TRESTLE_RELU = 68,
  TRESTLE_SQRT = 69,
  TRESTLE_EXP = 70,
  TRESTLE_EXPM1 = 71,
  TRESTLE_LOG = 72,
  TRESTLE_LOG1P = 73,
  TRESTLE_TANH = 74,
  TRESTLE_SIGMOID = 75,
  TRESTLE_ERF = 76,
  TRESTLE_SIN = 77,
  TRESTLE_COS = 78,

  /* Integers. QUOTIENT and REMAINDER are C's, but 0 unless b > 0. A shift takes b modulo the width. */
  TRESTLE_QUOTIENT = 128,
  TRESTLE_REMAINDER = 129,
  TRESTLE_BIT_AND = 130,
  TRESTLE_BIT_OR = 131,
  TRESTLE_BIT_XOR = 132,
  TRESTLE_SHIFT_LEFT = 133,
  TRESTLE_SHIFT_RIGHT = 134
};

typedef struct TrestleInstruction {
  int32_t primitive;
  int32_t type;
  int32_t arity;
  /* a, b and c: the numbers of earlier instructions. Those past the arity are 0. */
  int32_t args[3];
  double real;
  int64_t integer;
} TrestleInstruction;

typedef struct TrestleExpression {
  int32_t length;
  int32_t inputs;
  int32_t outputs;
  int32_t position_count;
  const TrestleInstruction* code;
  /* The instruction that gives each output. Storing it casts to the output's dtype. */
  const int32_t* results;
  /* Aligned with the output's shape on the right. */
  const TrestleDims* positions;
} TrestleExpression;

/* A map, a reduce or a fused "loop" in one form, with broadcasting resolved and the axes merged and put in
 * memory order. A row is a position on the kept axes, and its elements run over the reduced ones. */
typedef struct TrestleLoop {
  TrestleDims shape;   /* At least one axis. */
  TrestleDims reduced; /* 1 for each reduced axis. */
  /* Strides along those axes, for each input and each output of the call. */
  const TrestleDims* inputs;
  const TrestleDims* outputs;
  TrestleExpression body;
  /* For each instruction, the longest chain of reductions that it waits for. */
  const int32_t* stages;
  /* How often it must go over a row. With 1, no element needs the result of a reduction. */
  int64_t passes;
} TrestleLoop;

/* ---- Calls ---- */

/* A list, an expression or, if both pointers are NULL, a number in both forms. */
typedef struct TrestleAttribute {
  const char* name;
  int64_t integer;
  double real;
  const TrestleDims* dims;
  const TrestleExpression* expression;
} TrestleAttribute;

/* An op, or a group of ops, on concrete tensors. docs/plugins.md lists each op's operands and attributes. */
typedef struct TrestleCall {
  uint64_t size;
  const char* op;
  int32_t input_count;
  int32_t output_count;
  int32_t attribute_count;
  int32_t part_count;
  TrestleTensor* inputs;
  TrestleTensor* outputs;
  const TrestleAttribute* attributes;
  /* For "map", "reduce" and "loop"; else NULL. */
  const TrestleLoop* loop;
  /* For "together": independent maps and loops. The call's inputs are theirs in order; so are its outputs. */
  const struct TrestleCall* const* parts;
  /* The host's own. */
  void* host;
} TrestleCall;

/* NULL if the call has none of that name. */
static inline const TrestleAttribute* trestle_attribute(const TrestleCall* call, const char* name) {
  for (int32_t i = 0; i < call->attribute_count; ++i) {
    if (strcmp(call->attributes[i].name, name) == 0) return &call->attributes[i];
  }
  return NULL;
}

/* ---- Kernels ---- */

struct TrestleRule;

/* A call and its memory. */
typedef struct TrestleLaunch {
  uint64_t size;
  const TrestleCall* call;
  const struct TrestleRule* rule;
  void* stream; /* From `create_stream`; without that, the device. */
  void* kernel; /* From `create`; without that, NULL. */
  const TrestleMemory* inputs;
  /* A map or loop that updates a weight may get the same memory as an input and as an output, with equal
   * strides, so it must load all of an element's inputs before it stores any of its outputs. */
  const TrestleMemory* outputs;
  TrestleMemory workspace; /* It holds garbage at the start of each run. */
  /* For `record` on a concurrent device: the earlier launches that this one must wait for. */
  const int32_t* after;
  int64_t after_count;
  const char* layers; /* Where it came from, for messages. Never put it in source code. */
} TrestleLaunch;

typedef struct TrestleKernel {
  void* state;
  int64_t workspace_bytes;
  const char* name; /* For profiles; NULL for the op's. It is copied at once. */
} TrestleKernel;

enum {
  /* Offer the op along with the maps that follow it, as the attribute "epilogue". That expression's input 0
   * is the op's result, and its other inputs are the call's last ones, which broadcast. */
  TRESTLE_TAKES_EPILOGUES = 1,
  /* The layouts that `claim` asks of outputs are only preferences: any gapless one will do if it saves a
     copy. */
  TRESTLE_ANY_OUTPUT_LAYOUT = 2
};

/* How a device runs one op. Only `op` and `run` are needed. */
typedef struct TrestleRule {
  const char* op;
  /* Queues the work on launch->stream. */
  TrestleStatus (*run)(const TrestleLaunch* launch, TrestleError* error);
  /* Returns 0 to decline: the op's definition then runs instead, or a group's ops one by one. It may call
   * trestle_require, except on a group or a map, and the planner adds the copies. It is asked several times,
   * from any thread, and only for a group may its answer depend on strides. NULL takes every call as it is.
   */
  int32_t (*claim)(void* device, TrestleCall* call);
  /* Once for each plan, to compile or tune. `call` stays valid until `destroy`. */
  TrestleStatus (*create)(void* stream, const TrestleCall* call, TrestleKernel* kernel, TrestleError* error);
  void (*destroy)(void* stream, void* state);
  /* Before the first run and whenever a steady input has changed: the place to pack weights into a layout of
   * the device's own. Only the steady inputs hold values. */
  TrestleStatus (*prepare)(const TrestleLaunch* launch, TrestleError* error);
  uint64_t flags;
} TrestleRule;

/* ---- Devices ---- */

enum {
  TRESTLE_DEVICE_GPU = 1,       /* `gpu` may mean it, and `auto` prefers it to the CPU. */
  TRESTLE_DEVICE_CONCURRENT = 2 /* `record` can overlap launches, and gets their dependencies. */
};

/* The host zeroes it and sets the size; `open` fills in what applies. */
typedef struct TrestleDevice {
  uint64_t size;
  void* state;
  char detail[256]; /* The device, in a few words. */
  int64_t count;    /* How many devices the engine has; 0 means 1. */
  uint64_t flags;
  uint64_t lacks; /* Bit d is set if it cannot store the dtype d. It is then never given one. */
  /* Rules that are known only now, such as one for each op of the kernel generator. They must outlast the
   * device. For an op that has a rule in the plugin's table too, that one counts. */
  const TrestleRule* rules;
  uint64_t rule_count;
} TrestleDevice;

typedef struct TrestleOptions {
  uint64_t size;
  int32_t threads;       /* For a device on the host's cores; 0 means all. */
  int32_t tf32;          /* Products of F32 may round their operands to TensorFloat-32. */
  int32_t deterministic; /* The same inputs must give the same bits. */
} TrestleOptions;

typedef struct TrestleHost {
  uint64_t size;
  uint32_t major;
  uint32_t minor;
  /* A further table of the host's, such as the kernel generator of trestle_codegen.h; NULL if it has none. */
  const void* (*service)(const char* name);
} TrestleHost;

/* What a library adds: an engine, types written in C++, or both. It must last until the process ends.
 * A stream belongs to one model and one thread at a time; a device is shared by all of them. */
typedef struct TrestlePlugin {
  uint64_t size;
  uint32_t major;
  uint32_t minor;

  /* The engine's name, in lower-case letters, digits, _ and -. NULL if there is no engine. */
  const char* engine;
  /* Called once for `engine` (number 0) or `engine:N`, when it is first used. */
  TrestleStatus (*open)(const TrestleHost* host, int32_t number, TrestleDevice* device, TrestleError* error);
  /* NULL if there is not enough memory. */
  void* (*allocate)(void* device, int64_t bytes);
  void (*release)(void* device, void* buffer);
  /* Both take effect in queue order, and are done with `host` when they return. */
  TrestleStatus (*upload)(void* stream, TrestleMemory to, const void* host, int64_t bytes,
                          TrestleError* error);
  TrestleStatus (*download)(void* stream, void* host, TrestleMemory from, int64_t bytes, TrestleError* error);
  /* "map", "reduce", "matmul", "gather" and "scatter_add" are enough to run every model. */
  const TrestleRule* rules;
  uint32_t rule_count;
  uint32_t rule_size; /* sizeof(TrestleRule), so that rules can grow. */

  /* Everything from here on is optional. */
  TrestleStatus (*create_stream)(void* device, const TrestleOptions* options, void** stream,
                                 TrestleError* error);
  void (*destroy_stream)(void* stream);
  TrestleStatus (*synchronize)(void* stream, TrestleError* error);

  /* Records launches, without running them, to be replayed as one. They stay valid until `destroy_replay`.
   * If it leaves *replay NULL, the host runs them one by one. */
  TrestleStatus (*record)(void* stream, const TrestleLaunch* const* launches, int64_t count, void** replay,
                          TrestleError* error);
  TrestleStatus (*replay)(void* stream, void* replay, TrestleError* error);
  void (*destroy_replay)(void* stream, void* replay);

  /* Layers and optimizers use the C++ library, so they load only into the release they were built for.
   * TRESTLE_PLUGIN_TYPES in engine/plugin/types.h fills these in. */
  const char* release_name;
  TrestleStatus (*add_types)(TrestleError* error);
} TrestlePlugin;

/* The first three members. */
#define TRESTLE_PLUGIN_HEADER \
  .size = sizeof(TrestlePlugin), .major = TRESTLE_ABI_MAJOR, .minor = TRESTLE_ABI_MINOR
/* The three members for an array of rules. */
#define TRESTLE_RULES(array) \
  .rules = (array), .rule_count = sizeof(array) / sizeof((array)[0]), .rule_size = sizeof(TrestleRule)

#ifdef _WIN32
#define TRESTLE_EXPORT __declspec(dllexport)
#else
#define TRESTLE_EXPORT __attribute__((visibility("default")))
#endif

/* The entry point. It should only return the table: devices are touched in `open`. */
TRESTLE_EXPORT const TrestlePlugin* trestle_plugin(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
