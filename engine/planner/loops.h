// Builds one loop out of several map and reduce tasks. fuse.cpp decides which.
#pragma once

#include <optional>

#include "engine/planner/schedule.h"
#include "graph/scalar.h"

namespace trestle {

/// Who writes and who reads each buffer, by task number.
struct Uses {
  explicit Uses(const Schedule& schedule);

  std::vector<std::vector<int>> writers;
  /// An output of the program has a reader past the last task.
  std::vector<std::vector<int>> readers;
};

/// The elements that a task steps through, and the axes that it reduces.
struct Domain {
  Dims shape;
  Dims axes;
  /// Whether it also has reductions over other axes; see talliedLoopOp.
  bool tallied = false;

  /// Nothing unless the task is a map or a reduction that writes a whole buffer.
  static std::optional<Domain> of(const Schedule& schedule, const Task& task);
  /// The domain of a loop that does the work of both, if there is one.
  std::optional<Domain> joinedWith(const Domain& other) const;
};

/// The shape that a map, a reduction or a loop steps through.
const Dims& domainOf(const Call& call);

/// Whether two operands are the same elements in the same positions.
bool sameElements(const Operand& a, Place atA, const Operand& b, Place atB);

/// What a loop's body reads from memory, each operand once.
class Loads {
 public:
  Scalar read(ExprBuilder& builder, const Operand& operand, Place place);
  /// Makes `task` the loop with these results, and gives it the inputs that they need.
  void finish(ExprBuilder& builder, const Scalars& results, const Domain& domain, Task& task) const;

 private:
  std::vector<std::pair<Operand, Place>> loaded_;
};

/// One task that does the work of `members`, which are in ascending order, and stores only what others read.
/// Nothing if a member reads a tally, or another's result through a view, or if the context declines the
/// loop.
std::optional<Task> joinTasks(const Schedule& schedule, const Uses& uses, const std::vector<int>& members,
                              const Domain& domain);

}  // namespace trestle
