// The text of Hopper's matrix instruction, which names each register of its sums.
#pragma once

#include "contexts/codegen/text.h"
#include "graph/error.h"

namespace trestle::cuda {

/// Defines SUMS, the operands for `f32 d[columns / 2]`, and MULTIPLY(a, b, adds), which takes two
/// descriptors. `types` ends the instruction's name, and `turns` its operands.
inline void defineWgmma(codegen::Code& code, int64_t columns, std::string_view types,
                        std::string_view turns) {
  const int64_t count = columns / 2;
  std::vector<std::string> numbers;
  std::vector<std::string> sums;
  for (int64_t i = 0; i < count; ++i) {
    numbers.push_back(fmt::format("%{}", i));
    sums.push_back(fmt::format("\"+f\"(d[{}])", i));
  }
  code.line("#define SUMS {}", join(sums));
  code.line(
      "#define MULTIPLY(a, b, adds) asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, %{}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{}{} {{{}}}, %{}, %{}, p, 1, 1{}; }}\" "
      ": SUMS : \"r\"(adds), \"l\"(a), \"l\"(b))",
      count, columns, types, join(numbers), count + 1, count + 2, turns);
}

}  // namespace trestle::cuda
