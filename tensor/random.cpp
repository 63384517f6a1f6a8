#include "graph/random.h"

#include <numbers>

#include "graph/error.h"
#include "graph/ops/sort.h"
#include "tensor/create.h"
#include "tensor/indexing.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

using Sampler = Scalar (*)(const RandomKey& key, Scalar counter, DType dtype, const Attrs& attrs);

/// Inputs: the seed's key and the number of the draw. Attributes: `shape` and `dtype`.
template <Sampler sample>
Tensors define(const Tensors& in, const Attrs& attrs) {
  const TensorType type{static_cast<DType>(attrs.integer("dtype")), attrs.dims("shape")};
  const auto formula = [&](Scalar key, Scalar draw) {
    return sample(foldIn({key.to(DType::u32), (key >> 32).to(DType::u32)}, draw),
                  position(denseStrides(type.shape)), type.dtype, attrs);
  };
  return {mapAs(type, formula, in[0], in[1])};
}

/// An i64 that is not negative.
Scalar bits63(const RandomKey& key, Scalar counter) {
  return ((randomBits(key, counter * 2) >> 1).to(DType::i64) << 32) |
         randomBits(key, counter * 2 + 1).to(DType::i64);
}

/// With no more digits than the dtype holds, so that none rounds up to 1.
Scalar uniformOf(const RandomKey& key, Scalar counter, DType dtype, const Attrs& /*attrs*/) {
  if (dtype == DType::f64) return (bits63(key, counter) >> 10).to(dtype) * 0x1p-53;
  const int halfDigits = dtype == DType::f16 ? 11 : 8;
  const int digits = dtype == DType::f32 ? 24 : halfDigits;
  return (randomBits(key, counter) >> (32 - digits)).to(DType::f32) * std::ldexp(1, -digits);
}

/// The inverse of the distribution function, at 2^24 evenly spaced points: half the work of Box and Muller's
/// way. The polynomial is a least-squares fit of sqrt(2) erfinv(x) / x, good to one part in 10^5.
Scalar normalFrom(Scalar bits) {
  const Scalar x = (bits >> 8).to(DType::f32) * 0x1p-23 - (1 - 0x1p-24);
  const Scalar t = log((1 - x) * (1 + x)) * 0.125 + 1;
  Scalar ratio = -0.0323766172;
  for (const double term : {-0.0343062542, 0.064835377, 0.111415058, 0.0536925681, 0.00504043885,
                            -0.0505808108, -0.17523551, -0.457654923, -1.99536085, 3.76384425})
    ratio = ratio * t + term;
  return ratio * x;
}

Scalar normalOf(const RandomKey& key, Scalar counter, DType dtype, const Attrs& attrs) {
  if (dtype != DType::f64) return normalFrom(randomBits(key, counter));
  return sqrt(-2 * log1p(-uniformOf(key, counter * 2, dtype, attrs))) *
         cos((2 * std::numbers::pi) * uniformOf(key, counter * 2 + 1, dtype, attrs));
}

Scalar integerOf(const RandomKey& key, Scalar counter, DType dtype, const Attrs& attrs) {
  const auto setting = [&](std::string_view name) {
    return ExprBuilder::current().constant({.integer = attrs.integer(name)}, dtype);
  };
  return setting("low") + bits63(key, counter) % setting("range");
}

const Op uniformOp{.name = "uniform", .definition = define<uniformOf>};
const Op normalOp{.name = "normal", .definition = define<normalOf>};
const Op integersOp{.name = "integers", .definition = define<integerOf>};

/// Both words. The builder folds constants, so this runs on the host.
int64_t keyOf(uint64_t seed) {
  ExprBuilder builder;
  const RandomKey key =
      foldIn(randomKey(0, "tensor"), builder.constant({.integer = static_cast<int64_t>(seed)}, DType::i64));
  const auto word = [&](Scalar value) {
    return static_cast<uint64_t>(builder.constantOf(value).value_or(0));
  };
  return static_cast<int64_t>((word(key.high) << 32U) | word(key.low));
}

Attrs floatAttrs(const Dims& shape, DType dtype) {
  if (!isFloat(dtype) || isEncoded(dtype))
    throw InputError("random floats are f64, f32, f16 or bf16, not {}", toString(dtype));
  return {{"shape", shape}, {"dtype", static_cast<int64_t>(dtype)}};
}

}  // namespace

Random::Random(uint64_t seed) : seed_(full(Dims{}, keyOf(seed))), draws_(zeros({}, DType::i64)) {}

Tensor Random::draw(const Op& op, const Attrs& attrs) const {
  Tensor values = apply(op, {seed_, draws_}, attrs)[0];
  draws_ += 1;
  return values;
}

Tensor Random::uniform(const Dims& shape, DType dtype) const {
  return draw(uniformOp, floatAttrs(shape, dtype));
}
Tensor Random::normal(const Dims& shape, DType dtype) const {
  return draw(normalOp, floatAttrs(shape, dtype));
}

Tensor Random::integers(int64_t low, int64_t high, const Dims& shape) const {
  int64_t range = 0;
  if (__builtin_sub_overflow(high, low, &range) || range <= 0)
    throw InputError("integers: from {} up to {} is empty, or more than 2^63 numbers", low, high);
  return draw(
      integersOp,
      {{"shape", shape}, {"dtype", static_cast<int64_t>(DType::i64)}, {"low", low}, {"range", range}});
}

Tensor Random::permutation(int64_t count) const { return argsort(integers(0, INT64_MAX, {count})); }

}  // namespace trestle
