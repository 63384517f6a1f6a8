#include "contexts/cuda/generated.h"

#include <cudaTypedefs.h>

#include <future>
#include <set>

#include "contexts/codegen/dialect.h"
#include "contexts/cuda/compiler.h"
#include "contexts/cuda/parts.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

/// One program, shared by all the kernels that have its text.
class Module {
 public:
  static std::shared_ptr<Module> of(const std::string& text, const Device& device) {
    static std::mutex mutex;
    static std::map<std::tuple<int, Form, std::string>, std::weak_ptr<Module>> modules;
    const Form form = device.imitates() ? Form::ptx : Form::machineCode;
    const std::tuple key{device.architecture, form, text};
    const std::scoped_lock lock(mutex);
    if (std::shared_ptr<Module> known = modules[key].lock()) return known;
    std::erase_if(modules, [](const auto& entry) { return entry.second.expired(); });
    const auto module = std::make_shared<Module>(text, device.architecture, form);
    modules[key] = module;
    return module;
  }

  Module(const std::string& text, int architecture, Form form)
      : code_(std::async(std::launch::async, compileCached, text, architecture, form)) {}

  /// Waits for the compiler.
  cudaKernel_t function() {
    const std::scoped_lock lock(mutex_);
    if (function_ == nullptr) {
      cudaLibrary_t library = nullptr;
      check(cudaLibraryLoadData(&library, code_.get().data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
            "loading a kernel");
      library_.reset(library);
      check(cudaLibraryGetKernel(&function_, library, "run"), "loading a kernel");
    }
    return function_;
  }

 private:
  static void unload(cudaLibrary_t library) noexcept {
    const std::scoped_lock lock(captureMutex());
    cudaLibraryUnload(library);
  }

  std::mutex mutex_;
  std::shared_future<std::string> code_;
  Owned<cudaLibrary_t, unload> library_;
  cudaKernel_t function_ = nullptr;
};

CUtensorMap describe(const codegen::TiledMatrix& matrix, void* address) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "describing a matrix");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const std::array<cuuint64_t, 2> sizes{cuuint64_t(matrix.shape[1]), cuuint64_t(matrix.shape[0])};
  const std::array<cuuint32_t, 2> box{cuuint32_t(matrix.box[1]), cuuint32_t(matrix.box[0])};
  const std::array<cuuint32_t, 2> steps{1, 1};
  const cuuint64_t pitch = byteSize(matrix.dtype, matrix.leading);
  CUtensorMap map{};
  const CUresult status = encode(
      &map, byteSize(matrix.dtype, 1) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      2, address, sizes.data(), &pitch, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw Error("CUDA cannot describe a matrix of {}: error {}", toString(matrix.shape),
                static_cast<int>(status));
  return map;
}

class GeneratedKernel final : public Kernel {
 public:
  GeneratedKernel(const codegen::Routine& routine, CudaStream& stream) : stream_(stream) {
    name = routine.name;
    workspaceBytes = routine.workspaceBytes;
    for (const codegen::Source& step : routine.steps) {
      if (step.blocks > INT32_MAX)
        throw InputError("it needs {} blocks of threads, and CUDA allows 2^31 - 1; split the tensor",
                         step.blocks);
      steps_.push_back({Module::of(programText(codegen::cudaPrelude, routine, step), stream.device),
                        static_cast<unsigned>(step.blocks), static_cast<unsigned>(step.threads),
                        static_cast<unsigned>(step.cluster), static_cast<int>(step.sharedBytes),
                        step.matrices, step.functions.find(earlyStart) != std::string::npos});
    }
    if (routine.counters == 0) return;
    const int64_t bytes = byteSize(DType::u32, routine.counters);
    counters_ = allocateDeviceMemory(bytes);
    check(cudaMemsetAsync(counters_.get(), 0, bytes, stream.queue()), "clearing memory");
  }

  void prepare(const Launch& /*launch*/) override {
    for (const Step& step : steps_) {
      cudaKernel_t function = step.module->function();
      if (stream_.device.imitates()) checkSharedMemory(function, step.sharedBytes);
      const auto allow = [&](cudaFuncAttribute attribute, int value) {
        check(cudaKernelSetAttributeForDevice(function, attribute, value, stream_.device.number),
              "loading a kernel");
      };
      if (step.cluster > 8) allow(cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
      // Kernels share a multiprocessor only if they agree on how much of its cache is shared memory.
      if (step.startsEarly)
        allow(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
      if (step.sharedBytes > 0) allow(cudaFuncAttributeMaxDynamicSharedMemorySize, step.sharedBytes);
    }
  }

  void run(const Launch& launch) override {
    std::vector<void*> addresses = launch.inputs;
    addresses.insert(addresses.end(), launch.outputs.begin(), launch.outputs.end());
    addresses.insert(addresses.end(), {launch.workspace, counters_.get()});
    // The first lets the kernel start early and wait in ENTER, which hides the time that starting takes.
    std::array<cudaLaunchAttribute, 2> attributes{{{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                                   {.id = cudaLaunchAttributeClusterDimension}}};
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    for (const Step& step : steps_) {
      std::vector<CUtensorMap> maps;
      maps.reserve(step.matrices.size());
      for (const codegen::TiledMatrix& matrix : step.matrices)
        maps.push_back(describe(matrix, addresses[matrix.argument]));
      std::array<void*, 2> parameters{static_cast<void*>(addresses.data()), maps.data()};
      attributes[1].val.clusterDim = {step.cluster, 1, 1};
      const unsigned given = step.cluster > 0 ? 2 : 1;
      const cudaLaunchConfig_t config{.gridDim = {step.blocks, 1, 1},
                                      .blockDim = {step.threads, 1, 1},
                                      .dynamicSmemBytes = static_cast<size_t>(step.sharedBytes),
                                      .stream = stream_.queue(),
                                      .attrs = attributes.data(),
                                      .numAttrs = stream_.device.architecture >= 90 ? given : 0};
      check(cudaLaunchKernelExC(&config, step.module->function(), parameters.data()), "a launch");
    }
  }

 private:
  /// As the older card would.
  void checkSharedMemory(cudaKernel_t function, int64_t dynamicBytes) const {
    const DeviceScope scope(stream_.device);
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
    const int64_t bytes = static_cast<int64_t>(attributes.sharedSizeBytes) + dynamicBytes;
    if (bytes > stream_.device.sharedLimit)
      throw Error("{} needs {} bytes of shared memory, and a block has {}", name, bytes,
                  stream_.device.sharedLimit);
  }

  struct Step {
    std::shared_ptr<Module> module;
    unsigned blocks;
    unsigned threads;
    unsigned cluster;
    int sharedBytes;
    std::vector<codegen::TiledMatrix> matrices;
    bool startsEarly;
  };

  CudaStream& stream_;
  std::vector<Step> steps_;
  DeviceMemory counters_;
};

}  // namespace

std::unique_ptr<Kernel> createGenerated(const codegen::Routine& routine, CudaStream& stream) {
  const DeviceScope scope(stream.device);
  return std::make_unique<GeneratedKernel>(routine, stream);
}

Candidates generatedCandidates(const std::vector<codegen::Routine>& routines, CudaStream& stream) {
  Candidates candidates;
  std::set<size_t> seen;
  for (const codegen::Routine& routine : routines) {
    const size_t hash = std::hash<std::string>()(routine.steps[0].body);
    if (!seen.insert(hash).second) continue;
    candidates.source += std::to_string(hash) + ' ';
    candidates.list.emplace_back([=, &stream] { return createGenerated(routine, stream); });
  }
  return candidates;
}

}  // namespace trestle::cuda
