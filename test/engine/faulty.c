/* The minimal engine as "faulty", with the defect or oddity that $TRESTLE_FAULT names. */
#include <stddef.h>
#include <trestle_plugin.h>

#define trestle_plugin minimal_plugin
#include "Applications/MinimalEngine/minimal.c" /* NOLINT(bugprone-suspicious-include) */
#undef trestle_plugin

static int has(const char* fault) {
  const char* chosen = getenv("TRESTLE_FAULT");
  return chosen != NULL && strcmp(chosen, fault) == 0;
}

static TrestleStatus faulty_matmul(const TrestleLaunch* launch, TrestleError* error) {
  if (has("kernel_error")) return trestle_fail(error, "the device is on fire");
  TrestleTensor inputs[] = {launch->call->inputs[0], launch->call->inputs[1]};
  TrestleTensor output = launch->call->outputs[0];
  TrestleCall call = *launch->call;
  TrestleLaunch changed = *launch;
  call.inputs = inputs;
  call.outputs = &output;
  changed.call = &call;
  int64_t count = 1;
  for (int axis = 0; axis < output.shape.rank; ++axis) count *= output.shape.at[axis];

  if (has("wrong_stride"))
    trestle_require(&inputs[0], NULL); /* Assumes row-major without having asked for it. */
  if (has("unwritten_tail") && output.shape.at[output.shape.rank - 1] % 4 == 1) {
    output.shape.at[output.shape.rank - 1] -= output.shape.at[output.shape.rank - 1] > 1;
  }
  if (has("past_the_end")) store(output.dtype, bytes_at(launch->outputs[0]), count, TRESTLE_F64, (Value){0});
  return matmul(&changed, error);
}

static TrestleStatus open_faulty(const TrestleHost* host, int32_t number, TrestleDevice* device,
                                 TrestleError* error) {
  if (has("no_device")) return trestle_fail(error, "nothing is plugged in");
  snprintf(device->detail, sizeof device->detail, "device %d", number);
  device->count = 2;
  return TRESTLE_OK;
}

/* A replay that says it was used. */
typedef struct {
  const TrestleLaunch* const* launches;
  int64_t count;
} Recording;

static TrestleStatus record(void* stream, const TrestleLaunch* const* launches, int64_t count, void** replay,
                            TrestleError* error) {
  Recording* recording = malloc(sizeof *recording);
  if (recording == NULL) return trestle_fail(error, "out of memory");
  *recording = (Recording){launches, count};
  *replay = recording;
  fputs("recorded\n", stderr);
  return TRESTLE_OK;
}

static TrestleStatus replay(void* stream, void* replay, TrestleError* error) {
  const Recording* recording = replay;
  for (int64_t i = 0; i < recording->count; ++i) {
    if (recording->launches[i]->rule->run(recording->launches[i], error) != TRESTLE_OK) return TRESTLE_FAILED;
  }
  return TRESTLE_OK;
}

static void destroy_replay(void* stream, void* replay) { free(replay); }

static TrestleStatus must_not_be_called(void* stream, TrestleError* error) {
  return trestle_fail(error, "the host read past the table's size");
}

const TrestlePlugin* trestle_plugin(void) {
  /* As a later release would have them: with members that this one does not know. */
  static struct {
    TrestlePlugin known;
    int64_t later[4];
  } table = {.later = {-1, -1, -1, -1}};
  static struct {
    TrestleRule known;
    int64_t later;
  } longer_rules[] = {{{"map", map}, -1},
                      {{"reduce", reduce}, -1},
                      {{"matmul", faulty_matmul}, -1},
                      {{"gather", gather}, -1},
                      {{"scatter_add", scatter_add}, -1}};

  TrestlePlugin* known = &table.known;
  *known = *minimal_plugin();
  known->engine = has("taken_name") ? "cpu" : "faulty";
  known->open = open_faulty;
  known->rules = &longer_rules[0].known;
  known->rule_size = sizeof longer_rules[0];
  if (has("shorter_table")) {
    known->size = offsetof(TrestlePlugin, create_stream);
    known->synchronize = must_not_be_called;
  }
  if (has("longer_table")) {
    known->size = sizeof table;
    known->minor += 7;
  }
  if (has("recording")) {
    known->record = record;
    known->replay = replay;
    known->destroy_replay = destroy_replay;
  }
  if (has("other_major")) known->major += 1;
  if (has("no_upload")) known->upload = NULL;
  if (has("no_matmul")) known->rule_count = 2;
  if (has("other_release")) {
    known->release_name = "0.0.1";
    known->add_types = (TrestleStatus (*)(TrestleError*))(void (*)(void))abort;
  }
  return has("no_table") ? NULL : known;
}
