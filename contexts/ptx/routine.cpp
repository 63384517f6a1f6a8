#include "routine.h"

#include <array>

#include "snippets.h"

namespace trestle::ptx {

std::string Routine::text(const Step& step) const {
  return expand("kernel", {{"name", step.name}, {"pointerBytes", 8 * (workspace + 1)}, {"body", step.body}});
}

std::span<const Rule> rules() {
  static constexpr std::array all{
      Rule{"map", writeLoop},
      Rule{"reduce", writeLoop},
      Rule{"loop", writeLoop, claimLoop},
      Rule{"matmul", writeMatmul},
      Rule{"gather", writeGather},
      Rule{"scatter_add", writeScatterAdd},
      Rule{"cross_entropy", writeCrossEntropy, claimCrossEntropy},
  };
  return all;
}

}  // namespace trestle::ptx
