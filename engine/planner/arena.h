// Packs a schedule's temporary buffers into one block per context, and finds what may run side by side.
#pragma once

#include <map>

#include "engine/planner/schedule.h"

namespace trestle {

struct ArenaLayout {
  /// For each buffer; -1 if it is not temporary or no task touches it.
  std::vector<int64_t> offsets;
  std::map<Context*, int64_t> sizes;
};

/// Rounded up to bufferAlignment.
int64_t aligned(int64_t bytes);

/// Buffers share memory when their lifetimes do not overlap. With `guardBytes` none do, and at least
/// that many unused bytes lie on both sides of each.
ArenaLayout packArenas(const Schedule& schedule, int64_t guardBytes = 0);

/// For each task, the fewest earlier tasks that it must wait for, reuse of memory included.
std::vector<std::vector<int>> findDependencies(const Schedule& schedule, const ArenaLayout& layout);

}  // namespace trestle
