#include "convert/onnx/ops/ops.h"

namespace trestle::onnx {

int64_t checkRange(std::string_view what, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) throw InputError("{} is {}; expected {} to {}", what, value, low, high);
  return value;
}

void checkTable(int64_t count) {
  constexpr int64_t most = int64_t{1} << 26;
  if (count > most)
    throw InputError("it needs a table of {} values before the run; the limit is {}", count, most);
}

Dims toDims(const List& list) {
  Dims dims;
  for (const int64_t value : list) dims.push_back(value);
  return dims;
}

Dims operator+(Dims front, const Dims& back) {
  for (const int64_t value : back) front.push_back(value);
  return front;
}

Dims axesOf(const Tensor& x, const List& axes) {
  Dims result;
  for (const int64_t given : axes) {
    const int axis = checkAxis("axes", x, given);
    if (result.contains(axis)) throw InputError("axis {} is named twice", axis);
    result.push_back(axis);
  }
  return result;
}

Dims axesFrom(const Tensor& x, int first) {
  return allAxes(x.rank()).slice(std::min(first, x.rank()), x.rank());
}

Tensor counting(int64_t count, int64_t start, int64_t step) {
  return mapAs({DType::i64, {count}}, [&] {
    return position({step}) + ExprBuilder::current().constant({.integer = start}, DType::i64);
  });
}

Tensor along(const Tensor& x, int axis, const Tensor& vector) {
  const int64_t size = x.size(axis);
  return reshape(vector, Dims::filled(x.rank(), 1).with(axis, vector.count() == 1 ? 1 : size));
}

Tensor beforeReshapes(Tensor x) {
  while (x.node().op != nullptr && x.node().op->name == "reshape") x = Tensor(x.node().inputs[0]);
  return x;
}

Tensor moveAxis(const Tensor& x, int from, int to) {
  from = checkAxis("axis", x, from);
  to = checkAxis("axis", x, to);
  Dims order = allAxes(x.rank());
  if (from < to) std::rotate(order.begin() + from, order.begin() + from + 1, order.begin() + to + 1);
  if (to < from) std::rotate(order.begin() + to, order.begin() + from, order.begin() + from + 1);
  return permute(x, order);
}

Tensor padded(const Tensor& x, int axis, int64_t before, int64_t after) {
  const int64_t size = x.size(axis);
  if (before <= 0 && after <= 0) return slice(x, axis, -before, size + after);
  return gather(x, counting(checkRange("the padded size", before + size + after, 0, INT64_MAX), -before),
                axis);
}

Tensor take(const Tensor& x, const Tensor& index, int axis) {
  return reshape(gather(x, reshape(index, {index.count()}), axis),
                 x.shape().slice(0, axis) + index.shape() + x.shape().slice(axis + 1, x.rank()));
}

std::optional<double> numberIn(Importer& importer, const Tensor& x) {
  if (x.count() != 1 || !importer.isFixed(x)) return std::nullopt;
  return importer.valuesOf(x).array().toVector<double>()[0];
}

Tensor Slide::taps() const {
  return mapAs({DType::i64, {steps, size}}, [&] { return position({stride, dilation}) - real(before); });
}

Window windowOf(std::span<const Slide> slides) {
  const Slide rows = slides.size() == 2 ? slides[0] : Slide{};
  const Slide& columns = slides.back();
  return {{rows.size, columns.size},
          {rows.stride, columns.stride},
          {rows.dilation, columns.dilation},
          {rows.before, columns.before},
          {rows.after, columns.after}};
}

Tensor asImage(const Tensor& x) { return x.rank() == 3 ? unsqueeze(x, 2) : x; }

std::vector<Slide> statedSlides(const Call& call, const Dims& kernel) {
  const int count = kernel.size();
  if (count == 0 || call[0].rank() != count + 2)
    throw InputError("a window of {} does not fit {}", toString(kernel), toString(call[0].type()));
  const List strides = call.integers("strides", List(count, 1));
  const List dilations = call.integers("dilations", List(count, 1));
  const List pads = call.integers("pads", List(2 * static_cast<size_t>(count), 0));
  std::vector<Slide> slides;
  for (int i = 0; i < count; ++i) {
    slides.push_back({checkRange("a window's size", kernel[i], 1), checkRange("a stride", strides[i], 1),
                      checkRange("a dilation", dilations[i], 1), checkRange("a padding", pads[i], 0),
                      checkRange("a padding", pads[count + i], 0)});
  }
  return slides;
}

std::vector<Slide> slidesOf(const Call& call, const Dims& kernel) {
  const std::string automatic = call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  std::vector<Slide> slides = statedSlides(call, kernel);
  for (int axis = 2; Slide& slide : slides) {
    const int64_t size = call[0].size(axis++);
    if (automatic.starts_with("SAME")) {
      const int64_t total =
          std::max<int64_t>(((size - 1) / slide.stride * slide.stride) + slide.extent() - size, 0);
      slide.before = (total + (automatic == "SAME_LOWER" ? 1 : 0)) / 2;
      slide.after = total - slide.before;
    }
    const bool roundsUp = call.flag("ceil_mode") && automatic == "NOTSET";
    const int64_t room =
        slide.before + size + slide.after - slide.extent() + (roundsUp ? slide.stride - 1 : 0);
    if (room < 0)
      throw InputError("a window of {} does not fit {}", toString(kernel), toString(call[0].type()));
    slide.steps = room / slide.stride + 1;
    // Rounding up adds no window that starts in the padding.
    if (roundsUp && (slide.steps - 1) * slide.stride >= slide.before + size) --slide.steps;
  }
  return slides;
}

}  // namespace trestle::onnx
