// Sharing a kernel's work and its workspace between threads.
#pragma once

#include "engine/context.h"

namespace trestle::cpu {

constexpr int64_t cacheLine = 64;

struct Range {
  int64_t first = 0;
  int64_t last = 0;  ///< One past the end.

  int64_t size() const { return last - first; }
  /// Part `part` of `parts` nearly equal ones, cut at multiples of `grain`. It may be empty.
  Range share(int64_t part, int64_t parts, int64_t grain = 1) const {
    const int64_t grains = divideUp(size(), grain);
    const auto cut = [&](int64_t number) {
      return std::min(last, first + (grains * number / parts * grain));
    };
    return {cut(part), cut(part + 1)};
  }
  /// The piece of at most `length` that starts at `start`.
  Range piece(int64_t start, int64_t length) const { return {start, std::min(last, start + length)}; }
};

/// The length that cuts `count` into the fewest pieces of about `most` or less, as evenly as `grain` allows.
constexpr int64_t evenLength(int64_t count, int64_t most, int64_t grain = 1) {
  return roundUp(divideUp(count, divideUp(count, most)), grain);
}

/// The cores that this process may use.
int availableCores();
int threadsOf(const Stream& stream);
/// How many workers a job of about this many processor cycles is worth.
int workersFor(int threads, double cycles);

/// Surrounds calls to a library that uses OpenMP. It sets the calling thread's team size, and puts it back.
class OpenMpScope {
 public:
  explicit OpenMpScope(int threads);
  OpenMpScope(const OpenMpScope&) = delete;
  OpenMpScope& operator=(const OpenMpScope&) = delete;
  ~OpenMpScope();

 private:
  int outerThreads_;
};

/// While it lives, this thread and its workers flush subnormal results to zero. A model's step does: decaying
/// values such as Adam's moments would otherwise slow some processors a hundredfold. Arm also reads
/// subnormal operands as zero.
class SubnormalScope {
 public:
  explicit SubnormalScope(bool flush = true);
  SubnormalScope(const SubnormalScope&) = delete;
  SubnormalScope& operator=(const SubnormalScope&) = delete;
  ~SubnormalScope();

 private:
  bool changes_;
  uint64_t outerMode_ = 0;
};

void runWorkers(int workers, void (*call)(const void* action, int worker), const void* action);

/// Calls action(worker) once for each worker, and waits. The action must not throw.
template <class Action>
void parallel(int workers, const Action& action) {
  runWorkers(
      workers, [](const void* self, int worker) { (*static_cast<const Action*>(self))(worker); }, &action);
}

/// An array in a kernel's workspace, or one array for each worker.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  /// Grows `workspaceBytes` to make room.
  Scratch(int64_t& workspaceBytes, int64_t count, int64_t copies = 1)
      : offset_(workspaceBytes), pitch_(roundUp(count * static_cast<int64_t>(sizeof(T)), 2 * cacheLine)) {
    workspaceBytes += pitch_ * copies;
  }

  T* in(void* workspace, int64_t copy = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset_ + (copy * pitch_));
  }

 private:
  int64_t offset_ = 0;
  int64_t pitch_ = 0;
};

}  // namespace trestle::cpu
