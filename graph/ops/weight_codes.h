// Weights in 8 bits or fewer: the formats, and finding the best scales for them.
#pragma once

#include "graph/ops/codes.h"
#include "graph/scalar.h"

namespace trestle {

struct CodeFormat {
  std::string_view name;
  int bits;
  /// What holds a code in memory. Below 8 bits the codes are small integers, so that integer kernels run
  /// them.
  DType dtype;
  /// The code for so many steps of the scale. Null for a grid with a zero point.
  Scalar (*nearest)(Scalar steps) = nullptr;
  /// Scales to choose from, by the number of steps to the largest weight.
  std::vector<double> reaches;
  /// Below 8 bits, the code that each pattern of bits stands for in a file.
  std::vector<int8_t> levels;
};
const std::vector<CodeFormat>& codeFormats();
/// Null if there is none.
const CodeFormat* findCodeFormat(std::string_view name);

/// With `axis` moved to the front, a weight is cut into `groups` runs, each with a grid of its own.
struct Coding {
  const CodeFormat* format = nullptr;
  int axis = 0;
  int64_t groups = 1;

  bool operator==(const Coding&) const = default;
};

/// The codes are [groups, the rest], and the grid [groups, 1]. Weights that came from codes get those again.
Coded encodeWeight(const Tensor& weight, const Coding& coding);
Tensor decodeWeight(const Coded& coded, int axis, const Dims& shape);

}  // namespace trestle
