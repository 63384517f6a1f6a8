// Parallel primitives over users' own operators and element types. See docs/primitives.md.
//
// Each runs on the engine that holds its inputs, in order with eager tensor ops. Several inputs broadcast.
// Operators are called from many threads, on the GPU too, and must not throw.
#pragma once

#include "primitives/core.h"
#include "primitives/search.h"
