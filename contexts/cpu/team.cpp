// A step is a string of short jobs, and the data loader or another program may want a core at any time.
// OpenMP's barriers wait for every thread, so one that is off its core stalls each job for a time slice.
// Here the caller does any share that its helper has not begun, and whoever waits gives way.
#include "contexts/cpu/team.h"

#include <omp.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "engine/system.h"
#include "graph/error.h"
#include "graph/per_thread.h"

namespace trestle::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

thread_local bool flushing = false;

struct Job {
  void (*call)(const void* action, int worker);
  const void* action;
  bool flushes = flushing;

  void run(int worker) const {
    const SubnormalScope scope(flushes);
    call(action, worker);
  }
};

/// Under OMP_PROC_BIND, OpenMP pins the main thread to one core, and a new thread inherits that.
void spreadOverPlaces() {
  std::vector<int> cores;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t first = cores.size();
    cores.resize(first + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cores.data() + first);
  }
  os::bindThread(cores);
}

// The thread's floating-point mode, its bit for flushing subnormals, and a short rest in a spinning loop.
#ifdef __SSE__
constexpr uint64_t flushToZero = _MM_FLUSH_ZERO_ON;
uint64_t floatMode() { return _mm_getcsr(); }
void setFloatMode(uint64_t mode) { _mm_setcsr(mode); }
void rest() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t flushToZero = 1U << 24U;
uint64_t floatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void setFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
/// On a core with one thread, `yield` takes no time at all.
void rest() { asm volatile("isb"); }
#else
constexpr uint64_t flushToZero = 0;
uint64_t floatMode() { return 0; }
void setFloatMode(uint64_t /*mode*/) {}
void rest() {}
#endif

/// What the caller and one helper share. The helper's thread keeps it alive, so nobody has to join that.
class alignas(2 * cacheLine) Mailbox {
 public:
  void post(const Job& job) {
    job_ = job;
    announce(State::posted);
  }
  void close() { announce(State::closed); }

  /// Does the posted job, unless the other side has begun it.
  void tryToRun(int worker) {
    State expected = State::posted;
    if (state_.load() != expected || !state_.compare_exchange_strong(expected, State::taken)) return;
    job_.run(worker);
    state_.store(State::idle, std::memory_order_release);
  }

  void awaitResult() const { awaitChange(State::taken); }

  void serve(int worker) {
    spreadOverPlaces();
    for (State state = state_.load(); state != State::closed; state = state_.load()) {
      if (state == State::posted) {
        tryToRun(worker);
      } else {
        awaitChange(state);
      }
    }
  }

 private:
  enum class State : int { idle, posted, taken, closed };

  void announce(State state) {
    state_.store(state);
    state_.notify_one();
  }

  /// Spins, then yields, and then sleeps if there is no job: only announcements wake a sleeper.
  void awaitChange(State from) const {
    const Clock::time_point began = Clock::now();
    for (int spins = 1; state_.load(std::memory_order_acquire) == from; ++spins) {
      rest();
      if (spins % 16 != 0) continue;
      const Clock::duration waited = Clock::now() - began;
      if (waited > 2ms && from == State::idle) {
        state_.wait(from);
      } else if (waited > 100us) {
        std::this_thread::yield();
      }
    }
  }

  std::atomic<State> state_{State::idle};
  Job job_{};
};

/// The helpers of one calling thread.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    for (const auto& mailbox : mailboxes_) mailbox->close();
  }

  void run(int workers, const Job& job) {
    while (std::ssize(mailboxes_) < workers - 1) {
      const auto mailbox = std::make_shared<Mailbox>();
      try {
        std::thread(&Mailbox::serve, mailbox, static_cast<int>(mailboxes_.size()) + 1).detach();
      } catch (const std::system_error&) {
        throw Error("there is no memory for {} threads, or the system allows no more; set threads lower",
                    workers);
      }
      mailboxes_.push_back(mailbox);
    }
    for (int worker = 1; worker < workers; ++worker) mailboxes_[worker - 1]->post(job);
    job.run(0);
    for (int worker = 1; worker < workers; ++worker) mailboxes_[worker - 1]->tryToRun(worker);
    for (int worker = 1; worker < workers; ++worker) mailboxes_[worker - 1]->awaitResult();
  }

 private:
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;
};

/// OpenMP's threads spin for a while after a library has used them, so until then they get the jobs too.
thread_local Clock::time_point openMpUsed;
thread_local int openMpThreads = 0;

}  // namespace

SubnormalScope::SubnormalScope(bool flush) : changes_(flush && !flushing) {
  if (!changes_) return;
  flushing = true;
  outerMode_ = floatMode();
  setFloatMode(outerMode_ | flushToZero);
}

SubnormalScope::~SubnormalScope() {
  if (!changes_) return;
  flushing = false;
  setFloatMode(outerMode_);
}

OpenMpScope::OpenMpScope(int threads) : outerThreads_(omp_get_max_threads()) {
  // A forked child, as of Python's multiprocessing, would wait for ever for OpenMP threads that it lacks.
  static std::once_flag once;
  std::call_once(once, os::beforeFork, [] { omp_pause_resource_all(omp_pause_soft); });
  omp_set_num_threads(threads);
}

OpenMpScope::~OpenMpScope() {
  openMpThreads = omp_get_max_threads();
  openMpUsed = Clock::now();
  omp_set_num_threads(outerThreads_);
}

int availableCores() {
  static const int quota = os::quotaInCores();
  return quota > 0 ? std::min(quota, omp_get_num_procs()) : omp_get_num_procs();
}

int threadsOf(const Stream& stream) {
  return stream.options.threads > 0 ? stream.options.threads : availableCores();
}

int workersFor(int threads, double cycles) {
  // Handing a share over, and moving its data between caches, take several microseconds between chiplets.
  constexpr double smallestShare = 20000;
  return static_cast<int>(std::clamp<double>(cycles / smallestShare, 1, threads));
}

void runWorkers(int workers, void (*call)(const void*, int), const void* action) {
  if (workers == 1) {
    call(action, 0);
    return;
  }
  const Job job{call, action};
  if (openMpThreads >= workers && Clock::now() - openMpUsed < 50ms) {
#pragma omp parallel for num_threads(openMpThreads) schedule(static)
    for (int worker = 0; worker < workers; ++worker) job.run(worker);
    return;
  }
  perThread<Team>().run(workers, job);
}

}  // namespace trestle::cpu
