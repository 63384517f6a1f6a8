// The only file that sees MPI. Its nonblocking collectives move only while they are polled, and are not the
// tuned ones. So what should overlap other work is a blocking call, from a thread of its own.
#include "engine/transport.h"

#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <mutex>
#include <thread>
#include <vector>

#include "graph/error.h"

namespace trestle {
namespace {

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error("MPI failed: {}", text.data());
}

MPI_Datatype summed(DType dtype) {
  switch (dtype) {
    case DType::f32: return MPI_FLOAT;
    case DType::f64: return MPI_DOUBLE;
    case DType::i64: return MPI_INT64_T;
    default: throw Error("ranks cannot add up {}", toString(dtype));
  }
}

int narrowed(int64_t count) {
  if (count > INT32_MAX)
    throw Error("MPI takes at most {} elements from a rank, and not {}", INT32_MAX, count);
  return static_cast<int>(count);
}

int sizeOf(MPI_Comm ranks) {
  int size = 0;
  check(MPI_Comm_size(ranks, &size));
  return size;
}

void perform(const Exchange& exchange, MPI_Comm ranks) {
  const auto& [kind, dtype, from, to, count] = exchange;
  if (kind == Exchange::Kind::allGather) {
    const int bytes = narrowed(byteSize(dtype, count));
    check(MPI_Allgather(from, bytes, MPI_BYTE, to, bytes, MPI_BYTE, ranks));
  } else if (kind == Exchange::Kind::reduceScatter) {
    // Open MPI 4 has no ring for the form with equal counts. It adds these up in an int.
    const int size = sizeOf(ranks);
    const std::vector counts(size, narrowed(count * size) / size);
    check(MPI_Reduce_scatter(from, to, counts.data(), summed(dtype), MPI_SUM, ranks));
  } else {
    constexpr int64_t piece = int64_t{1} << 28;
    for (int64_t done = 0; done < count; done += piece) {
      check(MPI_Allreduce(MPI_IN_PLACE, static_cast<std::byte*>(to) + byteSize(dtype, done),
                          narrowed(std::min(piece, count - done)), summed(dtype), MPI_SUM, ranks));
    }
  }
}

/// mpirun starts each rank as a group of processes, whose leader may be a script around this one.
pid_t launcherProcess() {
  std::ifstream status(fmt::format("/proc/{}/status", getpgrp()));
  std::string word;
  while (status >> word && word != "PPid:") continue;
  pid_t parent = 0;
  status >> parent;
  return parent;
}

/// Unless told otherwise, mpirun binds each rank of a job of one or two to a single core.
void undoDefaultBinding(int size) {
  const auto isSet = [](const char* variable) { return std::getenv(variable) != nullptr; };
  if (size > 2 || !isSet("OMPI_MCA_orte_bound_at_launch") || isSet("OMPI_MCA_hwloc_base_binding_policy") ||
      isSet("OMPI_MCA_rmaps_base_mapping_policy"))
    return;
  cpu_set_t cores;
  if (sched_getaffinity(launcherProcess(), sizeof cores, &cores) == 0 && CPU_COUNT(&cores) > size)
    sched_setaffinity(0, sizeof cores, &cores);
}

int countCoreSharers(MPI_Comm host, const cpu_set_t& own) {
  std::vector<cpu_set_t> all(sizeOf(host));
  check(MPI_Allgather(&own, sizeof own, MPI_BYTE, all.data(), sizeof own, MPI_BYTE, host));
  int sharers = 0;
  for (cpu_set_t& other : all) {
    CPU_AND(&other, &other, &own);
    sharers += CPU_COUNT(&other) > 0 ? 1 : 0;
  }
  return std::max(sharers, 1);
}

class MpiTransport final : public Transport {
 public:
  MpiTransport() {
    int running = 0;
    int threading = 0;
    check(MPI_Initialized(&running));
    ownsMpi = running == 0;
    // A thread that waits for other ranks must leave its core to the one that computes.
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
    check(ownsMpi ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading)
                  : MPI_Query_thread(&threading));
    if (threading < MPI_THREAD_MULTIPLE) throw Error("MPI must be started with MPI_THREAD_MULTIPLE");
    for (MPI_Comm* lane : {&foreground_, &background_}) {
      check(MPI_Comm_dup(MPI_COMM_WORLD, lane));
      check(MPI_Comm_set_errhandler(*lane, MPI_ERRORS_RETURN));
    }
    check(MPI_Comm_rank(foreground_, &rank));
    size = sizeOf(foreground_);
    undoDefaultBinding(size);
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(foreground_, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host));
    check(MPI_Comm_rank(host, &localRank));
    cpu_set_t cores{};
    sched_getaffinity(0, sizeof cores, &cores);
    coreSharers = countCoreSharers(host, cores);
    // Within a host an exchange is all work and no waiting, so without a core for it a thread only
    // interrupts.
    overlaps_ = sizeOf(host) < size || CPU_COUNT(&cores) > coreSharers;
    check(MPI_Comm_free(&host));
    if (overlaps_) std::thread([this] { serve(); }).detach();
  }

  void run(const Exchange& exchange) override { perform(exchange, foreground_); }

  uint64_t post(const Exchange& exchange) override {
    if (!overlaps_) {
      perform(exchange, background_);
      return ++done_;
    }
    const std::scoped_lock lock(mutex_);
    queue_.push_back(exchange);
    changed_.notify_all();
    return done_ + queue_.size();
  }

  void await(uint64_t ticket) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= ticket || failure_; });
    if (failure_) std::rethrow_exception(failure_);
  }

  bool gather(const void* own, void* all, int bytes, double seconds) override {
    const auto began = std::chrono::steady_clock::now();
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, foreground_, &request));
    while (true) {
      int arrived = 0;
      check(MPI_Test(&request, &arrived, MPI_STATUS_IGNORE));
      const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
      if (arrived != 0 || waited.count() > seconds) return arrived != 0;
      // Some rank is at longer work, such as saving.
      if (waited.count() > 0.1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  void finish() override {
    if (ownsMpi) MPI_Finalize();
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!failure_) {
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const Exchange exchange = queue_.front();
      lock.unlock();
      std::exception_ptr failure;
      try {
        perform(exchange, background_);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      failure_ = failure;
      queue_.pop_front();
      ++done_;
      changed_.notify_all();
    }
  }

  MPI_Comm foreground_ = MPI_COMM_NULL;
  MPI_Comm background_ = MPI_COMM_NULL;
  bool overlaps_ = true;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// Its first is running.
  std::deque<Exchange> queue_;
  uint64_t done_ = 0;
  std::exception_ptr failure_;
};

}  // namespace
}  // namespace trestle

/// What engine/ranks.cpp looks up. The result lives until the process ends.
extern "C" trestle::Transport* trestleConnect() { return new trestle::MpiTransport; }
