// Runs of tasks in which samples never meet, joined so that a few samples at a time can go through them all.
#pragma once

#include "engine/planner/schedule.h"

namespace trestle {

/// Its `parts` run in order. The call's inputs are theirs, joined, and so are its outputs, but for those that
/// never leave the chain. Attributes: `samples`, and `band`, how many of them fit in a processor's cache.
extern const Op chainOp;

/// Where an operand of a chain's part lies.
struct Link {
  /// `number` counts the part's inputs, then its outputs.
  static Link of(const Call& part, size_t number);

  /// In bytes, from one sample to the next; 0 if all samples share the operand.
  int64_t pitch = 0;
  /// Among the buffers that never leave the chain, or -1 for the call's next input or output.
  int64_t buffer = -1;
  int64_t offset = 0;
};

/// A chain's part, for this many of the samples.
Call withSamples(Call part, int64_t samples);

/// Makes chains on the contexts that claim them, wherever that keeps a large value out of main memory.
void joinChains(Schedule& schedule);

}  // namespace trestle
