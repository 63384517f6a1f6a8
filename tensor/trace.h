// What compile() records. It lies below views and the tape, which work just as they do outside it: only,
// tensors hold graphs instead of memory. Not for users.
#pragma once

#include <list>
#include <map>
#include <set>

#include "tensor/held.h"

namespace trestle {

class Leaf;

[[noreturn]] void throwEscaped();
inline void checkReal(const Storage& storage) {
  if (storage.trace != 0) throwEscaped();
}

/// That some integers lie in a range. `bounds` holds them, or just the least and the greatest.
struct RangeCheck {
  Tensor bounds;
  int64_t low;
  int64_t high;
  std::string what;

  /// `integers` is not empty, and each is called a `what`.
  static RangeCheck of(const Tensor& integers, int64_t low, int64_t high, std::string what);
  /// Throws if it fails: now, or after each run of the function that is being compiled.
  void runOrDefer() const;
};

/// A trace holds only while this says `value`.
struct Switch {
  std::function<bool()> read;
  bool value;
};

/// Is this thread's trace while it lives.
class Tracer {
 public:
  Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();
  static Tracer* current();
  static uint64_t currentNumber() { return current() != nullptr ? current()->number_ : 0; }

  /// A tensor that stands for a graph.
  Tensor hold(Context& context, const Tensor& symbol) const;
  /// Its present value as a graph. A tensor from outside becomes an input.
  Tensor symbolOf(const Tensor& x);
  void write(const Tensor& target, const Tensor& symbol);
  bool isInput(const Tensor& x) const;
  /// Has the trace hold only while a tensor from outside keeps its history: while it stays frozen, say.
  void watch(const Tensor& x);
  /// For a leaf from outside.
  Tensor gradOf(Leaf& leaf);
  void setGrad(Leaf& leaf, Tensor value);
  /// Returns what stands for it.
  Tensor addArgument(const Tensor& x);

  /// What the function did to the `grad` of a leaf from outside, or of argument number `argument`.
  struct GradUse {
    std::shared_ptr<Leaf> leaf;
    int argument = -1;
    /// If it was read before it was set: whether there was one. The trace holds only while that stays so.
    std::optional<bool> existed;
    bool isSet = false;
    Tensor value;
  };
  /// The arguments come first. Each of the others is a tensor that was captured, or the `grad` of a leaf.
  struct Input {
    Tensor placeholder;
    Tensor standIn;
    Tensor captured;
    const GradUse* gradOf = nullptr;
  };
  std::vector<Input> inputs;
  std::list<GradUse> gradUses;
  std::vector<RangeCheck> checks;
  /// Switches on the host that the function read, such as whether a layer is training or a weight is frozen.
  std::vector<Switch> switches;
  /// Set while the function's own gradient is traced. That runs later, if at all, and can change nothing
  /// outside.
  bool isSealed = false;

 private:
  Storage& storageOf(const Tensor& x);
  Input& addInput(const Tensor& x);
  GradUse& useOf(Leaf& leaf);

  uint64_t number_;
  Tensors arguments_;
  std::map<const Storage*, size_t> captured_;
  std::set<std::pair<uint64_t, int>> watched_;
  std::map<const Leaf*, GradUse*> uses_;
};

/// While it lives, ops run at once even inside compile(): for state that is made on first use.
class Untraced {
 public:
  Untraced();
  Untraced(const Untraced&) = delete;
  Untraced& operator=(const Untraced&) = delete;
  ~Untraced();

 private:
  Tracer* outer_;
};

}  // namespace trestle
