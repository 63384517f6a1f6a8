// Compiling generated text. A compiler takes long to start, so a plan's kernels share one program.
#pragma once

#include <map>

#include "device.h"

namespace trestle::opencl {

using KernelHandle = Owned<cl_kernel, clReleaseKernel>;

class Program;

/// A kernel in a program. Its parameters are a buffer and an offset in bytes for each address.
struct Function {
  /// The first call for any of a program's functions builds them all.
  KernelHandle instantiate() const;

  std::shared_ptr<Program> program;
  std::string name;
};

class Programs {
 public:
  explicit Programs(const Device& device) : device_(device) {}

  /// Finds a step's text in a program that is still in use, or adds it to the one that is not yet built.
  Function add(const std::string& text, int addresses);

 private:
  const Device& device_;
  std::weak_ptr<Program> newest_;
  std::map<std::string, std::pair<std::weak_ptr<Program>, std::string>> known_;
};

}  // namespace trestle::opencl
