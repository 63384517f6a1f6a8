// Writes a loop over a matrix, of the kind in productLoopOp, for warps that take a patch of it at a time.
#pragma once

#include "contexts/codegen/values.h"

namespace trestle::cuda {

class PatchLoop {
 public:
  static bool fits(const Call& loop);
  /// What the kernel needs before it.
  static const char* const functions;

  /// The caller defines the pointer of any input whose argument is negative. The outputs are the routine's
  /// last operands. `warps` counts those of the whole launch that run the loop.
  PatchLoop(const Call& loop, std::vector<codegen::Access> inputs, int64_t warps, codegen::Routine& routine,
            codegen::Code& code);

  /// 64 x 64 or 128 x 32.
  Dims patch() const { return {patchElements / (lanesAcross_ * 8), lanesAcross_ * 8}; }

  /// A warp begins, runs any number of patches, and ends. It is told each patch's corner, a uint2, one patch
  /// ahead; one below the matrix stands for none. `release` runs once the caller's inputs have been read.
  /// The code must define `lane`.
  void begin(const std::string& first);
  void run(const std::string& corner, const std::string& next, const std::string& release);
  void end(const std::string& warp);
  /// Appends the launches that combine what the warps have reduced.
  void addTotals(const codegen::Target& target);

 private:
  static constexpr int64_t patchElements = 4096;

  /// A reduction for one output, whose parts wait in the workspace.
  struct Total {
    int output;
    int instruction;
    /// Its parts by its width: the columns, or 1 if it runs over everything.
    Dims shape;
    int64_t offset;

    bool isPerColumn() const { return shape[1] > 1; }
    std::string name() const { return fmt::format("total{}_{}", output, instruction); }
  };

  std::string combined(const Total& total, const std::string& a, const std::string& b) const;
  void defineUniforms();
  void fetch(bool callers, const std::string& row, const std::string& column);
  void runStrip();
  void declare(const Total& total);
  void publish(const Total& total, const std::string& condition, const std::string& place);

  codegen::Nest nest_;
  codegen::Routine& routine_;
  codegen::Code& code_;
  int64_t lanesAcross_ = 8;
  /// The inputs that are loaded a strip ahead.
  std::vector<int> held_;
  std::vector<Total> totals_;
};

}  // namespace trestle::cuda
