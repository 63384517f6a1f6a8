// The families of ONNX's ops, and what several of them share.
#pragma once

#include "convert/onnx/importer.h"
#include "graph/error.h"
#include "graph/ops/index.h"
#include "graph/ops/math.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/window.h"

namespace trestle::onnx {

Rules arithmeticRules();
Rules attentionRules();
Rules controlRules();
Rules convolutionRules();
Rules gridRules();
Rules indexRules();
Rules normRules();
Rules poolRules();
Rules productRules();
Rules quantizationRules();
Rules recurrentRules();
Rules reductionRules();
Rules resizeRules();
Rules shapeRules();

/// Sizes and offsets in a file are refused past this, so that sums and products of a few cannot overflow.
constexpr int64_t largestSize = INT32_MAX;
int64_t checkRange(std::string_view what, int64_t value, int64_t low, int64_t high = largestSize);
/// Throws if that many values are too many to work out on the host.
void checkTable(int64_t count);

inline double real(int64_t value) { return static_cast<double>(value); }
Dims toDims(const List& list);
Dims operator+(Dims front, const Dims& back);
/// Counted from the front, each once.
Dims axesOf(const Tensor& x, const List& axes);
Dims axesFrom(const Tensor& x, int first);
/// i64: start, start + step, and so on.
Tensor counting(int64_t count, int64_t start = 0, int64_t step = 1);
/// A vector, shaped to broadcast along that axis of x.
Tensor along(const Tensor& x, int axis, const Tensor& vector);
Tensor beforeReshapes(Tensor x);
Tensor moveAxis(const Tensor& x, int from, int to);
/// With zeros before and after along one axis. A negative number of them cuts.
Tensor padded(const Tensor& x, int axis, int64_t before, int64_t after);
/// As `gather`, with an index of any shape, whose axes take the place of that one.
Tensor take(const Tensor& x, const Tensor& index, int axis);
/// The value of a fixed tensor with one element.
std::optional<double> numberIn(Importer& importer, const Tensor& x);

/// Along the last axis. It keeps the digits of a probability near 1.
Tensor logSoftmax(const Tensor& x);

/// A function that the recurrent ops name too, such as "Elu", with its two parameters.
struct Activation {
  std::string_view type;
  /// The defaults of the parameters that it has.
  std::optional<double> alpha;
  std::optional<double> beta;
  Scalar (*formula)(Scalar x, double alpha, double beta);
};
std::span<const Activation> activations();

/// As `biasedAttention`, in the simplest form that the bias allows. It may be left out, or have fewer axes.
Tensor maskedAttention(Importer& importer, const Tensor& query, const Tensor& key, const Tensor& value,
                       double scale, const Tensor& bias);

/// How a convolution's or a pool's window moves along one axis.
struct Slide {
  int64_t extent() const { return ((size - 1) * dilation) + 1; }
  /// i64 [steps, size]: the place that each tap reads, which may be outside.
  Tensor taps() const;

  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
  int64_t after = 0;
  int64_t steps = 1;
};
/// Of one or two axes. A single one is the row of an image, as `asImage` makes it of [B, C, W].
Window windowOf(std::span<const Slide> slides);
Tensor asImage(const Tensor& x);
/// From the attributes alone, with no `steps` and no automatic padding.
std::vector<Slide> statedSlides(const Call& call, const Dims& kernel);
/// For each axis of the first input after its channels.
std::vector<Slide> slidesOf(const Call& call, const Dims& kernel);

}  // namespace trestle::onnx
