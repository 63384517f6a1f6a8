// The record of eager ops that a gradient is found from. Not for users.
#pragma once

#include <mutex>

#include "tensor/autograd.h"
#include "tensor/held.h"

namespace trestle {

class Tracer;

/// One op that ran. It holds no tensor with a history, so the tape has no cycles, and of the values only
/// those that its gradient reads.
class Step : public std::enable_shared_from_this<Step> {
 public:
  Step(std::vector<Edge> inputs, size_t outputs);
  Step(std::span<const Tensor> inputs, size_t outputs);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  virtual ~Step();

  /// From a gradient for some of the outputs, one for each input that is wanted.
  virtual Tensors propagate(const Tensors& upstream, const std::vector<bool>& wanted) = 0;
  /// Frees what was saved. A step that saved nothing is never spent.
  void spend();
  /// Whether it takes the gradient of a view that it captured straight to the base.
  virtual bool skipsViews() const { return false; }
  bool isSpent() const { return spent_; }

  std::vector<Edge> inputs;
  const size_t outputs;
  /// Grows with creation.
  const uint64_t serial;
  /// The number of the trace that it was made in, or 0.
  uint64_t trace;

 protected:
  /// The slots are the inputs, then the outputs, then any others.
  void save(size_t slot, const Tensor& x);
  void saveAll(std::span<const Tensor> given, std::span<const Tensor> results);
  /// With its history, if gradients are on. Throws if it was changed or freed since.
  Tensor restore(size_t slot);

 private:
  struct Saved {
    size_t slot;
    Tensor value;
    std::shared_ptr<Storage> source;
    uint64_t version;
  };
  std::vector<Saved> saved_;
  bool spent_ = false;
};

/// Where a gradient ends.
class Leaf final : public Step {
 public:
  Leaf() : Step(std::vector<Edge>{}, 1) {}
  Tensors propagate(const Tensors& /*upstream*/, const std::vector<bool>& /*wanted*/) override { return {}; }

  /// While compile() traces, these go to the trace instead.
  Tensor grad();
  void setGrad(Tensor value);
  /// Several threads may do this at once.
  void addToGrad(const Tensor& term);

 private:
  /// The trace that keeps its gradient for now, or null.
  Tracer* keeper() const;

  std::recursive_mutex mutex_;
  Tensor grad_;
};

/// Whether gradients are on.
bool isRecording();
Edge historyOf(const Tensor& x);
/// Null unless it is a leaf.
std::shared_ptr<Leaf> leafOf(const Tensor& x);
bool needsStep(std::span<const Tensor> inputs, const Tensors& outputs);
/// Makes the step the history of those that are floats.
void attach(const std::shared_ptr<Step>& step, const Tensors& outputs);

/// The gradients at the targets: no tensor where none arrives.
Tensors propagate(const std::vector<Edge>& roots, const Tensors& seeds, const std::vector<Edge>& targets,
                  bool spend);
/// The edges into the steps that pass the test, going back from the roots but not past those.
std::vector<Edge> frontier(const std::vector<Edge>& roots, const std::function<bool(const Step&)>& ends);

}  // namespace trestle
