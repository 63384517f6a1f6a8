// A loop's body as steps over tiles, each placed where it runs least often.
#pragma once

#include "contexts/cpu/loop/relay.h"
#include "contexts/cpu/loop/tiling.h"

namespace trestle::cpu {

/// A step makes or uses a value: one tile's worth of elements, in a register or in a tensor itself.
struct Step {
  enum class Kind : uint8_t {
    constant,    ///< Fills the value with `bits`.
    position,    ///< Fills it from `access`, whose strides are the weights.
    load,        ///< Points it at the input, or else gathers that into its register.
    compute,     ///< Writes it straight to `access`, if that is set and allows it.
    accumulate,  ///< Combines the first argument into it.
    collapse,    ///< Reduces the first argument within the tile.
    store,       ///< Copies it to the output, unless it is already there.
  };

  Kind kind = Kind::compute;
  DType dtype = DType::f32;
  int value = 0;
  /// Where the value's register starts, in bytes.
  int64_t home = 0;
  /// The value is the same all over the tile, so only one block of it is kept.
  bool isFlat = false;
  /// Fetching ahead in its tensor is left to a relay.
  bool isFetched = false;
  /// If the tiles of a sweep lie apart in its tensor: how many elements ahead the next ones are.
  int lead = 0;
  /// If only the last step, a store, reads its value: the size of its arguments' elements. Else 0.
  int64_t argumentBytes = 0;
  /// See Tiling::compacts.
  bool isCompact = false;
  int arity = 0;
  std::array<int, mostArguments> arguments{};
  /// For each argument: Argument::step.
  std::array<int, mostArguments> steps{};
  /// Among TileProgram::accesses, or -1.
  int access = -1;
  uint64_t bits = 0;
  Compute compute = nullptr;
  Reducer reducer{};
};

struct TileProgram {
  /// An input, an output or a position.
  struct Access {
    int number;
    Dims strides;
    int64_t elementBytes;
    Runs runs;
    /// Null for a position.
    Move move = nullptr;
    /// The elements from its first to its last. Within them, a tile's last block may be read past its end.
    int64_t extent = 0;
    /// For an input that lies along the sweep and leaps along the tile: it is gathered for several tiles at
    /// once, into a panel that starts here among the registers.
    Transposition transposition = nullptr;
    int64_t panel = 0;
    bool isOutput = false;
    /// For an output: the inputs that are still read after its value is computed. If one of them is the same
    /// memory, the value must wait in its register.
    std::vector<int> hazards;
  };

  /// One sweep. A loop that accumulates has one for each of its passes, then one with no `eachTile`.
  struct Phase {
    std::vector<Step> before;
    std::vector<Step> eachTile;
    /// A faster way through parts of `eachTile`.
    std::vector<Relay> relays;
  };

  explicit TileProgram(const Loop& loop);

  Tiling tiling;
  std::vector<Access> accesses;
  /// Run before anything else, by each worker.
  std::vector<Step> once;
  std::vector<Phase> phases;
  /// See Tiling::descends. It stands for the first phase's only step in `eachTile`, and reads these accesses.
  Descent descent = nullptr;
  std::vector<int> descended;
  int values = 0;
  int64_t registerBytes = 0;
};

}  // namespace trestle::cpu
