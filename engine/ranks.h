// The processes that mpirun or srun has started. Outside a launcher there is one, and nothing here waits.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/transport.h"

namespace trestle {

/// Every rank must make the same calls in the same order, from one thread at a time. Each call names its
/// `occasion`, and throws if another rank is at a different one, has failed or has ended.
class Ranks {
 public:
  /// Whether this process is one of a launcher's, even if the only one. It starts nothing.
  static bool areLaunched();
  /// The first call under a launcher starts MPI, unless the program has, and waits for the other ranks.
  static Ranks& world();

  int rank() const { return transport_->rank; }
  int size() const { return transport_->size; }
  /// Among the ranks on this host.
  int localRank() const { return transport_->localRank; }
  /// How many ranks may run on this one's cores, itself included.
  int coreSharers() const { return transport_->coreSharers; }

  /// The bits that are set on any rank.
  uint64_t unite(std::string_view occasion, uint64_t flags);
  bool any(std::string_view occasion, bool flag) { return unite(occasion, flag ? 1 : 0) != 0; }
  /// Each rank's bytes.
  std::vector<std::string> gather(std::string_view occasion, std::string_view bytes);
  /// In place, with the same bits on every rank.
  void sum(std::string_view occasion, std::span<double> values);
  /// Throws InputError, quoting the first difference, unless all ranks have the same facts.
  void agree(std::string_view subject, const std::vector<std::string>& facts);
  /// Runs on rank 0 while the others wait. If it throws, so do they.
  void onFirst(std::string_view occasion, const std::function<void()>& action);

  /// For a process that is about to exit with this error. Returns it as it should be printed: with the rank,
  /// unless all have the same error, and empty if another rank will print it.
  static std::string lastWords(const std::string& error);

  /// For the executor.
  Transport& transport() { return *transport_; }

 private:
  struct Record;

  Ranks();
  /// Empty if some rank has not come in time.
  std::vector<Record> call(std::string_view occasion, uint64_t value, double seconds);
  std::vector<uint64_t> meet(std::string_view occasion, uint64_t value);
  /// Returns what all ranks said as they left; empty unless they all did.
  std::vector<Record> leave(bool failed, uint64_t value);

  Transport* transport_;
  /// Why no more calls can be made; empty while they can.
  std::string ended_;
  /// Whether another rank has left, and so knows better what went wrong.
  bool deserted_ = false;
};

/// Bytes as Ranks::gather takes them, and as a fact for Ranks::agree.
inline std::string_view asText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}
std::string checksum(std::span<const std::byte> bytes);

}  // namespace trestle
