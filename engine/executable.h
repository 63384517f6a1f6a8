// A program's kernels, run on memory that its caller holds and that moves from run to run.
#pragma once

#include <list>
#include <span>

#include "engine/planner/arena.h"
#include "engine/queue.h"

namespace trestle {

class Executable {
 public:
  /// The program is borrowed, is all on the queue's engine, and reads no variable that it does not update.
  /// The caller holds the queue's mutex, here and in `run`.
  Executable(std::shared_ptr<Queue> queue, const Program& program);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  const Dims& outputStrides(size_t output) const { return schedule_.outputStrides[output]; }
  size_t launches() const { return launches_.size(); }
  /// Takes the addresses of the inputs, then of the updated variables, then of the outputs.
  void run(std::span<std::byte* const> addresses);

 private:
  /// A pointer in a launch, as an offset from one of the addresses or, after them, from the temporaries.
  struct Binding {
    void** pointer;
    size_t base;
    int64_t offset;
  };
  struct Recording {
    std::vector<std::byte*> addresses;
    std::unique_ptr<Replay> replay;
  };
  Replay* replayFor(std::span<std::byte* const> addresses, std::byte* temporaries);

  std::shared_ptr<Queue> queue_;
  Schedule schedule_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::vector<Launch> launches_;
  std::vector<Binding> bindings_;
  int64_t temporaryBytes_ = 0;
  bool prepared_ = false;
  /// The latest first.
  std::list<Recording> recordings_;
};

}  // namespace trestle
