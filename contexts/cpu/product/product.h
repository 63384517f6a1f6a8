// A whole f32 matrix product, cut up for the caches and the threads.
#pragma once

#include <cstdlib>

#include "contexts/common/epilogue.h"
#include "contexts/cpu/product/microkernel.h"
#include "contexts/cpu/team.h"

namespace trestle::cpu {

/// One axis of a matrix that is really several axes of a tensor, such as all the pixels of a batch.
struct Walk {
  Dims shape;
  Dims strides;

  /// Writes the offset in the tensor of each position in `range`.
  void list(Range range, int64_t* offsets) const;
  int64_t offsetOf(int64_t position) const;
  /// The same with as few axes as will do.
  Walk merged() const;
};

/// Floats at a whole buffer's alignment that a kernel keeps from run to run: its packed steady weights.
class Packed {
 public:
  explicit operator bool() const { return storage_ != nullptr; }
  /// Only the first call has an effect.
  void allocate(int64_t count);
  float* data() const { return storage_.get(); }

 private:
  struct Release {
    void operator()(float* memory) const;
  };

  std::unique_ptr<float, Release> storage_;
};

/// The call's epilogue, if a Finish can do it.
std::optional<Epilogue> finishingOf(const Call& call, int channelAxis);
Finish finishOf(const Epilogue& epilogue, const Launch& launch);

/// c = finish(a x b), where c is row-major.
class Product {
 public:
  struct Layout {
    Walk aRows;
    Walk aDepth;
    int64_t columns;
    /// One of the two is 1.
    int64_t bDepthStride;
    int64_t bColumnStride;
    /// From one row of c to the next.
    int64_t cPitch = columns;
    /// Whether `keep` will be called.
    bool keepsB = false;
    /// If not 0, c is this times the GELU of the finished sums.
    float gelu = 0;
  };

  Product(const Layout& layout, int threads);

  /// Packs b for all the runs that follow, which then ignore their own.
  void keep(const float* b);
  /// On one thread and with b kept, it also fetches `later`, which is memory that the caller needs next.
  void run(const float* a, const float* b, float* c, const Finish& finish, void* workspace,
           Lookahead* later = nullptr) const;

  int64_t workspaceBytes = 0;

 private:
  /// A box of the product's three axes.
  struct Share {
    Range rows;
    Range columns;
    Range depth;
  };
  struct Operands {
    const float* a;
    const float* b;
    float* c;
    Finish finish;
    void* workspace;
    int worker;
    Lookahead* later;
  };

  void divide();
  void multiply(const Block& block, bool isLast) const;
  void runShare(const Operands& operands, const Share& share) const;
  void streamShare(const Operands& operands, const Share& share) const;
  void runBox(const Operands& operands, const Share& share, const Share& box, const Share& next) const;
  Lookahead::Region regionOfA(const float* a, Range rows, Range depth) const;
  const float* keptPanels(const Share& box) const;
  void packRows(float* strips, const Operands& operands, int64_t rows, int64_t depth) const;

  const Microkernel& kernel_ = microkernel();
  Layout layout_;
  int64_t rows_;
  int64_t depth_;
  bool packsA_;
  int64_t depthStep_;
  int64_t bandRows_;
  int workers_;
  /// Into how many parts the workers divide each axis.
  int rowParts_ = 1;
  int columnParts_ = 1;
  int depthParts_ = 1;

  std::shared_ptr<Packed> kept_;
  /// While other products may hold the same copy: the b that it is of.
  const float* sharedSource_ = nullptr;
  Scratch<float> panels_;
  Scratch<float> strips_;
  Scratch<float> partials_;
  Scratch<int64_t> aRows_;
  Scratch<int64_t> aDepth_;
  std::vector<int64_t> cRows_;
  std::vector<int64_t> stripRows_;
  std::vector<int64_t> stripDepth_;
};

}  // namespace trestle::cpu
