#pragma once

#include <optional>

#include "generated.h"

namespace trestle::opencl {

/// CLBlast's product where that is the faster, and otherwise the generated one.
class Matmul final : public plugin::Kernel {
 public:
  static bool claim(plugin::Device& device, TrestleCall& call);
  Matmul(Stream& stream, const TrestleCall& call);

  void prepare(const TrestleLaunch& launch) override;
  void run(const TrestleLaunch& launch) override;

 private:
  template <class T>
  void multiply(const TrestleLaunch& launch);

  Stream& stream_;
  std::optional<Generated> generated_;
};

}  // namespace trestle::opencl
