// Releasing the GIL safely.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <optional>
#include <thread>

namespace trestle::bindings {

namespace nb = nanobind;

/// Releases the GIL while it lives. A daemon thread that asks for it back once Python is exiting is killed
/// in a way that aborts the process, so such threads are first sent out of the library, with SystemExit.
class WithoutGil {
 public:
  WithoutGil() {
    checkExit();
    ++active;
    release_.emplace();
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    release_.reset();
    --active;
  }

  static void checkExit() {
    if (!exiting || *exiting == std::this_thread::get_id()) return;
    PyErr_SetNone(PyExc_SystemExit);
    throw nb::python_error();
  }

  /// For `atexit`. The wait has a limit, since a thread may be stuck in a callback.
  static void sendOthersOut() {
    using namespace std::chrono_literals;
    exiting = std::this_thread::get_id();
    for (auto waited = 0ms; active > 0 && waited < 10s; waited += 1ms) {
      const nb::gil_scoped_release release;
      std::this_thread::sleep_for(1ms);
    }
  }

 private:
  // The GIL guards these.
  static inline int active = 0;
  static inline std::optional<std::thread::id> exiting;

  std::optional<nb::gil_scoped_release> release_;
};

}  // namespace trestle::bindings
