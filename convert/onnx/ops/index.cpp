// Ops that read or write at positions that another tensor gives. Negative ones count from the end.
#include "convert/onnx/ops/ops.h"
#include "graph/ops/sort.h"
#include "layers/layer.h"

namespace trestle::onnx {
namespace {

Tensor fromFront(const Call& c, const Tensor& index, int64_t size) {
  if (isFloat(index.dtype())) throw InputError("its indices are {}, not integers", toString(index.type()));
  const auto wrap = [&](Scalar place) { return select(place < 0, place + real(size), place); };
  Tensor places = c.importer.folded(mapAs({DType::i64, index.shape()}, wrap, cast(index, DType::i64)));
  if (c.importer.isFixed(places)) {
    for (const int64_t place : c.importer.valuesOf(places).array().toVector<int64_t>()) {
      if (place < 0 || place >= size)
        throw InputError("the index {} is outside an axis of {}", place < 0 ? place - size : place, size);
    }
  }
  return places;
}

/// The model's input that these ids were cast from, in their shape; or no tensor.
Tensor inputBehind(const Tensor& index) {
  const Tensor ids = beforeReshapes(index);
  if (isFloat(ids.dtype()) || !isCast(ids.node())) return {};
  const Tensor input = beforeReshapes(ids.node().inputs[0]);
  return input.node().op == nullptr && isFloat(input.dtype()) ? reshape(input, index.shape()) : Tensor();
}

/// As `take`, where fixed places are known to be in range. Exported attention masks are gathered whole and in
/// order, which is only a change of shape.
Tensor takeChecked(const Call& c, const Tensor& x, const Tensor& places, int axis) {
  Tensor y = take(x, places, axis);
  if (places.count() != x.size(axis) || !c.importer.isFixed(places)) return y;
  const List list = c.importer.valuesOf(places).array().toVector<int64_t>();
  return std::ranges::adjacent_find(list, std::greater_equal()) == list.end() ? reshape(x, y.shape()) : y;
}

Tensors gathered(const Call& c) {
  const Tensor& x = c[0];
  const int axis = c.axis(0);
  const int64_t size = x.size(axis);
  if (const std::optional<double> number = numberIn(c.importer, c[1]); number && c[1].rank() == 0) {
    const int64_t place = checkRange("the index", convert<int64_t>(*number), -size, size - 1);
    const int64_t start = place < 0 ? place + size : place;
    return {squeeze(slice(x, axis, start, start + 1), axis)};
  }
  Pass* pass = c.importer.pass;
  if (pass == nullptr || c.importer.isFixed(c[1])) return {takeChecked(c, x, fromFront(c, c[1], size), axis)};
  // In a model, a bad id stops the run. One that the data gives directly also tells the data set its range.
  const Tensor given = inputBehind(c[1]);
  return {take(x, pass->ids(given ? given : fromFront(c, c[1], size), size), axis)};
}

/// For GatherElements and ScatterElements: where each index points in the flattened first input.
Tensor elementPlaces(const Call& c) {
  const Dims& shape = c[0].shape();
  const int axis = c.axis(0);
  bool fits = c[1].rank() == shape.size();
  for (int i = 0; fits && i < shape.size(); ++i) fits = i == axis || c[1].size(i) <= shape[i];
  if (!fits) throw InputError("the indices {} do not fit {}", toString(c[1].shape()), toString(shape));
  const Dims strides = denseStrides(shape);
  const auto flat = [&](Scalar place) {
    const Scalar inside = (place >= 0) & (place < real(shape[axis]));
    return select(inside, position(strides.with(axis, 0)) + place * real(strides[axis]), -1);
  };
  return map(flat, fromFront(c, c[1], shape[axis]));
}

/// For GatherND and ScatterND: the first input with the indexed axes as one, and the rows that are meant.
struct Rows {
  Rows(const Call& c, int64_t batchAxes) {
    const Tensor& x = c[0];
    const Tensor& index = c[1];
    const auto first =
        static_cast<int>(checkRange("batch_dims", batchAxes, 0, std::min(x.rank(), index.rank()) - 1));
    const auto last =
        first + static_cast<int>(checkRange("the length of an index", index.size(-1), 0, x.rank() - first));
    if (index.shape().slice(0, first) != x.shape().slice(0, first))
      throw InputError("the indices {} do not fit {}", toString(index.shape()), toString(x.shape()));
    const Dims strides = denseStrides(x.shape().slice(0, last));
    const Dims shape = index.shape().slice(0, index.rank() - 1);
    places = mapAs({DType::i64, shape},
                   [&] { return position(strides.slice(0, first) + Dims::filled(shape.size() - first, 0)); });
    for (int axis = first; axis < last; ++axis) {
      const auto add = [&](Scalar sum, Scalar place) {
        const Scalar inside = (sum >= 0) & (place >= 0) & (place < real(x.size(axis)));
        return select(inside, sum + place * real(strides[axis]), -1);
      };
      places =
          map(add, places,
              fromFront(c, reshape(slice(index, -1, axis - first, axis - first + 1), shape), x.size(axis)));
    }
    places = c.importer.folded(places);
    table = reshape(x, Dims{x.shape().slice(0, last).count()} + x.shape().slice(last, x.rank()));
  }

  Tensor table;
  Tensor places;
};

/// Combines the updates of each place: sorted by place, runs are joined in steps that double.
Tensor combineRuns(const Tensor& places, Tensor updates, Scalar (*combine)(Scalar, Scalar)) {
  const int64_t count = places.count();
  for (int64_t step = 1; step < count; step *= 2) {
    const Tensor earlier = counting(count, -step);
    const Tensor same = (gather(places, earlier, 0) == places) & (earlier >= 0);
    updates = where(along(updates, 0, same), map(combine, gather(updates, earlier, 0), updates), updates);
  }
  return updates;
}

/// The first input after the third is written to these rows of `table`.
Tensor scattered(const Call& c, const Tensor& table, const Tensor& rows) {
  const Tensor places = reshape(rows, {rows.count()});
  const Tensor updates = reshape(c[2], table.shape().with(0, places.count()));
  const std::string how = c.choice("reduction", {"none", "add", "mean", "mul", "max", "min"});
  if (how == "none") return reshape(put(table, places, updates, 0), c[0].shape());
  if (how == "add" || how == "mean") {
    const Tensor sums = table + scatterAdd(updates, places, 0, table.size(0));
    if (how == "add") return reshape(sums, c[0].shape());
    const Tensor counts = scatterAdd(full(places.type(), 1), places, 0, table.size(0)) + 1;
    const auto average = [](Scalar sum, Scalar count) {
      return isFloat(sum.type()) ? sum / count
                                 : (sum - select(sum < 0, count - 1, 0)) / count;  // Rounds down.
    };
    return reshape(mapAs(table.type(), average, sums, along(sums, 0, counts)), c[0].shape());
  }
  Scalar (*combine)(Scalar, Scalar) = [](Scalar a, Scalar b) { return a * b; };
  if (how == "max") combine = maximum;
  if (how == "min") combine = minimum;
  const Sorted order = sort(places);
  const Tensor totals = combineRuns(order.values, gather(updates, order.indices, 0), combine);
  return reshape(put(table, order.values, map(combine, gather(table, order.values, 0), totals), 0),
                 c[0].shape());
}

Tensors scatterElements(const Call& c) {
  return {scattered(c, reshape(c[0], {c[0].count()}), elementPlaces(c))};
}

Tensors oneHot(const Call& c) {
  const int64_t depth = checkRange("the depth", convert<int64_t>(c.number(1)), 0);
  const auto rank = static_cast<int64_t>(c[0].rank());
  const auto axis = static_cast<int>(checkRange("axis", c.integer("axis", -1), -rank - 1, rank));
  const Tensor ids = unsqueeze(cast(c[0], DType::i64), axis);
  const auto pick = [&](Scalar id, Scalar off, Scalar on) {
    const Scalar place = indexAlong(axis < 0 ? axis : axis - ids.rank());
    return select(equal(select(id < 0, id + real(depth), id), place), on, off);
  };
  const Tensor values = reshape(c[2], {2});
  return {mapAs({values.dtype(), ids.shape().with(axis, depth)}, pick, ids, slice(values, 0, 0, 1),
                slice(values, 0, 1, 2))};
}

/// The positions, in row-major order, at which an input is not zero.
Tensor placesWhere(const Call& c, size_t input) {
  c[input];
  List places;
  for (int64_t place = 0; const double value : c.reals(input)) {
    if (value != 0) places.push_back(place);
    ++place;
  }
  return c.importer.constant(Constant::of(places));
}

Tensors nonZero(const Call& c) {
  const Tensor places = placesWhere(c, 0);
  const Dims strides = denseStrides(c[0].shape());
  Tensors rows;
  for (int axis = 0; axis < c[0].rank(); ++axis)
    rows.push_back(
        map([&](Scalar place) { return place / real(strides[axis]) % real(c[0].size(axis)); }, places));
  return {rows.empty() ? full({DType::i64, {0, places.count()}}, 0) : stack(rows)};
}

Tensors compress(const Call& c) {
  const Tensor x = c.has("axis") ? c[0] : reshape(c[0], {c[0].count()});
  const int axis = c.has("axis") ? c.axis({}) : 0;
  return {gather(x, fromFront(c, placesWhere(c, 1), x.size(axis)), axis)};
}

Tensors reverseSequence(const Call& c) {
  const Tensor& x = c[0];
  const int time = c.axis(0, "time_axis");
  const auto source = [&](Scalar length) {
    const Scalar step = indexAlong(time - x.rank());
    return select(step < length, length - 1 - step, step);
  };
  const Tensor lengths = along(x, c.axis(1, "batch_axis"), c[1]);
  return {takeAlong(x, mapAs({DType::i64, lengths.shape().with(time, x.size(time))}, source, lengths), time)};
}

Tensors largest(const Call& c) {
  const int64_t k = c.has(1) ? convert<int64_t>(c.number(1)) : c.integer("k");
  const Sorted best = topK(c[0], k, c.axis(-1), c.flag("largest", true));
  return {best.values, best.indices};
}

}  // namespace

Rules indexRules() {
  return {
      {"Compress", compress, 1},
      {"Gather", gathered},
      {"GatherElements",
       [](const Call& c) -> Tensors { return {take(reshape(c[0], {c[0].count()}), elementPlaces(c), 0)}; }},
      {"GatherND",
       [](const Call& c) -> Tensors {
         const Rows rows(c, c.integer("batch_dims", 0));
         return {takeChecked(c, rows.table, rows.places, 0)};
       }},
      {"NonZero", nonZero, 0},
      {"OneHot", oneHot, 1},
      {"ReverseSequence", reverseSequence},
      {"Scatter", scatterElements},
      {"ScatterElements", scatterElements},
      {"ScatterND",
       [](const Call& c) -> Tensors {
         const Rows rows(c, 0);
         return {scattered(c, rows.table, rows.places)};
       }},
      {"TopK", largest, 1},
  };
}

}  // namespace trestle::onnx
