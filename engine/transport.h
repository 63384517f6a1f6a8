// What Ranks needs from MPI. It is a module of its own, so that a run outside a launcher loads no MPI.
#pragma once

#include <cstdint>

#include "graph/dtype.h"

namespace trestle {

/// A collective on host memory, as in graph/ops/collective.h.
struct Exchange {
  enum class Kind : uint8_t { allReduce, reduceScatter, allGather };

  Kind kind = Kind::allReduce;
  DType dtype = DType::f32;
  /// The same as `to` for allReduce.
  const void* from = nullptr;
  void* to = nullptr;
  /// The elements of one rank's row.
  int64_t count = 0;
};

class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual void run(const Exchange& exchange) = 0;
  /// Queues it for another thread, beside whatever `run` does, if that can gain anything. Returns a ticket
  /// for `await`.
  virtual uint64_t post(const Exchange& exchange) = 0;
  virtual void await(uint64_t ticket) = 0;
  /// Gathers `bytes` from each rank. Returns false if some have not come in time; it may then still use the
  /// memory, and nothing more can be asked.
  virtual bool gather(const void* own, void* all, int bytes, double seconds) = 0;
  /// Every rank calls it, or the launcher takes the job for failed.
  virtual void finish() = 0;

  int rank = 0;
  int size = 1;
  /// Among the ranks on this host.
  int localRank = 0;
  /// How many ranks may run on this one's cores, itself included.
  int coreSharers = 1;
  /// False if the program started MPI itself, and so will end it.
  bool ownsMpi = true;
};

}  // namespace trestle
