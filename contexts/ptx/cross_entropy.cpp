#include "teams.h"

namespace trestle::ptx {

int32_t claimCrossEntropy(void* /*device*/, TrestleCall* call) {
  if (call->inputs[0].shape.rank == 0 || computeType(call->inputs[1].dtype) != TRESTLE_F32) return 0;
  for (int i = 0; i < 2; ++i) {
    trestle_require(&call->inputs[i], nullptr);
    trestle_require(&call->outputs[i], nullptr);
  }
  return 1;
}

Routine writeCrossEntropy(const TrestleCall& call, bool /*deterministic*/) {
  const Dims shape = innermostFirst(call.inputs[0].shape);
  const int64_t classes = shape[0];
  const auto matrix = [&](int pointer) {
    Operand operand = Operand::of(call, pointer);
    operand.strides = {1, classes};
    return operand;
  };
  const Operand loss{2, TRESTLE_F32, {0, 1}};
  const Teams teams({classes, product(shape) / classes}, {1, 0}, matrix(0).hasVectors());
  const Holes holes = teams.holes(1) + Holes{{"loadLogits", matrix(0).load("%x", teams.lanes)},
                                             {"loadTargets", matrix(1).load("%target", teams.lanes)},
                                             {"storeProbabilities", matrix(3).store("%x", teams.lanes)}};
  const std::string work = expand(
      "cross_entropy", holes + Holes{
                                   {"findLargest", expand("find_largest", holes)},
                                   {"combineLargest", teams.combine("%largest", "maximum", TRESTLE_F32)},
                                   {"sumExponentials", expand("sum_exponentials", holes)},
                                   {"combineTotal", teams.combine("%total", "add", TRESTLE_F32)},
                                   {"sumLosses", expand("sum_losses", holes)},
                                   {"combineLoss", teams.combine("%loss_0", "add", TRESTLE_F32)},
                               });
  Routine routine(call);
  routine.steps = {{"cross_entropy",
                    expand("reduction", holes + Holes{{"work", work}, {"stores", loss.store("%loss", 1)}}),
                    teams.blocks()}};
  return routine;
}

}  // namespace trestle::ptx
