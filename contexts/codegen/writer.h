// Writes the kernel of a tiled nest.
#pragma once

#include "contexts/codegen/tiling.h"

namespace trestle::codegen {

/// Appends a launch to the routine, with fewer lanes if shared memory is short. Its sums are taken in an
/// order that depends only on the tiling.
void addStep(Routine& routine, const Nest& nest, Tiling tiling, const Target& target);
/// The same with tileLoop's tiling.
void addStep(Routine& routine, const Nest& nest, const Target& target);
/// Appends one launch for several maps, whose operands follow one another among the call's.
void addMaps(Routine& routine, const std::vector<Nest>& maps, const Target& target);

/// How much shared memory the kernel would need.
int64_t sharedBytes(const Nest& nest, const Tiling& tiling, const Target& target);

}  // namespace trestle::codegen
