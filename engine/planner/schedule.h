// A program as a list of calls on buffers: all that the planner decides before any kernel exists.
#pragma once

#include "engine/context.h"
#include "engine/program.h"

namespace trestle {

struct Buffer {
  Context* context = nullptr;
  int64_t bytes = 0;
  /// Set if this is a variable's memory.
  std::shared_ptr<Variable> variable;
  /// Filled by the caller, and kept from run to run.
  bool isInput = false;

  bool isTemporary() const { return !variable && !isInput; }
};

/// Where an operand starts.
struct Place {
  int buffer = 0;
  int64_t offset = 0;  ///< In bytes.

  bool operator==(const Place&) const = default;
};

/// An operand and where it is.
struct Value {
  Operand operand;
  Place place;

  /// The same, starting this many elements further on.
  Value advanced(int64_t elements) const;
};

/// The alignment of an address that is `bytes` past one with this alignment.
int64_t alignmentAt(int64_t alignment, int64_t bytes);

/// Copies the bytes of a gapless tensor from another context to the task's.
extern const Op transferOp;

struct Task {
  Call call;
  Context* context = nullptr;
  std::vector<Place> inputs;
  std::vector<Place> outputs;
  std::vector<std::string> layers;
};

struct Schedule {
  std::vector<Buffer> buffers;
  /// In an order that can be run.
  std::vector<Task> tasks;
  /// Whole buffers; row-major, unless the program is borrowed.
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<Dims> outputStrides;
};

struct Schedules {
  Schedule step;
  /// See Hoisted::prologue.
  Schedule prologue;
};

/// Runs every pass. It asks the contexts what they claim, but touches no device.
Schedules makeSchedules(const Program& program);

/// Gives every tensor a buffer and a layout, and adds the copies between layouts and between engines.
/// The last tasks copy the new values into the variables.
Schedule lower(const Program& program);

/// Has a kernel write the layout that a copy of its output would make; see KernelRule::anyOutputLayout.
void foldCopies(Schedule& schedule);

/// Joins maps and reductions into loops where the context claims them. The last tasks then update variables
/// in place, and do not depend on each other.
void fuse(Schedule& schedule);

/// Has a loop compute a cheap value again instead of loading it, where that moves fewer bytes.
void recompute(Schedule& schedule);

/// Moves those updates forward, and joins them into a few launches.
void placeUpdates(Schedule& schedule);

/// Lowers the peak of memory by running tasks again: for up to 3% more time, or 40% if `hard`.
void shrink(Schedule& schedule, bool hard);

/// Whether it writes a variable.
bool isUpdate(const Schedule& schedule, const Task& task);
/// Makes the task's kernel. If that needs a workspace, the task gets one more output.
std::unique_ptr<Kernel> createKernel(Schedule& schedule, Task& task, Stream& stream);

/// Appends independent tasks of one context: as a single call if it claims that, else in halves.
void addTogether(std::vector<Task>& tasks, std::vector<Task> parts);
/// Adds the names that `layers` does not have yet.
void addLayers(std::vector<std::string>& layers, const std::vector<std::string>& more);
/// A map that copies, and casts if the dtypes differ.
Call copyCall(const Operand& from, const Operand& to);

}  // namespace trestle
