#include "formats/child_process.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <memory>
#include <system_error>

#include "graph/error.h"

namespace trestle {
namespace {

/// It must not return into the parent's code, nor run its handlers.
[[noreturn]] void runChild(int descriptor, rlim_t seconds, const std::function<void(std::FILE*)>& produce) {
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGPIPE}) std::signal(number, SIG_DFL);
  const rlimit none{0, 0};
  const rlimit time{seconds, seconds};
  setrlimit(RLIMIT_CORE, &none);
  setrlimit(RLIMIT_CPU, &time);
  std::FILE* out = fdopen(descriptor, "w");
  if (out == nullptr) _exit(1);
  try {
    produce(out);
  } catch (...) {
    _exit(1);
  }
  _exit(std::fclose(out));
}

}  // namespace

void pipeFromChild(int64_t seconds, const std::function<void(std::FILE*)>& produce,
                   const std::function<void(std::FILE*)>& consume) {
  const auto failure = [](int code) {
    return Error("cannot start a process: {}", std::generic_category().message(code));
  };
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw failure(errno);
  const pid_t child = fork();
  if (child == 0) {
    close(ends[0]);
    runChild(ends[1], seconds, produce);
  }
  std::FILE* in = child < 0 ? nullptr : fdopen(ends[0], "r");
  const int code = errno;
  close(ends[1]);
  if (in == nullptr) {
    close(ends[0]);
    throw failure(code);
  }
  // A child that is still writing ends when the pipe is closed.
  const auto finish = [child](std::FILE* stream) {
    std::fclose(stream);
    while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  };
  const std::unique_ptr<std::FILE, decltype(finish)> stream(in, finish);
  consume(stream.get());
}

}  // namespace trestle
