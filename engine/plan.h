// The executor: a program's kernels, bound to memory and replayed.
#pragma once

#include <span>

#include "engine/planner/arena.h"
#include "engine/planner/collectives.h"
#include "engine/runtime.h"

namespace trestle {

class Plan {
 public:
  struct Timing {
    std::string kernel;
    std::string engine;
    std::string layers;
    double seconds = 0;
  };

  /// Plans the program and creates its kernels. Memory is allocated at the first run.
  Plan(Runtime& runtime, const Program& program);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan();

  /// Sets an input, row-major, for the runs that follow.
  void feed(size_t input, std::span<const std::byte> values);
  /// Sets them all. Small ones go to a device as one transfer.
  void feed(std::span<const std::span<const std::byte>> values);
  /// Queues one run. After the first it allocates nothing, and waits only where engines meet.
  void run();
  /// Waits, and reads an output of the last run. Running another plan of the runtime overwrites it.
  void fetch(size_t output, std::span<std::byte> values);
  /// One run, with each kernel timed.
  std::vector<Timing> profile();

  /// Whether it reads a stored weight that has since been changed. It must then be made again.
  bool isOutdated() const;

  /// Whether it has collectives, so that all ranks must run it together.
  bool isShared() const { return !signature_.empty(); }

  const Schedule& schedule() const { return schedule_; }
  /// Variables, inputs and arenas, on all engines.
  int64_t memoryBytes() const;

 private:
  /// Consecutive tasks of one context, or a single one that has no kernel.
  struct Segment {
    int first;
    int count;
    std::unique_ptr<Replay> replay;
  };

  Plan(Runtime& runtime, Schedule schedule);
  Plan(Runtime& runtime, Schedules schedules);
  std::byte* address(Place place);
  Launch launchOf(int task);
  std::unique_ptr<Replay> record(int first, int count, const std::vector<std::vector<int>>& dependencies);
  void bind();
  uint64_t variablesStamp() const;
  template <class Action>
  void execute(const Action& action);
  void poison();
  void checkGuards();

  Runtime& runtime_;
  Schedule schedule_;
  std::string signature_ = signatureOf(schedule_);
  std::unique_ptr<Plan> prologue_;
  /// For each task; null for a transfer and for a collective on the host. A workspace is the task's last
  /// output.
  std::vector<std::unique_ptr<Kernel>> kernels_;
  ArenaLayout layout_;
  /// The inputs lie one after another on each context, at these offsets by buffer.
  std::map<int, int64_t> inputOffsets_;
  std::map<Context*, int64_t> inputBytes_;
  std::map<Context*, Memory> inputs_;
  std::vector<bool> fed_;
  std::vector<std::byte> staging_;
  std::vector<Segment> segments_;
  /// The variables that the plan writes, and those that the prologue or Kernel::prepare reads.
  std::vector<Variable*> written_;
  std::vector<Variable*> watched_;
  /// Each with its version at the time of planning.
  std::vector<std::pair<std::shared_ptr<Variable>, uint64_t>> stored_;
  uint64_t boundGeneration_ = 0;
  uint64_t preparedStamp_ = 0;
};

}  // namespace trestle
