// What the quantize_ keys of [Model] do to a network's traces. No layer knows of it: a weight is rounded on
// its way to its layer, and the inputs of products are rounded in the finished trace. The planner then finds
// the integer kernels; see engine/planner/integers.h.
#pragma once

#include "model/coded_weight.h"
#include "model/network.h"

namespace trestle {

class Quantizer {
 public:
  /// A tensor that is rounded, by the name of its range. A weight that is used several times has one for all.
  struct Point {
    std::string range;
    Tensor x;
  };
  /// A range is f32 [3].
  enum RangePart : uint8_t { low, high, isMeasured };

  /// Picks the weights to round from a trace in which none is. Null if the keys ask for nothing.
  static std::unique_ptr<Quantizer> create(const Network& network, const Trace& plain);
  /// Picks the tensors to round: those that both have.
  void declareRanges(const Trace& training, const Trace& inference);

  /// As its layer gets it.
  Tensor weight(const Weight& weight, const Trace& trace) const;
  std::vector<Point> points(const Trace& trace) const;
  /// In training, it also has the ranges follow the batch.
  void roundActivations(Trace& trace) const;

  /// Null for a weight that stays fp32.
  const Coding* codingOf(const Weight& weight) const;
  /// Null unless the weight is held as codes alone. It is until it is trained or written.
  const CodedWeight* codesOf(const Weight& weight) const;
  /// Has it held so. False if it is too late for that, or they are not of its coding.
  bool hold(const Weight& weight, const CodedWeight& codes);
  /// Of the activations' codes.
  DType dtype() const { return activations_.value_or(DType::u8); }
  const std::map<std::string, std::shared_ptr<Variable>>& ranges() const { return ranges_; }

 private:
  struct Rounded {
    Coding coding;
    /// Whether a product with it can run on integers, and so wants the codes themselves.
    bool suitsIntegers = false;
    std::optional<CodedWeight> held;
    Coded variables;
  };
  /// Which inputs of each node are rounded.
  struct Readers {
    std::vector<Point> points;
    std::map<const Node*, int> inputs;
  };

  Readers findReaders(const Trace& trace) const;

  std::map<const Variable*, Rounded> weights_;
  std::optional<DType> activations_;
  std::map<std::string, std::shared_ptr<Variable>> ranges_;
};

}  // namespace trestle
