// An engine named "remote", for testing the planner with no GPU. It has the cpu engine's kernels, but its
// addresses are not the host's, so a missing copy crashes; and it replays launches in a random order that
// only respects Launch::after, so a missing dependency gives wrong numbers.
#pragma once

namespace trestle::test {

/// Registers it, the first time.
const char* remoteEngine();

}  // namespace trestle::test
