// The innermost loops on 8-bit codes.
#pragma once

#include <array>

#include "contexts/cpu/team.h"
#include "graph/ops/integer.h"

namespace trestle::cpu {

/// A step multiplies this many neighbouring codes of each row.
constexpr int64_t stepCodes = 4;

/// What becomes of the sums of some columns; see integerConv2dOp. Arrays start at the first of them.
struct CodeFinish {
  /// Of each column's weights, less their zero point. These two have room for whole vectors.
  const int32_t* weightSums;
  const int32_t* weightZeros;
  const float* scale;
  const float* shift;
  std::array<float, IntegerConv2d::numberCount> numbers;
  bool rounds;
  /// At most one addend, laid out like the result, and exactly one result.
  const uint8_t* addendCodes;
  const float* addendFloats;
  uint8_t* codes;
  float* floats;
  int64_t pitch;
};

/// Rows of codes times one panel of weights.
struct CodeBlock {
  /// Step k of row i starts at a[aRows[i] + aSteps[k]].
  const uint8_t* a;
  const int64_t* aRows;
  const int64_t* aSteps;
  int64_t rows;
  int64_t steps;
  /// [steps, the columns in whole vectors, stepCodes].
  const int8_t* b;
  /// At most CodeKernel::panelWidth.
  int64_t columns;
  /// The sum of each row's codes. Null if no weight has a zero point.
  const int32_t* rowSums;
  /// As many bytes as the panel has are fetched from here meanwhile.
  const int8_t* next;
  CodeFinish finish;
};

struct CodeKernel {
  int64_t lanes;
  int64_t panelWidth;

  void (*multiply)(const CodeBlock& block);
  /// For a panel of one column: the plain sums.
  void (*sumRows)(const CodeBlock& block, int32_t* sums);
  /// Column j reads one code at each step, j further on, and b is i32 [steps, the columns in whole vectors].
  /// It reads whole vectors of codes.
  void (*depthwise)(const CodeBlock& block);
  /// to[j] = the largest of from[taps[k] + j].
  void (*largest)(uint8_t* to, const uint8_t* from, const int64_t* taps, int64_t tapCount, int64_t length);
  void (*quantize)(uint8_t* to, const float* from, int64_t count, float scale, float zero);
};

/// The best that this processor runs.
const CodeKernel& codeKernel();

}  // namespace trestle::cpu
