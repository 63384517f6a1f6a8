// From a call to the PTX that runs it. Nothing here needs the driver.
#pragma once

#include <trestle_plugin.h>

#include <span>
#include <string>
#include <vector>

namespace trestle::ptx {

/// In every block. The kernels are written for this number.
inline constexpr int64_t blockThreads = 256;

/// One launch, on a grid of `blocks` by `parts`.
struct Step {
  std::string name;
  std::string body;
  int64_t blocks = 1;
  int64_t parts = 1;
};

/// Steps that run in order. Each gets the same pointers: the call's inputs, its outputs, then the workspace.
struct Routine {
  explicit Routine(const TrestleCall& call) : workspace(call.input_count + call.output_count) {}

  /// A whole module, whose one entry has the step's name.
  std::string text(const Step& step) const;

  /// The number of its pointer.
  int workspace;
  int64_t workspaceBytes = 0;
  std::vector<Step> steps;
};

struct Rule {
  const char* op;
  Routine (*write)(const TrestleCall& call, bool deterministic);
  /// As in TrestleRule.
  int32_t (*claim)(void* device, TrestleCall* call);
};

std::span<const Rule> rules();

Routine writeLoop(const TrestleCall& call, bool deterministic);
int32_t claimLoop(void* device, TrestleCall* call);
Routine writeMatmul(const TrestleCall& call, bool deterministic);
Routine writeGather(const TrestleCall& call, bool deterministic);
Routine writeScatterAdd(const TrestleCall& call, bool deterministic);
Routine writeCrossEntropy(const TrestleCall& call, bool deterministic);
int32_t claimCrossEntropy(void* device, TrestleCall* call);

}  // namespace trestle::ptx
