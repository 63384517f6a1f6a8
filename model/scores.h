// What a pass over a data set measures. Steps add to sums on the device, and the host turns those into
// figures.
#pragma once

#include "model/model.h"
#include "model/network.h"

namespace trestle {

/// f32 totals over samples. Training keeps only the loss.
class Sums {
 public:
  enum Name : uint8_t {
    loss,
    topHits,
    labelled,
    thresholdHits,
    notOneHot,
    notBinary,
    absoluteError,
    squaredError,
    /// For a loss that is a mean over rows: its sum over them, and their number.
    rowLoss,
    rows,
    count
  };
  using Values = std::array<double, count>;

  Sums(const Network& network, int kept);

  /// Has the program add the mean of the terms, weighted by the batch's size.
  void addMean(Program& program, Name name, const Tensor& terms, int64_t samples) const;
  /// The same for all that the first head is scored by.
  void addScores(Program& program, const Head& head, const Tensor& prediction, const Tensor& label,
                 const Tensor& meanLoss) const;

  std::vector<std::shared_ptr<Variable>> variables;
};

/// Fills in the accuracy if the labels were classes, and otherwise the errors of a regression.
void score(RunStats& stats, const Network& network, const Sums::Values& sums);

}  // namespace trestle
