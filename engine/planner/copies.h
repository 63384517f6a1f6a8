#pragma once

#include "engine/planner/schedule.h"

namespace trestle {

/// An attribute that a rule's claim adds to a call if its kernel can write outputs with gaps. The rule is
/// then asked again with such outputs, and takes or declines them as they are.
inline constexpr std::string_view spreadsOutputs = "spreads";

/// Has such a kernel write straight into the concatenation that its outputs would be copied to.
void foldConcats(Schedule& schedule);

/// Likewise for a loop that reads nothing of a row after it has begun to store it, but the element that it
/// stores.
inline constexpr std::string_view overwritesInputs = "overwrites";

/// Gives the output of such a loop the buffer of an input that nothing reads later. It is the last pass,
/// since the others take a buffer to have one value.
void reuseInputs(Schedule& schedule);

}  // namespace trestle
