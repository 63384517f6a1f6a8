#include "engine/host_collective.h"

#include <chrono>

#include "engine/planner/collectives.h"
#include "engine/ranks.h"
#include "graph/error.h"
#include "graph/ops/collective.h"

namespace trestle {

HostCollective::HostCollective(const Call& call, const Context& context, Stream& stream, const void* from,
                               void* to)
    : stream_(stream),
      from_(from),
      to_(to),
      overlaps_(overlaps(call)),
      exchange_{Exchange::Kind::allReduce, call.inputs[0].dtype, from, to,
                std::min(call.inputs[0].shape.count(), call.outputs[0].shape.count())} {
  if (const int64_t ranks = call.attrs.integer("ranks"); ranks != Ranks::world().size())
    throw InputError("{} is for {} ranks, but there are {}", call.op->name, ranks, Ranks::world().size());
  if (call.op == &reduceScatterOp) exchange_.kind = Exchange::Kind::reduceScatter;
  if (call.op == &allGatherOp) exchange_.kind = Exchange::Kind::allGather;
  if (context.isHost()) return;
  received_.resize(call.outputs[0].bytes());
  if (from != to) sent_.resize(call.inputs[0].bytes());
  exchange_.from = (from != to ? sent_ : received_).data();
  exchange_.to = received_.data();
}

HostCollective::~HostCollective() {
  try {
    if (ticket_ != 0) Ranks::world().transport().await(ticket_);  // A kernel has thrown since it began.
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that error is the one to report.
  }
}

void HostCollective::run() {
  std::vector<std::byte>& staged = sent_.empty() ? received_ : sent_;
  if (!staged.empty()) stream_.download(staged.data(), from_, std::ssize(staged));
  if (overlaps_) {
    ticket_ = Ranks::world().transport().post(exchange_);
    return;
  }
  Ranks::world().transport().run(exchange_);
  if (!received_.empty()) stream_.upload(to_, received_.data(), std::ssize(received_));
}

void HostCollective::finish() {
  if (ticket_ == 0) return;
  Ranks::world().transport().await(std::exchange(ticket_, 0));
  if (!received_.empty()) stream_.upload(to_, received_.data(), std::ssize(received_));
}

std::vector<double> HostCollective::profile() {
  const auto began = std::chrono::steady_clock::now();
  run();
  finish();
  stream_.synchronize();
  return {std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count()};
}

std::unique_ptr<Replay> HostCollective::ending() {
  struct Ending final : Replay {
    explicit Ending(HostCollective& started) : started(started) {}
    void run() override { started.finish(); }
    std::vector<double> profile() override { return {0}; }

    HostCollective& started;
  };
  return std::make_unique<Ending>(*this);
}

}  // namespace trestle
