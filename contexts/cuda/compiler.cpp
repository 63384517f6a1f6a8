#include "contexts/cuda/compiler.h"

#include <nvrtc.h>

#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "contexts/codegen/cache.h"
#include "contexts/cuda/options.h"
#include "graph/error.h"

namespace trestle::cuda {
namespace {

constexpr bool fastMath = TRESTLE_CUDA_FAST_MATH;
constexpr std::string_view ptxFolder{TRESTLE_CUDA_PTX_FOLDER};  // NOLINT(*-redundant-string-init)

void check(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) throw Error("NVRTC failed: {}", nvrtcGetErrorString(status));
}

std::string targetName(int architecture, Form form) {
  return fmt::format("{}_{}{}", form == Form::ptx ? "compute" : "sm", architecture,
                     architecture == 90 ? "a" : "");
}

std::string ptxOf(nvrtcProgram program) {
  size_t size = 0;
  check(nvrtcGetPTXSize(program, &size));
  std::string ptx(size, '\0');
  check(nvrtcGetPTX(program, ptx.data()));
  ptx.pop_back();
  return ptx;
}

/// Writes the source and its PTX under one name.
void writeOut(const std::string& text, const std::string& ptx, int architecture) {
  std::filesystem::create_directories(ptxFolder);
  const std::string stem =
      fmt::format("{}/{:016x}_sm{}", ptxFolder, std::hash<std::string>()(text), architecture);
  if (!(std::ofstream(stem + ".cu") << text << std::flush) ||
      !(std::ofstream(stem + ".ptx") << ptx << std::flush)) {
    throw Error("cannot write {}.ptx", stem);
  }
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

std::string compile(const std::string& text, int architecture, Form form) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, text.c_str(), "generated.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);
  const std::string target = "--gpu-architecture=" + targetName(architecture, form);
  std::vector options{target.c_str(), "--disable-warnings"};
  if (fastMath) options.push_back("--use_fast_math");
  size_t size = 0;
  if (nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data()) != NVRTC_SUCCESS) {
    check(nvrtcGetProgramLogSize(program, &size));
    std::string log(size, '\0');
    check(nvrtcGetProgramLog(program, log.data()));
    throw Error("NVRTC cannot compile a kernel for sm_{}: {}", architecture, log.c_str());
  }
  if (!ptxFolder.empty()) writeOut(text, ptxOf(program), architecture);
  if (form == Form::ptx) return ptxOf(program);
  check(nvrtcGetCUBINSize(program, &size));
  std::string code(size, '\0');
  check(nvrtcGetCUBIN(program, code.data()));
  return code;
}

std::string compileCached(const std::string& text, int architecture, Form form) {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key = fmt::format("NVRTC {}.{} {} fast math {}\n{}", major, minor,
                                      targetName(architecture, form), fastMath, text);
  if (std::optional<std::string> code = codegen::loadCached(key); code && ptxFolder.empty())
    return *std::move(code);
  const Turn turn;
  std::string code = compile(text, architecture, form);
  codegen::storeCached(key, code);
  return code;
}

}  // namespace trestle::cuda
