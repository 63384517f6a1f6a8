#include <ostream>

#include "graph/error.h"
#include "graph/ops/shape.h"
#include "tensor/autograd.h"
#include "tensor/create.h"
#include "tensor/trace.h"

namespace trestle {
namespace {

constexpr int64_t mostElements = 1000;
/// How many stay at each end of an axis that is cut.
constexpr int64_t edge = 3;

std::vector<std::string> textsOf(const Tensor& x) {
  std::vector<std::string> texts;
  if (isFloat(x.dtype())) {
    for (const double value : x.toVector<double>())
      texts.push_back(std::isnan(value) ? "nan" : fmt::format("{:.6g}", value));
  } else {
    for (const int64_t value : x.toVector<int64_t>())
      texts.push_back(x.dtype() == DType::boolean ? fmt::format("{}", value != 0) : std::to_string(value));
  }
  size_t width = 0;
  for (const std::string& text : texts) width = std::max(width, text.size());
  for (std::string& text : texts) text.insert(0, width - text.size(), ' ');
  return texts;
}

/// The part from `axis` on, which starts at `next`. `shown` is the shape that is left of `whole`.
std::string nested(const Dims& whole, const Dims& shown, int axis, const std::string*& next) {
  if (axis == whole.size()) return *next++;
  std::vector<std::string> parts;
  for (int64_t i = 0; i < shown[axis]; ++i) {
    if (i == edge && shown[axis] < whole[axis]) parts.emplace_back("...");
    parts.push_back(nested(whole, shown, axis + 1, next));
  }
  const int breaks = whole.size() - axis - 1;
  return "[" + join(parts, "," + std::string(breaks, '\n') + std::string(breaks == 0 ? 1 : axis + 1, ' ')) +
         "]";
}

}  // namespace

std::string toString(const Tensor& x) {
  if (!x) return "no tensor";
  if (!x.hasValues() || Tracer::current() != nullptr) return toString(x.type());
  const NoGrad noGrad;
  Tensor shown = x;
  for (int axis = 0; x.count() > mostElements && axis < x.rank(); ++axis) {
    const int64_t size = x.size(axis);
    if (size > 2 * edge)
      shown = concat({slice(shown, axis, 0, edge), slice(shown, axis, size - edge, size)}, axis);
  }
  const std::vector<std::string> texts = textsOf(shown);
  const std::string* next = texts.data();
  return fmt::format("{} {} on {}", texts.empty() ? "[]" : nested(x.shape(), shown.shape(), 0, next),
                     toString(x.type()), x.engine());
}

std::ostream& operator<<(std::ostream& stream, const Tensor& x) { return stream << toString(x); }

}  // namespace trestle
