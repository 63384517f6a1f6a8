#include "contexts/cpu/team.h"

#include <omp.h>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace trestle::cpu {
namespace {

void runFlushing(void (*call)(const void*, int), const void* action, int worker) {
#ifdef __SSE__
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
  call(action, worker);
  _mm_setcsr(mode);
#else
  call(action, worker);
#endif
}

}  // namespace

int threadsOf(const Stream& stream) {
  return stream.options.threads > 0 ? stream.options.threads : omp_get_num_procs();
}

int workersFor(int threads, double cycles) {
  // Starting and joining the team, and moving the data between caches, take a few microseconds.
  return cycles >= 12000 + (1000.0 * threads) ? threads : 1;
}

void runWorkers(int workers, void (*call)(const void*, int), const void* action) {
  if (workers == 1) {
    runFlushing(call, action, 0);
    return;
  }
  // A loop, because OpenMP may give fewer threads, as it does inside the host's own parallel region.
#pragma omp parallel for num_threads(workers) schedule(static)
  for (int worker = 0; worker < workers; ++worker) runFlushing(call, action, worker);
}

}  // namespace trestle::cpu
