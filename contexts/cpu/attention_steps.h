// The vector code of attention over a cache: what is done with one block of keys and values.
#pragma once

#include "contexts/cpu/product/microkernel.h"

namespace trestle::cpu {

constexpr int64_t blockKeys = longestSum;
/// So few queries meet the keys and values where they lie.
constexpr int fewRows = 4;

/// The keys or the values of a block, and those of the next, which are fetched meanwhile.
struct BlockRows {
  const void* const* rows;
  const void* const* next;
  /// Rounded up to whole vectors.
  int64_t count;
  int64_t width;
};

/// What some keys give a query is a *part*: the weighted sum of their values, in `width` floats of whole
/// vectors, and then these.
enum PartField : uint8_t { largestScore, totalWeight };

/// For one dtype.
struct AttentionSteps {
  /// Both pad with zeros to whole vectors.
  void (*widen)(float* to, const void* from, int64_t width, float scale);
  void (*packValues)(float* to, const BlockRows& values);
  /// To [width, blockKeys].
  void (*packKeys)(float* to, const BlockRows& keys);
  /// For `fewRows` rows, with the microkernel's arithmetic. Scores are [fewRows, blockKeys].
  void (*scoreFew)(float* scores, const float* queries, const BlockRows& keys, const float* biases);
  void (*weighFew)(float* parts, int64_t pitch, const float* weights, const BlockRows& values);
  /// Turns scores into weights that are 0 outside `seen`, and sets a part's fields.
  void (*exponentiate)(float* row, int64_t count, Range seen, float* fields);
  void (*merge)(float* whole, const float* part, int64_t width);
  void (*finish)(void* to, const float* whole, int64_t width);
};

/// The best that this processor runs, for f32 or f16.
const AttentionSteps& attentionSteps(DType dtype);

}  // namespace trestle::cpu
