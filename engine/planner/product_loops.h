// A product need never be stored whole: the loops that follow it can take each piece while that is at hand.
#pragma once

#include "engine/planner/schedule.h"

namespace trestle {

/// Its two `parts` are a matmul or scaled matmul with no epilogue, and a loop over the result as one matrix.
/// That result is the loop's input number `product`. The call's inputs are the product's, then the loop's
/// others.
///
/// Every operand and position of the loop has two axes. It names no reduced axes: a reduction runs over those
/// that its output lacks, and nothing else reads it.
extern const Op productLoopOp;

bool isDenseProduct(const Call& call);

/// A task that is further off than this belongs to another part of the program, such as the backward pass.
constexpr int nearTasks = 8;

/// Joins products with loops over their results, and over other matrices that those loops read, where the
/// context claims that. It takes either the loops that update variables or the others.
void joinProductLoops(Schedule& schedule, bool updates);

}  // namespace trestle
