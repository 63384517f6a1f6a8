#include "graph/ops/sort.h"

#include "graph/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/iterate.h"
#include "graph/ops/shape.h"

namespace trestle {
namespace {

/// The steps of a bitonic network over 2^levels places. In each, place i meets place i ^ mask, and the lower
/// of the two gets the element that comes first. A level mirrors its runs, and then halves them down to
/// pairs.
Tensor networkMasks(int levels) {
  return mapAs({DType::i64, {levels * (levels + 1) / 2}}, [&] {
    const Scalar step = indexAlong(-1);
    Scalar level = Scalar(1).to(DType::i64);
    for (int done = 1, steps = 1; done < levels; steps += ++done) level = level + (step >= steps);
    const Scalar left = (level * (level + 1) / 2) - step;
    return select(equal(left, level), (1 << left) - 1, 1 << (left - 1));
  });
}

/// Whether element a comes before element b, given their places in the input.
Scalar precedes(Scalar a, Scalar aPlace, Scalar b, Scalar bPlace, bool descending) {
  const auto isBelow = [](Scalar low, Scalar high) {
    return select(equal(high, high), low < high, equal(low, low));
  };
  if (descending) std::swap(a, b);
  return select(isBelow(a, b), 1, select(isBelow(b, a), 0, aPlace < bPlace));
}

Tensors sortByNetwork(const Tensors& in, const Attrs& attrs) {
  const Tensor& x = in[0];
  const auto axis = static_cast<int>(attrs.integer("axis"));
  const int64_t length = x.size(axis);
  const auto here = [&] { return indexAlong(axis - x.rank()); };
  Tensors rows{x, mapAs({DType::i64, x.shape()}, here)};

  const auto exchange = [&](const Tensors& state, const Tensors& mask) -> Iterated {
    // The places past the end would hold what comes last, so nothing moves there.
    const auto partnerOf = [&](Scalar place, Scalar mask) {
      return select((place ^ mask) < static_cast<double>(length), place ^ mask, place);
    };
    const Tensor partners =
        mapAs({DType::i64, {length}}, [&](Scalar mask) { return partnerOf(indexAlong(-1), mask); }, mask[0]);
    const Tensors others{gather(state[0], partners, axis), gather(state[1], partners, axis)};
    const auto decide = [&](Scalar value, Scalar place, Scalar other, Scalar otherPlace, Scalar mask) {
      return equal(precedes(other, otherPlace, value, place, attrs.integer("descending") != 0),
                   here() < (here() ^ mask));
    };
    const Tensor swaps =
        mapAs({DType::i32, x.shape()}, decide, state[0], state[1], others[0], others[1], mask[0]);
    return {{mapAs(state[0].type(), select, swaps, others[0], state[0]),
             mapAs(state[1].type(), select, swaps, others[1], state[1])}};
  };
  if (length > 1 && x.count() > 0) {
    const Tensor masks = networkMasks(static_cast<int>(std::bit_width<uint64_t>(length - 1)));
    rows = iterateAsWritten(rows, {masks}, masks.count(), exchange, false);
  }
  for (Tensor& whole : rows) whole = slice(whole, axis, 0, attrs.integer("count"));
  return rows;
}

Tensors sortGradient(const Backward& b) {
  const Tensor& x = b.inputs[0];
  const int64_t axis = b.attrs.integer("axis");
  const Dims strides = denseStrides(x.shape());
  const auto flatten = [&](Scalar place) {
    return position(strides.with(axis, 0)) + place * static_cast<double>(strides[axis]);
  };
  const Dims flat{b.upstream[0].count()};
  const Tensor places = reshape(map(flatten, b.outputs[1]), flat);
  return {reshape(scatterAdd(reshape(b.upstream[0], flat), places, 0, x.count()), x.shape())};
}

Sorted firstSorted(const Tensor& x, int axis, bool descending, int64_t count) {
  if (isEncoded(x.dtype())) {
    const Sorted wide =
        firstSorted(cast(x, isFloat(x.dtype()) ? DType::f16 : DType::i8), axis, descending, count);
    return {cast(wide.values, x.dtype()), wide.indices};
  }
  const Tensors outputs =
      apply(sortOp, {x},
            {{"axis", int64_t{axis}}, {"descending", static_cast<int64_t>(descending)}, {"count", count}});
  return {outputs[0], outputs[1]};
}

}  // namespace

const Op sortOp{
    .name = "sort",
    .infer = [](const Tensors& in, const Attrs& attrs) -> std::vector<TensorType> {
      const Dims shape = in[0].shape().with(attrs.integer("axis"), attrs.integer("count"));
      return {{in[0].dtype(), shape}, {DType::i64, shape}};
    },
    .definition = sortByNetwork,
    .gradient = sortGradient,
};

const Op nonzeroOp{
    .name = "nonzero",
    .infer = [](const Tensors&, const Attrs& attrs) -> std::vector<TensorType> {
      return {{DType::i64, {attrs.integer("count")}}};
    },
    .definition = [](const Tensors& in, const Attrs& attrs) -> Tensors {
      return {topK(in[0], attrs.integer("count")).indices};
    },
};

Sorted sort(const Tensor& x, int axis, bool descending) {
  axis = checkAxis("sort", x, axis);
  return firstSorted(x, axis, descending, x.size(axis));
}

Tensor argsort(const Tensor& x, int axis, bool descending) {
  return sort(x, checkAxis("argsort", x, axis), descending).indices;
}

Sorted topK(const Tensor& x, int64_t k, int axis, bool largest) {
  axis = checkAxis("topK", x, axis);
  if (k < 0 || k > x.size(axis)) {
    throw InputError("topK: k is {}, but must be from 0 to {} along axis {} of {}", k, x.size(axis), axis,
                     toString(x.type()));
  }
  return firstSorted(x, axis, largest, k);
}

}  // namespace trestle
