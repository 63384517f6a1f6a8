// Passes that leave only what every engine understands.
#pragma once

#include "engine/program.h"

namespace trestle {

/// Turns each tensor that has values into a variable, with a copy of what it holds now.
Program freezeValues(const Program& program);

/// Holds encoded dtypes as one code to a u8, packing and unpacking them where they enter and leave the
/// program, and replaces derived primitives on engines that lack them.
Program legalize(const Program& program);

}  // namespace trestle
