/* The minimal engine with one more kernel: a direct convolution in place of that op's definition. */
#include <trestle_plugin.h>

#define trestle_plugin minimal_plugin
#include "minimal.c" /* NOLINT(bugprone-suspicious-include) */
#undef trestle_plugin

/* Takes f32, and asks for row-major operands. Whatever it declines still runs, through the definition. */
static int32_t claim_conv2d(void* device, TrestleCall* call) {
  trestle_require(&call->inputs[0], NULL);
  trestle_require(&call->inputs[1], NULL);
  trestle_require(&call->outputs[0], NULL);
  return call->inputs[0].dtype == TRESTLE_F32;
}

/* y[b, f, oh, ow] = the sum over c, r, s of x[b, c, ih, iw] * w[f, c, r, s]. */
static TrestleStatus conv2d(const TrestleLaunch* launch, TrestleError* error) {
  const TrestleCall* call = launch->call;
  const int64_t* in = call->inputs[0].shape.at;
  const int64_t* size = trestle_attribute(call, "size")->dims->at;
  const int64_t* stride = trestle_attribute(call, "stride")->dims->at;
  const int64_t* dilation = trestle_attribute(call, "dilation")->dims->at;
  const int64_t* pad = trestle_attribute(call, "pad_before")->dims->at;
  float* y = (float*)bytes_at(launch->outputs[0]);
  int64_t at[TRESTLE_MAX_RANK] = {0};
  do {
    const float* x = (const float*)bytes_at(launch->inputs[0]) + at[0] * in[1] * in[2] * in[3];
    const float* w = (const float*)bytes_at(launch->inputs[1]) + at[1] * in[1] * size[0] * size[1];
    float total = 0;
    for (int64_t r = 0; r < size[0]; ++r) {
      for (int64_t s = 0; s < size[1]; ++s) {
        const int64_t ih = at[2] * stride[0] + r * dilation[0] - pad[0];
        const int64_t iw = at[3] * stride[1] + s * dilation[1] - pad[1];
        if (ih < 0 || ih >= in[2] || iw < 0 || iw >= in[3]) continue;
        for (int64_t c = 0; c < in[1]; ++c)
          total += x[(c * in[2] + ih) * in[3] + iw] * w[(c * size[0] + r) * size[1] + s];
      }
    }
    *y++ = total;
  } while (next(at, &call->outputs[0].shape));
  return TRESTLE_OK;
}

static const TrestleRule more_rules[] = {
    {"map", map},       {"reduce", reduce},           {"matmul", matmul},
    {"gather", gather}, {"scatter_add", scatter_add}, {"conv2d", conv2d, claim_conv2d},
};

const TrestlePlugin* trestle_plugin(void) {
  static TrestlePlugin table;
  table = *minimal_plugin();
  table.engine = "faster";
  table.rules = more_rules;
  table.rule_count = sizeof more_rules / sizeof more_rules[0];
  return &table;
}
