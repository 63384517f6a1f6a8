#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace trestle::ptx {

void* driverSymbol(const char* name) {
  static void* const library = [] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (opened == nullptr) throw std::runtime_error(std::string("no NVIDIA driver: ") + dlerror());
    return opened;
  }();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr)
    throw std::runtime_error(std::string("the NVIDIA driver has no ") + name +
                             "; install version 470 or later");
  return symbol;
}

void check(int status, const char* what) {
  if (status == 0) return;
  const char* words = nullptr;
  driver().errorString.unchecked(status, &words);
  throw std::runtime_error(std::string(what) + ": " +
                           (words != nullptr ? words : "error " + std::to_string(status)));
}

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace trestle::ptx
