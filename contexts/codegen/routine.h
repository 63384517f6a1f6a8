// What the kernel generator produces: source text for a GPU, and how to launch it.
#pragma once

#include <string>
#include <vector>

#include "engine/call.h"

namespace trestle::codegen {

/// What the generator needs to know about a device.
struct Target {
  /// Multiprocessors, or compute units.
  int processors = 132;
  /// How many neighbouring threads SHUFFLE_XOR reaches; 1 if it is not supported.
  int warp = 32;
  int64_t sharedBytes = int64_t{48} << 10;
  /// How many addresses a kernel can take.
  size_t arguments = 4000;
  /// The most that a block can have: a power of two from 256 up, or 1, which gives the tilings for a CPU.
  int threads = 512;
  /// Whether a block can read what another has written in the same launch, and ATOMIC_ADD exists.
  bool coherent = true;
  /// How many blocks can share their memory as a cluster; 0 before Hopper.
  int cluster = 0;
  /// The most shared memory that a block can ask for; 0 on cards without matrix units for bf16.
  int64_t largestShared = 0;
  /// Whether it has Hopper's matrix instructions, which later cards lack too.
  bool warpgroups = false;
  /// Whether it converts and multiplies 8-bit floats.
  bool fp8 = false;
};

/// An operand that Hopper's copy engine fetches in boxes, with 128-byte lines whose units it reorders.
struct TiledMatrix {
  int argument = 0;
  DType dtype = DType::bf16;
  Dims shape;
  /// Elements from one row to the next.
  int64_t leading = 0;
  Dims box;
};

/// One launch. The text is C, with the macros of dialect.h for all that differs between GPU languages.
struct Source {
  /// The statements of the kernel's function.
  std::string body;
  int64_t blocks = 1;
  int threads = 1;
  /// Blocks in each cluster, if it has any.
  int cluster = 0;
  /// The size of its `extern __shared__` array.
  int64_t sharedBytes = 0;
  /// Text that comes before the kernel.
  std::string functions;
  /// The kernel finds their descriptions in `maps.at`.
  std::vector<TiledMatrix> matrices;
};

/// The launches that carry out one call, in order. All take the same addresses: the call's inputs, its
/// outputs, the workspace, and the counters.
struct Routine {
  explicit Routine(const Call& call)
      : name(call.op->name), operands(static_cast<int>(call.inputs.size() + call.outputs.size())) {}

  int workspaceArgument() const { return operands; }
  int countersArgument() const { return operands + 1; }
  int arguments() const { return operands + 2; }
  /// Sets aside part of the workspace, and returns its offset in bytes.
  int64_t reserve(int64_t bytes);

  std::string name;
  int operands;
  std::vector<Source> steps;
  int64_t workspaceBytes = 0;
  /// How many u32 it needs that are zero before the first run. Every run leaves them zero.
  int64_t counters = 0;
};

}  // namespace trestle::codegen
