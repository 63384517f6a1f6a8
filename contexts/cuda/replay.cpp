#include "contexts/cuda/replay.h"

#include <set>

#include "graph/error.h"

#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

namespace trestle::cuda {
namespace {

using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using Nodes = std::vector<cudaGraphNode_t>;

/// Turns what `enqueue` puts on the queue into a graph, without running it.
Executable capture(cudaStream_t queue, const std::function<void()>& enqueue) {
  const std::scoped_lock lock(captureMutex());
  check(cudaStreamBeginCapture(queue, cudaStreamCaptureModeThreadLocal), "starting a capture");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(queue, &graph);
  const Owned<cudaGraph_t, cudaGraphDestroy> owned(graph);
  if (failure) std::rethrow_exception(failure);
  check(status, "a capture");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority),
        "building a graph");
  return Executable(executable);
}

/// The nodes that the next one captured would wait for.
Nodes lastNodes(cudaStream_t queue) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  check(cudaStreamGetCaptureInfo(queue, &status, nullptr, nullptr, &nodes, &edges, &count), "a capture");
  return {nodes, nodes + count};
}

/// Whether each launch is on a longest chain of launches.
std::vector<bool> findCritical(const std::vector<Launch>& launches) {
  std::vector<int> before(launches.size());
  std::vector<int> behind(launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    for (const int earlier : launches[i].after) before[i] = std::max(before[i], before[earlier] + 1);
  }
  const int longest = std::ranges::max(before);
  std::vector<bool> critical(launches.size());
  for (size_t i = launches.size(); i-- > 0;) {
    for (const int earlier : launches[i].after) behind[earlier] = std::max(behind[earlier], behind[i] + 1);
    critical[i] = before[i] + behind[i] == longest;
  }
  return critical;
}

void raisePriority(const Nodes& nodes) {
  cudaKernelNodeAttrValue highest{};
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest.priority), "a capture");
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type{};
    check(cudaGraphNodeGetType(node, &type), "a capture");
    if (type == cudaGraphNodeTypeKernel)
      check(cudaGraphKernelNodeSetAttribute(node, cudaKernelNodeAttributePriority, &highest), "a capture");
  }
}

class GraphReplay final : public Replay {
 public:
  GraphReplay(CudaStream& stream, std::vector<Launch> launches)
      : stream_(stream),
        launches_(std::move(launches)),
        graph_(capture(stream.queue(), [this] { enqueue(); })) {}

  void run() override {
    const DeviceScope scope(stream_.device);
    check(cudaGraphLaunch(graph_.get(), stream_.queue()), "launching a step");
  }

  /// One run of a short kernel cannot be timed, so each is repeated, unless that would change a variable
  /// twice.
  std::vector<double> profile() override {
    std::vector<double> seconds;
    for (const Launch& launch : launches_) {
      const bool inPlace = std::ranges::find_first_of(launch.inputs, launch.outputs) != launch.inputs.end();
      seconds.push_back(timeLaunch(stream_, launch, inPlace ? 1 : 20));
    }
    return seconds;
  }

 private:
  /// All on one queue, whose idea of what came last is replaced before each launch.
  void enqueue() {
    const std::vector<bool> critical = findCritical(launches_);
    std::vector<Nodes> ends;
    const auto follow = [&](const auto& earlier) {
      // A launch may add no node, as a collective of one rank does, and then ends where others do.
      Nodes awaited;
      for (const int number : earlier) {
        std::ranges::copy_if(ends[number], std::back_inserter(awaited),
                             [&](cudaGraphNode_t node) { return std::ranges::count(awaited, node) == 0; });
      }
      check(cudaStreamUpdateCaptureDependencies(stream_.queue(), awaited.data(), nullptr, awaited.size(),
                                                cudaStreamSetCaptureDependencies),
            "a capture");
    };
    std::set<int> leaves;
    for (const Launch& launch : launches_) {
      follow(launch.after);
      start(launch);
      for (const int earlier : launch.after) leaves.erase(earlier);
      leaves.insert(static_cast<int>(ends.size()));
      ends.push_back(lastNodes(stream_.queue()));
      if (critical[ends.size() - 1]) raisePriority(ends.back());
    }
    follow(leaves);  // NCCL brings queues of its own into the capture, and they must have joined by its end.
  }

  CudaStream& stream_;
  std::vector<Launch> launches_;
  Executable graph_;
};

}  // namespace

std::unique_ptr<Replay> recordGraph(CudaStream& stream, std::vector<Launch> launches) {
  return std::make_unique<GraphReplay>(stream, std::move(launches));
}

double timeLaunch(CudaStream& stream, const Launch& launch, int runs) {
  const DeviceScope scope(stream.device);
  const Event began = createEvent(cudaEventDefault);
  const Event ended = createEvent(cudaEventDefault);
  const Executable graph = capture(stream.queue(), [&] {
    check(cudaEventRecordWithFlags(began.get(), stream.queue(), cudaEventRecordExternal), "timing");
    for (int run = 0; run < runs; ++run) start(launch);
    check(cudaEventRecordWithFlags(ended.get(), stream.queue(), cudaEventRecordExternal), "timing");
  });
  check(cudaGraphUpload(graph.get(), stream.queue()), "timing");
  check(cudaGraphLaunch(graph.get(), stream.queue()), "timing");
  stream.synchronize();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, began.get(), ended.get()), "timing");
  return milliseconds * 1e-3 / runs;
}

}  // namespace trestle::cuda
