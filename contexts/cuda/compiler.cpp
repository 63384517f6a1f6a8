#include "contexts/cuda/compiler.h"

#include <nvrtc.h>

#include <array>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "contexts/codegen/cache.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

void check(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) throw Error("NVRTC failed: {}", nvrtcGetErrorString(status));
}

/// Waits for a core, and holds it.
class Turn {
 public:
  Turn() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [] { return busy_ < std::max(std::thread::hardware_concurrency(), 1U); });
    ++busy_;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::scoped_lock lock(mutex_);
    --busy_;
    freed_.notify_one();
  }

 private:
  static inline std::mutex mutex_;
  static inline std::condition_variable freed_;
  static inline unsigned busy_ = 0;
};

}  // namespace

std::string compile(const std::string& text, int architecture) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, text.c_str(), "generated.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  const std::array options{target.c_str(), "--disable-warnings"};
  size_t size = 0;
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    check(nvrtcGetProgramLogSize(program, &size));
    std::string log(size, '\0');
    check(nvrtcGetProgramLog(program, log.data()));
    throw Error("NVRTC cannot compile a kernel for sm_{}: {}", architecture, log.c_str());
  }
  check(nvrtcGetCUBINSize(program, &size));
  std::string code(size, '\0');
  check(nvrtcGetCUBIN(program, code.data()));
  return code;
}

std::string compileCached(const std::string& text, int architecture) {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key = fmt::format("NVRTC {}.{} sm_{}\n{}", major, minor, architecture, text);
  if (std::optional<std::string> code = codegen::loadCached(key)) return *std::move(code);
  const Turn turn;
  std::string code = compile(text, architecture);
  codegen::storeCached(key, code);
  return code;
}

}  // namespace trestle::cuda
