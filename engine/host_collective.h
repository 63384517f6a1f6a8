// Collectives for an engine that has no kernels for them. A device's operands pass through host memory.
#pragma once

#include "engine/context.h"
#include "engine/transport.h"

namespace trestle {

class HostCollective final : public Replay {
 public:
  HostCollective(const Call& call, const Context& context, Stream& stream, const void* from, void* to);
  ~HostCollective() override;

  /// If the call overlaps other work, this only starts it.
  void run() override;
  /// The whole of it, with no overlap.
  std::vector<double> profile() override;
  /// What ends it then. It must not run once this is destroyed.
  std::unique_ptr<Replay> ending();

 private:
  void finish();

  Stream& stream_;
  const void* from_;
  void* to_;
  bool overlaps_;
  /// Empty on the host. For an all_reduce, `sent_` is empty too.
  std::vector<std::byte> sent_;
  std::vector<std::byte> received_;
  Exchange exchange_;
  /// 0 unless it is under way.
  uint64_t ticket_ = 0;
};

}  // namespace trestle
