#pragma once

#include "stream.h"

namespace trestle::opencl {

/// Any op of the host's kernel generator.
class Generated final : public plugin::Kernel {
 public:
  static bool claim(plugin::Device& device, TrestleCall& call);
  Generated(Stream& stream, const TrestleCall& call);

  void prepare(const TrestleLaunch& launch) override;
  void run(const TrestleLaunch& launch) override;

 private:
  struct Step {
    Function function;
    size_t allThreads;
    size_t threads;
    KernelHandle kernel;
  };

  Stream& stream_;
  std::vector<Step> steps_;
};

}  // namespace trestle::opencl
